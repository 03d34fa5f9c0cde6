"""Training a model further: what the new run takes over from the one that made the model, and what it should know."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mindling.locate import checkpoint_folders, is_run_folder
from mindling.manifest import STATE
from mindling.model.config import ModelConfig
from mindling.text import counted, share_or_times
from mindling.train.checkpoint.files import read_state
from mindling.train.optim.normed import is_normed
from mindling.train.options.facts import Origin
from mindling.train.options.settings import saved_settings
from mindling.train.progress import ResumeState
from mindling.train.recipe import MANY_PASSES
from mindling.train.run.initial_model import InitialModel

# A new model is worth a word if it would have this many times the weights.
FAR_LARGER = 2.5


@dataclass(frozen=True)
class Predecessor:
    """The pretraining that made --model, as far as the model's record and its run folder still tell."""

    recipe: Mapping[str, Any] = field(default_factory=dict)
    tokens: int = 0
    identity: Mapping[str, Any] = field(default_factory=dict)
    state: ResumeState | None = None

    @classmethod
    def of(cls, initial: InitialModel) -> "Predecessor":
        stages = [stage for stage in initial.stages if stage.get("stage") == "pretrain"]
        if not stages or initial.loaded is None:
            return cls()
        record = stages[-1]
        recipe = {name: record[name] for name in ("optimizer", "learning_rate", "max_seq_len") if record.get(name)}

        identity, state = {}, None
        if record is initial.stages[-1] and (checkpoint := _checkpoint_of(initial.loaded.folder)):
            saved, settings = read_state(checkpoint), saved_settings(checkpoint.parent.parent)
            identity, state = saved["identity"], ResumeState.from_json(saved["run"])
            recipe |= {name: settings[name] for name in ("schedule", "val_fraction") if name in settings}
            recipe["rows_of_an_update"] = len(state.data.lanes) * identity["--batch_size"]

        # A model from elsewhere stays one, however often Mindling has trained it since.
        first = initial.stages[0]
        began_here = first.get("stage") in ("pretrain", "distill") and not first.get("base_fingerprint")
        tokens = sum(stage.get("tokens", 0) for stage in stages)
        return cls(recipe if began_here and "learning_rate" in recipe else {}, tokens, identity, state)


def _checkpoint_of(model: Path) -> Path | None:
    """The one that knows how far the model has read: itself, or for a run's result, that run's newest."""
    if (model / STATE).is_file():
        return model
    if model.name != "model" or not is_run_folder(model.parent):
        return None
    return next((each for each in reversed(checkpoint_folders(model.parent)) if (each / STATE).is_file()), None)


def origin_of(initial: InitialModel, before: Predecessor, passes: float, longest_context: int | None) -> Origin:
    vocab_size = initial.tokenizer.vocab_size if initial.tokenizer else None
    origin = Origin(vocab_size=vocab_size, longest_context=longest_context)
    if initial.loaded is None:
        return origin
    origin = replace(origin, shape=initial.shape, is_normed=is_normed(initial.loaded.model))
    return replace(origin, recipe=before.recipe, trained_tokens=before.tokens, passes=passes)


def advice_on_text(origin: Origin, before: Predecessor, shares_text: bool) -> Iterator[str]:
    """`shares_text` is whether any file of the data is one that the model was trained on."""
    if origin.passes >= MANY_PASSES:
        yield (
            f"The model has read {share_or_times(origin.passes, 'this text')} already. More text would help far more "
            "than reading it again."
        )
    elif 0 < origin.passes < 1:
        yield f"The model has read {share_or_times(origin.passes, 'this text')}, so the run begins with the rest."
    elif before.identity and not shares_text:
        yield (
            "This is not the text that the model was trained on, so the model will forget some of the earlier text. "
            "To prevent that, give both texts to --data_path."
        )


def advice_on_size(shape: ModelConfig, afresh: ModelConfig, flag: str) -> Iterator[str]:
    """`afresh` is the shape that a new run would get, with the same data and limits."""
    if afresh.block_weights >= FAR_LARGER * shape.block_weights:
        yield (
            f"A new run would be far better. This model has {_size(shape)}, which is too small for so much training. "
            f"Without {flag}, and in another --out_dir, the run would choose {_size(afresh)}."
        )


def _size(shape: ModelConfig) -> str:
    return f"{counted(shape.num_hidden_layers, 'layer')} of width {shape.hidden_size}"
