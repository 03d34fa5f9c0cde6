"""The model card: the README.md that the Hub shows, written from the model's own record."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub import ModelCardData

from mindling.figures import figure_named, recorded_figures
from mindling.hubs import MODELSCOPE
from mindling.model.folder import LoadedModel
from mindling.model.record import has_fixed_answers, pretrained_context, teaching_stage

STAGE_NAMES = {
    "pretrain": "Pretraining",
    "sft": "SFT",
    "dpo": "DPO",
    "distill": "Distillation",
    "grpo": "GRPO",
    "import": "Imported from MiniMind",
}
USAGE = """```python
from {library} import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{repo_id}")
model = AutoModelForCausalLM.from_pretrained("{repo_id}")

{prompt}
output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

Or with Mindling: `mindling {command} --model {name} --prompt "{example}"`"""
CHAT_PROMPT = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""


def model_card(loaded: LoadedModel, repo_id: str, *, has_curves: bool) -> str:
    kind = "chat model" if loaded.can_chat else "base model: it continues text, and was not taught to chat"
    sections = [
        f"---\n{_metadata(loaded)}\n---",
        f"# {_literal(repo_id.rpartition('/')[2])}",
        f"A {kind}. Uploaded with Mindling. Small models state falsehoods fluently, so do not rely on its answers.",
        *(["**Its training run found this model poor.** The verdict is below."] if is_poor(loaded.stages) else []),
        f"## Use\n\n{_usage(loaded, repo_id)}",
        *_defaults(loaded),
        f"## Shape\n\n{_shape(loaded)}",
        f"## Training\n\n{_training(loaded.stages)}",
        *_verdicts(loaded.stages),
        *(["![Curves of the last run](curves.png)"] if has_curves else []),
    ]
    return "\n\n".join(sections) + "\n"


def is_poor(stages: list[dict[str, Any]]) -> bool:
    """A later DPO or GRPO does not make up for poor teaching."""
    return any(_verdict_of(stage).get("is_poor") for stage in (*stages[-1:], teaching_stage(stages)))


def _verdict_of(stage: Mapping[str, Any]) -> Mapping[str, Any]:
    return verdict if isinstance(verdict := stage.get("verdict"), dict) else {}


def _verdicts(stages: list[dict[str, Any]]) -> list[str]:
    paragraphs = []
    for stage in stages:
        if verdict := _verdict_of(stage):
            opening = "The model is poor. " if verdict.get("is_poor") else ""
            paragraphs.append(f"After {_stage_name(stage)}: {opening}{_escaped(str(verdict.get('finding', '')))}")
    if stages and not _verdict_of(stages[-1]):
        paragraphs.append("No run has judged these weights.")
    return ["## Verdict", *paragraphs] if paragraphs else []


def _defaults(loaded: LoadedModel) -> Iterator[str]:
    if has_fixed_answers(loaded.stages):
        yield "It was taught fixed answers, so by default it takes the likeliest token and does not sample."
    if (chat := loaded.chat_format) and chat.default_system:
        yield f"Unless it is given another, its system prompt is {_literal(chat.default_system)}"
    if chat and chat.switch:
        yield "`enable_thinking` in `apply_chat_template` says whether it thinks before it answers."


def _metadata(loaded: LoadedModel) -> str:
    bases = [stage["base"] for stage in loaded.stages if stage.get("base")]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["mindling", *(["conversational"] if loaded.can_chat else [])],
        base_model=bases[-1] if bases else None,
    ).to_yaml()


def _usage(loaded: LoadedModel, name: str) -> str:
    library = "modelscope" if name.startswith(MODELSCOPE) else "transformers"
    about = {"name": name, "repo_id": name.removeprefix(MODELSCOPE), "library": library}
    if loaded.can_chat:
        return USAGE.format(**about, prompt=CHAT_PROMPT, command="chat", example="Hello")
    return USAGE.format(
        **about, prompt='inputs = tokenizer("Once", return_tensors="pt")', command="generate", example="Once"
    )


def _shape(loaded: LoadedModel) -> str:
    config = loaded.model.config
    facts = {
        "Parameters": f"{sum(weight.numel() for weight in loaded.model.parameters()):,}",
        "Architecture": config.family,
        "Layers": config.num_hidden_layers,
        "Width": config.hidden_size,
        "Query heads": config.num_attention_heads,
        "Key-value heads": config.num_key_value_heads,
        "Feed-forward width": config.intermediate_size,
        **({"Experts": f"{config.num_experts_per_tok} of {config.num_experts}"} if config.num_experts else {}),
        "Vocabulary": f"{config.vocab_size:,}",
        "Context": _context(loaded),
    }
    return _table(["Setting", "Value"], [[name, str(value)] for name, value in facts.items()])


def _context(loaded: LoadedModel) -> str:
    accepted, known = loaded.model.config.max_position_embeddings, pretrained_context(loaded.stages)
    if known is None or known >= accepted:
        return f"{accepted:,}"
    return f"{known:,} in pretraining. It accepts {accepted:,}, but has seen little or nothing of that length"


def _training(stages: list[dict[str, Any]]) -> str:
    if not stages:
        return "These weights came with no record of their training."
    table = _table(["Stage", "Data", "Steps", "Tokens", "Settings", "Held-out"], [_row(stage) for stage in stages])
    paragraphs = [table]
    openings = {"written_by": "It was trained on model-written chats, by", "taught_by": "It was distilled from"}
    for key, opening in openings.items():
        if teachers := dict.fromkeys(_cell(name) for stage in stages for name in stage.get(key, ())):
            paragraphs.append(f"{opening} {', '.join(teachers)}.")
    return "\n\n".join(paragraphs)


def _stage_name(stage: Mapping[str, Any]) -> str:
    return STAGE_NAMES.get(stage.get("stage", "")) or _cell(stage.get("stage"))


def _row(stage: dict[str, Any]) -> list[str]:
    settings = {
        "from": stage.get("base"),
        "optimizer": stage.get("optimizer"),
        "learning rate": stage.get("learning_rate"),
        "sequence length": stage.get("max_seq_len"),
        "LoRA rank": stage.get("lora_rank"),
    }
    declared = recorded_figures(stage)
    held_out = {figure_named(name, declared).label: value for name, value in (stage.get("held_out") or {}).items()}
    return [
        _stage_name(stage),
        ", ".join(_cell(file) for file in stage.get("data", [])),
        _cell(stage.get("steps")),
        _cell(stage.get("tokens")),
        ", ".join(f"{label} {_cell(value)}" for label, value in settings.items() if value),
        ", ".join(f"{_words(label)} {_cell(value)}" for label, value in held_out.items() if value is not None),
    ]


def _cell(value: object) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.3f}" if abs(value) >= 0.1 else f"{value:.3g}"
    return "" if value is None else _literal(str(value))


def _words(text: str) -> str:
    return text if re.fullmatch("[A-Za-z ]+", text) else _literal(text)


def _escaped(text: str) -> str:
    """One line of prose, in which nothing is Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|~&])", r"\\\1", " ".join(text.split()))


def _literal(text: str) -> str:
    """A code span, inside which Markdown, HTML and links are only text. It must not end early or leave its cell."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    # Markdown parsers disagree on whether a backslash before an escaped bar undoes the escape.
    line = re.sub(r"(\\*)\|", lambda bar: bar[1] * 2 + r"\|", line)
    fence = "`" * (1 + max(map(len, re.findall(r"`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
