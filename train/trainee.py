"""The model in training, with everything that is saved and restored along with it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import written_aside
from mindling.locate import checkpoint_folders, checkpoint_step
from mindling.model.folder import save_model, write_stages
from mindling.model.gpt import GPT
from mindling.model.lora import lora_layers, save_adapter
from mindling.tokenizer.bpe import Tokenizer
from mindling.train import checkpoint
from mindling.train.curves import draw_curves, read_metrics
from mindling.train.data.batches import Batch
from mindling.train.display import describe
from mindling.train.evaluation import Measurement, measure
from mindling.train.guard import Guard, Recent, Remedies, Trouble, give_up
from mindling.train.lr_schedule import share_of_run
from mindling.train.metrics import Metrics
from mindling.train.options import TrainOptions
from mindling.train.precision import Precision
from mindling.train.processes import on_first_process
from mindling.train.state import RunState
from mindling.train.update import Updater

Result = TypeVar("Result")


@dataclass
class Trainee:
    options: TrainOptions
    folder: Path
    tokenizer: Tokenizer
    updater: Updater
    precision: Precision
    guard: Guard
    metrics: Metrics
    state: RunState
    identity: dict[str, Any]
    """What must not change when the run is resumed."""
    stages: list[dict[str, Any]]
    """The model's record, this stage last."""
    held_out: list[Batch] | None
    """This process's share of the held-out batches; None if the run has none."""
    write_sample: Callable[[], str]

    @property
    def model(self) -> GPT:
        return self.updater.objective.model

    @property
    def progress(self) -> float:
        return share_of_run(self.options, self.state.step, self.state.epochs_done, self.state.seconds)

    @property
    def is_best(self) -> bool:
        return bool(self.state.held_out) and self.state.held_out["val_loss"] == self.state.best_loss

    def seconds_per_run(self) -> float:
        return self.state.seconds / max(self.progress, 1e-9)

    def within_memory(self, work: Callable[[], Result], batches: Sequence[Batch]) -> Result:
        return self.updater.within_memory(
            work, batches, lambda detail: self.metrics.event(self.state.step + 1, "out_of_memory", detail)
        )

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all())

    def evaluate(self) -> bool:
        """Log the held-out figures and show a sample. False if the figures are not finite."""
        state, objective, batches = self.state, self.updater.objective, self.held_out or []
        # Compiled blocks would compile again for each new way of being called.
        with torch.compiler.set_stance("force_eager"):
            if self.held_out is not None:
                ours = self.within_memory(
                    lambda: measure(
                        objective, self.tokenizer, (piece for b in batches for piece in b.pieces(self.updater.pieces))
                    ),
                    batches,
                )
                figures = sum(gather_object([ours]), Measurement()).figures(objective)
                if not math.isfinite(figures["loss"]):
                    return False
                state.held_out = {f"val_{name}": value for name, value in figures.items()}
                state.best_loss = min(figures["loss"], math.inf if state.best_loss is None else state.best_loss)
                self.metrics.log(state.step, state.held_out)
                say(f"step {state.step}: held-out {describe(figures)}")
            if state.step and self.updater.accelerator.is_main_process:
                # A sample is only for show. Whether the model is sound is the guard's to say.
                with suppress(MindlingError):
                    say(f"step {state.step}: sample: {self.write_sample()}")
        state.evaluated_step = state.step
        return True

    def save_if_new(self) -> int:
        """Save, unless this step is saved already or its weights are unsound. Return the newest saved step."""

        def save() -> int:
            if not checkpoint.checkpoint_path(self.folder, self.state.step).exists() and self.weights_are_finite():
                self._write_checkpoint(self.guard.trusted_step(self.state.step))
            return checkpoint_step(checkpoint_folders(self.folder)[-1])

        return on_first_process(save)

    def finish(self) -> None:
        if self.state.step == 0:
            raise give_up("no update could be kept", 0, "the run is over", self.precision.dtype)
        # The checkpoint that says "finished" comes last, so that it vouches for the results.
        on_first_process(self.write_results)
        on_first_process(lambda: self._write_checkpoint(trusted_step=self.state.step))

    def write_results(self) -> None:
        with written_aside(self.folder / "model") as aside:
            save_model(aside, self.model, self.tokenizer, self._record())
        if lora_layers(self.model):
            with written_aside(self.folder / "adapter") as aside:
                self._write_adapter(aside)
        self.draw()

    def draw(self) -> None:
        if self.metrics.path.exists():
            draw_curves({self.folder.name: read_metrics(self.metrics.path)}, self.folder / "curves.png")

    def restore(self, folder: Path, *, remedies: bool) -> None:
        """Everything but the weights, which DeepSpeed needs earlier."""
        saved = checkpoint.read_state(folder)
        if not self.updater.is_sharded:
            checkpoint.restore_tensors(folder, self.model, self.updater.optimizer)
        self.state, self.guard.recent = RunState.from_json(saved["run"]), Recent(**saved["guard"]["recent"])
        if remedies:
            self.guard.remedies = Remedies(**saved["guard"]["remedies"])
        self.precision.restore(saved["scaler"])
        if not self.updater.is_sharded:
            self.precision.fall_back(self.guard.remedies.fallback)
        self.metrics.rewind(self.state.step)
        on_first_process(lambda: checkpoint.discard_after(self.folder, self.state.step))

    def roll_back(self, trouble: Trouble) -> None:
        step, seconds, remedies = self.state.step + 1, self.state.seconds, self.guard.remedies
        fallback = remedies.fallback
        saved = on_first_process(lambda: checkpoint.whole_steps(self.folder))
        # Also when giving up: the newest checkpoint has to be a good one.
        trusted = max((each for each in saved if each <= trouble.trusted_step), default=min(saved, default=step))
        on_first_process(lambda: checkpoint.discard_after(self.folder, trusted))
        if self.updater.is_sharded:
            raise give_up(trouble.cause, step, "DeepSpeed cannot roll back", self.precision.dtype)
        target = self.guard.plan_rollback(trouble, step, saved, self.precision.dtype, self.precision.scale_is_fixed)
        folder = checkpoint.checkpoint_path(self.folder, target)
        checkpoint.restore_weights(folder, self.model)
        self.restore(folder, remedies=False)
        self.state.seconds = seconds  # Time, once spent, stays spent.
        cure = f"back to step {target}, skipping that data, at {remedies.rate_factor:.0%} of the learning rate"
        self.metrics.event(step, "rollback", f"{trouble.cause}; {cure}")
        if remedies.fallback != fallback:
            scale = self.precision.loss_scale
            now = "training in float32" if scale is None else f"the loss scale is fixed at {scale:g}"
            self.metrics.event(step, "precision_fallback", f"{now} from here on")

    def _write_checkpoint(self, trusted_step: int) -> None:
        def write_model(folder: Path) -> None:
            save_model(folder, self.model, self.tokenizer, self._record())
            if lora_layers(self.model):
                self._write_adapter(folder / "adapter")

        state = {
            "identity": self.identity,
            "run": asdict(self.state),
            "guard": {"recent": asdict(self.guard.recent), "remedies": asdict(self.guard.remedies)},
            "scaler": self.precision.state(),
        }
        tensors = checkpoint.training_tensors(self.model, None if self.updater.is_sharded else self.updater.optimizer)
        val_loss = self.state.held_out.get("val_loss") if self.state.evaluated_step == self.state.step else None
        folder = checkpoint.checkpoint_path(self.folder, self.state.step)
        checkpoint.write_checkpoint(folder, write_model, tensors, state, val_loss)
        checkpoint.prune(self.folder, self.options.keep_checkpoints, trusted_step)

    def _write_adapter(self, folder: Path) -> None:
        save_adapter(folder, self.model, base_model=str(self.options.model))
        self.tokenizer.save(folder)
        write_stages(folder, self._record())

    def _record(self) -> list[dict[str, Any]]:
        so_far = {"steps": self.state.step, "tokens": self.state.tokens, "held_out": self.state.held_out}
        return [*self.stages[:-1], self.stages[-1] | so_far]
