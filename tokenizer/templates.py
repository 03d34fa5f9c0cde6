"""Chat templates: the one that we save, and telling whether a loaded one is ChatML."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from mindling.errors import MindlingError
from mindling.tokenizer import rendering
from mindling.tokenizer.bpe import END, START
from mindling.tokenizer.rendering import MOST_CHARACTERS, render
from mindling.tokenizer.turns import ThinkingSwitch

MOST_SECONDS, MOST_MEGABYTES = 3, 256
PROBE = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "First answer"},
    {"role": "user", "content": "Second question"},
]
PROBE_IN_CHATML = "".join(f"{START}{m['role']}\n{m['content']}{END}\n" for m in PROBE) + f"{START}assistant\n"
SYSTEM_TURN = f"{re.escape(START)}system\n(?P<system>.*?){re.escape(END)}\n"
# Reasoning models, minimind-3 among them, open each reply with a thought, even an empty one.
EMPTY_THOUGHT = r"(?<=assistant\n)<think>\s*(</think>\s*)?"
# MiniMind's name, and Qwen's.
SWITCH_NAMES = ("open_thinking", "enable_thinking")
CONTENT_LINE = "        {{- content -}}\n"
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
CURE = (
    "`chat`, `sft` and `dpo` need ChatML. With this model you can still `generate`, `eval` on text, "
    "`pretrain` further, `serve` text completions, `export` and `push`."
)


def our_template(default_system: str | None, switch: ThinkingSwitch | None = None, for_gguf: bool = False) -> str:
    """llama.cpp and Ollama set `enable_thinking` unasked, and Ollama offers thinking wherever it finds both tags.

    So in a GGUF file, a model that does not think by default has the closing tag in two halves, and only
    `open_thinking` makes it think.
    """
    hides_thinking = for_gguf and (switch is None or switch.unset != switch.on)

    def literal(text: str) -> str:
        quoted = json.dumps(text, ensure_ascii=False)
        return quoted.replace("</think>", '</" + "think>') if hides_thinking else quoted

    template = files("mindling.tokenizer").joinpath("chat_template.jinja").read_text(encoding="utf-8")
    template = template.replace("</think>", "</' + 'think>") if hides_thinking else template
    if default_system is not None:
        template = template.replace("default_system = none", f"default_system = {literal(default_system)}", 1)
    if switch is None:  # Other programs offer a switch wherever a template has its name.
        return template
    unset, on, off = map(literal, (switch.unset, switch.on, switch.off))
    wanted = f"({json.dumps(switch.in_last)} if loop.last else {json.dumps(switch.in_history)})"
    empty_thought = (
        f"        {{{{- {off} if {wanted} and not message.reasoning_content and '<think>' not in content -}}}}\n"
    )
    asked = "open_thinking" if hides_thinking else "open_thinking if open_thinking is defined else enable_thinking"
    opening = (
        f"    {{%- set thinking = {asked} -%}}\n"
        f"    {{{{- {unset} if thinking is not defined or thinking is none else ({on} if thinking else {off}) -}}}}\n"
    )
    template = template.replace(CONTENT_LINE, empty_thought + CONTENT_LINE, 1).removesuffix("{%- endif -%}\n")
    return f"{template}{opening}{{%- endif -%}}\n"


@cache
def thinking_switch_of(template: str, start_token: str | None, end_token: str) -> ThinkingSwitch | None:
    """What a ChatML template writes after the assistant's header, with its switch unset, on and off."""
    if not any(name in template for name in SWITCH_NAMES):
        return None
    settings: list[dict[str, Any]] = [
        {},
        dict.fromkeys(SWITCH_NAMES, True),
        dict.fromkeys(SWITCH_NAMES, False),
        {"messages": PROBE[:2]},
    ]
    try:
        texts = [_render_probe(template, start_token, end_token, **each) for each in settings]
    except Exception as error:  # A template is a program from elsewhere, and can fail in any way.
        raise MindlingError(f"The model's chat template does not render with its thinking switch: {error}.") from error
    unset, on, off = (text.rpartition(f"{START}assistant\n")[2] for text in texts[:3])
    in_history, in_last = (f"{off}First answer" in text for text in texts[2:])
    return ThinkingSwitch(unset, on, off, in_history, in_last) if on != off else None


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


def _render_probe(template: str, start_token: str | None, end_token: str, **changes: Any) -> str:
    """Jinja's sandbox bounds neither a template's time nor its memory, so one from elsewhere runs apart."""
    if len(template) > MOST_CHARACTERS:
        raise ValueError(f"it is over the limit of {MOST_CHARACTERS:,} characters")
    request = {
        "template": template,
        "messages": PROBE,
        "bos_token": start_token or "",
        "eos_token": end_token,
        **changes,
    }
    if template == our_template(None):
        return render(**request)
    with TemporaryDirectory() as folder:
        (file := Path(folder, "exchange.json")).write_text(json.dumps(request))
        process = psutil.Popen([sys.executable, "-P", rendering.__file__, file], stderr=subprocess.DEVNULL)
        try:
            _wait_within_limits(process)
        finally:
            with suppress(psutil.Error):
                process.kill()
            process.wait()
        answer = json.loads(file.read_text())
    if "text" not in answer:
        raise ValueError(answer.get("error", "it ended its process"))
    return str(answer["text"])


def _wait_within_limits(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        while process.poll() is None:
            # On Windows, a virtual environment's python only starts the real one.
            family = [process, *process.children()] if sys.platform == "win32" else [process]
            if sum(sum(each.cpu_times()[:2]) for each in family) > MOST_SECONDS:
                raise ValueError(f"it is over the limit of {MOST_SECONDS} seconds")
            if sum(each.memory_info().rss for each in family) > MOST_MEGABYTES << 20:
                raise ValueError(f"it is over the limit of {MOST_MEGABYTES} MB of memory")
            time.sleep(0.005)
