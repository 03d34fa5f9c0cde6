"""What a run leaves for its user: `model/`, and with LoRA `adapter/`."""

import filecmp
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write, remove, set_aside, write_json
from mindling.locate import portable_name
from mindling.model.folder import save_model, save_tokenizer_and_record, stored_weights, write_description
from mindling.model.function import Edit
from mindling.model.gpt import GPT
from mindling.model.lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_config,
    adapter_weights,
    lora_layers,
    save_adapter,
)
from mindling.model.record import read_stages
from mindling.model.tensor_files import WEIGHT_FILES, save_tensors
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.checkpoint.tensors import TensorFiles
from mindling.train.progress import ResumeState


@dataclass(frozen=True)
class ModelWriter:
    model: GPT
    edit: Edit | None
    """Of the model's code. Checkpoints are written beside the training, so it is found out beforehand."""
    tokenizer: Tokenizer
    stages: list[dict[str, Any]]
    """The model's record, with this run's stage last."""
    base_model: str | None
    """The folder or the Hub id that an adapter names as its base."""
    own_sampling: dict[str, Any]

    def write_results(self, run: Path, state: ResumeState, **facts: object) -> None:
        """The model holds the weights to deliver, and `state` is the run as it was when they were made."""
        record = self.record(state)
        record[-1] |= facts

        def write_adapter(folder: Path) -> None:
            save_adapter(folder, self.model, portable_name(str(self.base_model)))
            self._describe_adapter(folder, record)

        def write_model(folder: Path) -> None:
            save_model(folder, self.model, self.tokenizer, record, own_sampling=self.own_sampling)

        if (run / "best").is_dir():  # An earlier release made it, and it may no longer be the best.
            keep_earlier(run / "best")
        if lora_layers(self.model):
            _write_result(run / "adapter", write_adapter)
        # Last, because it is by this folder that a resumed run sees whether the results are up to date.
        _write_result(run / "model", write_model)

    def tensor_files(self) -> TensorFiles:
        """The model's part of a checkpoint, as the live tensors. With LoRA, nothing but the adapter ever changes."""
        if lora_layers(self.model):
            return {f"adapter/{ADAPTER_WEIGHTS}": adapter_weights(self.model)}
        return {WEIGHT_FILES[0]: stored_weights(self.model)}

    def write_into_checkpoint(self, folder: Path, files: TensorFiles, record: list[dict[str, Any]]) -> None:
        """Write a snapshot of `tensor_files`. Nothing else that is read here changes during training."""
        if lora_layers(self.model):
            self._describe_adapter(folder / "adapter", record)
        else:
            write_description(
                folder, self.model.config, self.edit, self.tokenizer, record, own_sampling=self.own_sampling
            )
        for name, tensors in files.items():
            save_tensors(tensors, folder / name)

    def record(self, state: ResumeState) -> list[dict[str, Any]]:
        so_far = {"steps": state.step, "tokens": state.tokens, "held_out": state.held_out}
        return [*self.stages[:-1], self.stages[-1] | so_far]

    def _describe_adapter(self, folder: Path, record: list[dict[str, Any]]) -> None:
        save_tokenizer_and_record(folder, self.tokenizer, record)
        write_json(folder / ADAPTER_CONFIG, adapter_config(self.model, portable_name(str(self.base_model))))


def result_step(folder: Path) -> int | None:
    """The step at which the run wrote this result, if it says. The weights themselves may be from an earlier one."""
    try:
        stage = (read_stages(folder) or [{}])[-1]
    except MindlingError:
        return None
    step = stage.get("last_step", stage.get("steps"))
    return step if isinstance(step, int) else None


def kept_name(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-step-{result_step(folder) or 0:06d}")


def keep_earlier(folder: Path) -> None:
    say(f"The earlier {folder.name}/ is now {set_aside(folder, kept_name(folder))}.")


def _write_result(target: Path, write: Callable[[Path], None]) -> None:
    """An earlier result stays under another name, with whatever the user has put into it, unless it is the same."""

    def make_room(old: Path) -> None:
        names = {path.name for path in old.iterdir()}
        if filecmp.cmpfiles(old, new, names, shallow=False)[0] == list(names):
            remove(old)
        else:
            keep_earlier(old)

    with atomic_write(target, make_room) as new:
        write(new)
