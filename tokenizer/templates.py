"""Chat templates: the one that we save, and telling whether a loaded one is ChatML."""

import json
import re
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mindling.errors import MindlingError
from mindling.tokenizer.bpe import END, START

PROBE = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "First answer"},
    {"role": "user", "content": "Second question"},
]
PROBE_IN_CHATML = "".join(f"{START}{m['role']}\n{m['content']}{END}\n" for m in PROBE) + f"{START}assistant\n"
SYSTEM_TURN = f"{re.escape(START)}system\n(?P<system>.*?){re.escape(END)}\n"
# Reasoning models, minimind-3 among them, open each reply with a thought, even an empty one.
EMPTY_THOUGHT = r"(?<=assistant\n)<think>\s*(</think>\s*)?"
OTHER_FORMATS = {
    "<|start_header_id|>": "Llama 3",
    "[INST]": "Llama 2 or Mistral",
    "<start_of_turn>": "Gemma",
    "<|user|>": "Zephyr, Phi or GLM",
    "<|im_sep|>": "Phi-4",
    "<｜User｜>": "DeepSeek",
    "### Instruction": "Alpaca",
    "<s>user": "early MiniMind",
}
CURE = "ChatML is the only chat format here: use a ChatML model, or a base model with no chat template."


def our_template(default_system: str | None) -> str:
    template = files("mindling.tokenizer").joinpath("chat_template.jinja").read_text(encoding="utf-8")
    value = "none" if default_system is None else json.dumps(default_system, ensure_ascii=False)
    return template.replace("default_system = none", f"default_system = {value}", 1)


@cache
def default_system_of(template: str, start_token: str | None, end_token: str) -> str | None:
    """The system turn that a ChatML template adds to a chat that has none. Any other template is refused."""
    name = next((f"{name}, with {marker}" for marker, name in OTHER_FORMATS.items() if marker in template), "unknown")
    try:
        text = _render_probe(template, start_token, end_token)
    except Exception as error:  # A template is a program from elsewhere, and can fail in any way.
        raise MindlingError(f"The model's chat template (format: {name}) does not render: {error}. {CURE}") from error
    if match := re.fullmatch(f"(?s)({SYSTEM_TURN})?{re.escape(PROBE_IN_CHATML)}", re.sub(EMPTY_THOUGHT, "", text)):
        return match["system"]
    raise MindlingError(f"The model's chat template (format: {name}) is not ChatML: it writes {text[:160]!r}. {CURE}")


def _render_probe(template: str, start_token: str | None, end_token: str) -> str:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # `generation` is a tag that only transformers knows. It marks text and adds none.
    template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", template)
    template = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template)
    return sandbox.from_string(template).render(
        messages=PROBE,
        tools=None,
        add_generation_prompt=True,
        bos_token=start_token or "",
        eos_token=end_token,
        raise_exception=raise_exception,
        strftime_now=datetime.now().strftime,
    )
