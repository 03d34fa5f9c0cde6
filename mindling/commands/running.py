"""The flags of every command that runs a finished model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mindling.devices import DeviceName, choose_device
from mindling.errors import MindlingError
from mindling.model.own_sampling import SHARED_SETTINGS
from mindling.model.sampling import Sampling

if TYPE_CHECKING:
    import torch

    from mindling.model.folder import LoadedModel


@dataclass(frozen=True, kw_only=True)
class RunningOptions:
    """Where a finished model runs."""

    device: DeviceName = "auto"
    """auto is the GPU that torch can use, or else the CPU."""
    num_threads: int | None = None
    """Threads that compute on a CPU. By default, one for each core."""
    cuda_graphs: bool = False
    """Replay each step of generating as a CUDA graph, so that a fast card need not wait for Python."""

    def claim_device(self) -> "torch.device":
        from mindling.train.hardware.cpu import use_cores

        if self.num_threads is not None and self.num_threads < 1:
            raise MindlingError(f"--num_threads must be at least 1, not {self.num_threads}.")
        use_cores(self.num_threads, device := choose_device(self.device))
        return device


@dataclass(frozen=True, kw_only=True)
class LoadingOptions(RunningOptions):
    """How a finished model is loaded."""

    rope_scaling_factor: float | None = None
    """Let the model read texts this many times as long as those that it was trained on, by the YaRN method."""

    def load(self, name: str, to_chat: bool = False) -> "LoadedModel":
        from mindling.model.folder import load_model

        return load_model(name, self.claim_device(), rope_scaling_factor=self.rope_scaling_factor, to_chat=to_chat)


def sampling_for(loaded: "LoadedModel", flags: Sampling, args: Sequence[str]) -> Sampling:
    """The model's own settings hold, but for those whose flags are among `args`."""
    given = {arg.partition("=")[0].removeprefix("--").replace("-", "_") for arg in args if arg.startswith("--")}
    own, names = loaded.sampling, (*SHARED_SETTINGS, "max_new_tokens")
    return replace(flags, **{name: getattr(own, name) for name in names if name not in given})
