"""The tensors of a checkpoint: taking them from a run, and putting them back.

A *snapshot* is a copy of them, which can be written out while training changes the originals.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.optim import Optimizer

from mindling.manifest import TENSORS
from mindling.model.gpt import GPT
from mindling.model.lora import load_adapter, lora_layers
from mindling.model.tensor_files import read_weights

AVERAGE = "average/"
# For each file, its tensors by name.
TensorFiles = dict[str, dict[str, Tensor]]


def live_training_tensors(model: GPT, optimizer: Optimizer, average: dict[str, Tensor]) -> dict[str, Tensor]:
    """The random state, and under the names of their weights, the optimizer's state and the running average."""
    tensors = {"random/cpu": torch.get_rng_state()}
    if model.device.type == "cuda":
        tensors["random/cuda"] = torch.cuda.get_rng_state(model.device)
    for name, weight in model.named_parameters():
        tensors |= {f"optimizer/{name}/{part}": value for part, value in optimizer.state.get(weight, {}).items()}
    return tensors | {AVERAGE + name: mean for name, mean in average.items()}


def read_average(folder: Path) -> dict[str, Tensor]:
    """Empty if the run kept none."""
    with safe_open(folder / TENSORS, "pt") as file:
        names = [name for name in file.keys() if name.startswith(AVERAGE)]  # noqa: SIM118, since it is no dict.
        return {name.removeprefix(AVERAGE): file.get_tensor(name).clone() for name in names}


def restore_weights(folder: Path, model: GPT) -> None:
    if lora_layers(model):
        load_adapter(folder / "adapter", model)
    else:
        model.load_state_dict(read_weights(folder))


def restore_tensors(folder: Path, model: GPT, optimizer: Optimizer) -> None:
    tensors = load_file(folder / TENSORS)
    torch.set_rng_state(tensors["random/cpu"].clone())
    if model.device.type == "cuda" and "random/cuda" in tensors:
        torch.cuda.set_rng_state(tensors["random/cuda"].clone(), model.device)
    names = {weight: name for name, weight in model.named_parameters()}
    index = {names[w]: i for i, w in enumerate(w for group in optimizer.param_groups for w in group["params"])}
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, name, part = key.split("/")
            state.setdefault(index[name], {})[part] = value.clone()
    # The groups' settings stay those of the present flags.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


class Snapshots:
    """Each snapshot goes into the memory of the one before, since fresh memory takes longer to get than to fill."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[str, str], Tensor] = {}

    @torch.no_grad()
    def take(self, files: TensorFiles) -> TensorFiles:
        """The previous snapshot must have been written by now."""
        copies = {
            file: {name: self._copy(file, name, each) for name, each in tensors.items()}
            for file, tensors in files.items()
        }
        if any(tensor.is_cuda for tensors in files.values() for tensor in tensors.values()):
            torch.cuda.synchronize()
        return copies

    def _copy(self, file: str, name: str, tensor: Tensor) -> Tensor:
        if (file, name) not in self.buffers:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            self.buffers[file, name] = torch.empty(tensor.shape, dtype=dtype, pin_memory=tensor.is_cuda)
        return self.buffers[file, name].copy_(tensor, non_blocking=tensor.is_cuda)
