"""LoRA: freeze the model and train a low-rank change to some of its matrices. Saved in PEFT's format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mindling.errors import MindlingError
from mindling.files import read_json, write_json
from mindling.model.gpt import GPT
from mindling.model.tensor_files import save_tensors

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Many of PEFT's methods save the same tensors and mean something else by them. So any other setting has to be off.
UNDERSTOOD = {
    *("r", "lora_alpha", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"),
    *("base_model_name_or_path", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    "trainable_token_indices",
    *("megatron_core", "qalora_group_size"),  # These have values even when their methods are off.
}
# The other ways to start, such as PiSSA and OLoRA, also change the base's weights.
UNDERSTOOD_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian")}
# The two layers that have a row for each token, and what PEFT calls the rows that an adapter trains in each.
TOKEN_LAYERS = {
    "embed_tokens": "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta",
    "lm_head": "base_model.model.lm_head.token_adapter.trainable_tokens_delta",
}
# Tokens that a model has never met drift together. In SmolLM2-135M, `<|im_end|>` lies 0.02 of the usual distance from
# its nearest neighbour, and LoRA alone cannot make it likely. In the Instruct model it lies at 0.15, and is learned.
TWIN_DISTANCE = 0.1


class LoRALinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.rank, self.alpha, self.enabled = rank, alpha, True
        self.lora_A = nn.Parameter(base.weight.new_empty(rank, base.in_features))
        # B starts at zero, so training starts from exactly the base model.
        self.lora_B = nn.Parameter(base.weight.new_zeros(base.out_features, rank))
        nn.init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))

    def forward(self, x: Tensor) -> Tensor:
        output = F.linear(x, self.weight, self.bias)
        if self.enabled:
            output = output + F.linear(F.linear(x, self.lora_A) * (self.alpha / self.rank), self.lora_B)
        return output

    def merged_weight(self) -> Tensor:
        return self.weight + (self.lora_B @ self.lora_A) * (self.alpha / self.rank)


class TrainedTokens(nn.Module):
    """An embedding or an output layer that is frozen, but for the rows of a few tokens."""

    ids: Tensor

    def __init__(self, frozen: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.frozen, self.enabled = frozen, True
        self.register_buffer("ids", torch.tensor(ids, device=frozen.device), persistent=False)
        self.lora_rows = nn.Parameter(frozen.detach()[self.ids])  # (tokens, hidden)

    @property
    def weight(self) -> Tensor:
        return self.frozen.index_copy(0, self.ids, self.lora_rows) if self.enabled else self.frozen

    def forward(self, ids: Tensor) -> Tensor:
        """The same as F.embedding(ids, self.weight), without copying the whole matrix."""
        vectors = F.embedding(ids, self.frozen)
        if not self.enabled:
            return vectors
        is_trained, row = (ids[..., None] == self.ids).max(dim=-1)
        return torch.where(is_trained[..., None], F.embedding(row, self.lora_rows), vectors)


def add_lora(model: GPT, rank: int, alpha: float, targets: Sequence[str]) -> None:
    """`targets` are layer names such as `q_proj`, or longer endings such as `layers.0.mlp.up_proj`."""
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and f".{name}".endswith(tuple(f".{target}" for target in targets)):
            model.set_submodule(name, LoRALinear(layer, rank, alpha))


def train_tokens(model: GPT, ids_by_layer: Mapping[str, Sequence[int]]) -> None:
    """Make the rows of these tokens, and of no others, a part of the adapter."""
    for name in TOKEN_LAYERS:
        layer, ids = getattr(model, name), list(ids_by_layer.get(name, ()))
        is_trained = isinstance(layer, TrainedTokens)
        if layer is None or ids == (layer.ids.tolist() if is_trained else []):
            continue
        frozen = layer.frozen if is_trained else layer.weight
        # Nothing calls an output layer: `GPT.logits` only reads its weight. So an embedding can stand for either.
        setattr(model, name, TrainedTokens(frozen, ids) if ids else nn.Embedding.from_pretrained(frozen))


@torch.no_grad()
def has_twin(model: GPT, token: int) -> bool:
    """Whether another token's row is so near that the two get nearly the same logit, whatever the blocks put out."""
    distances = torch.cdist(model.output_weight[token, None], model.output_weight)[0]
    nearest_other = distances.kthvalue(2).values
    return bool(nearest_other < TWIN_DISTANCE * distances.median())


def token_layers(model: GPT) -> dict[str, TrainedTokens]:
    return {name: layer for name, layer in model.named_children() if isinstance(layer, TrainedTokens)}


def lora_layers(model: GPT) -> dict[str, LoRALinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoRALinear)}


@contextmanager
def adapter_off(model: GPT) -> Iterator[None]:
    """Inside this block, the model is its own frozen base."""
    layers: list[LoRALinear | TrainedTokens] = [*lora_layers(model).values(), *token_layers(model).values()]
    for layer in layers:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.enabled = True


@torch.no_grad()
def merged_weights(model: GPT) -> dict[str, Tensor]:
    """The weights of a plain model that computes what this one does, with or without an adapter."""
    weights = {name: weight for name, weight in model.state_dict().items() if ".lora_" not in name}
    for name, layer in lora_layers(model).items():
        weights[f"{name}.weight"] = layer.merged_weight()
    for name, tokens in token_layers(model).items():
        del weights[f"{name}.frozen"]
        weights[f"{name}.weight"] = tokens.weight
    return weights


def save_adapter(folder: Path, model: GPT, base_model: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / ADAPTER_CONFIG, adapter_config(model, base_model))
    weights = {name: weight.detach().float().cpu() for name, weight in adapter_weights(model).items()}
    save_tensors(weights, folder / ADAPTER_WEIGHTS)


def adapter_config(model: GPT, base_model: str) -> dict[str, Any]:
    layers = lora_layers(model)
    first = next(iter(layers.values()))
    tokens = {name: layer.ids.tolist() for name, layer in token_layers(model).items()}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        **({"trainable_token_indices": tokens} if tokens else {}),
    }


def adapter_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
    unknown = {name: value for name, value in settings.items() if value and name not in UNDERSTOOD}
    if used := [f"{name}={value!r}" for name, value in unknown.items() if value not in UNDERSTOOD_VALUES.get(name, ())]:
        raise MindlingError(
            f"The adapter in {folder} uses {', '.join(used)[:300]}, and Mindling implements only plain LoRA. "
            "Merge it with peft first, and give the merged model."
        )
    return settings


def load_adapter(folder: Path, model: GPT) -> None:
    """Put the adapter's weights into `model`, first adding its layers if the model has none."""
    settings = adapter_settings(folder)
    try:
        saved = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise MindlingError(
            f"Could not read {folder / ADAPTER_WEIGHTS}: {error}. Copy or download it again."
        ) from error
    if not lora_layers(model):
        layers = {name.removeprefix("base_model.model.model.").partition(".lora_")[0] for name in saved}
        if isinstance(targets := settings.get("target_modules"), list):  # A layer that is left out fails below.
            layers = {name for name in layers if f".model.{name}".endswith(tuple(f".{each}" for each in targets))}
        add_lora(model, settings.get("r", 8), settings.get("lora_alpha", 8), sorted(layers))  # As PEFT assumes.
    train_tokens(model, _tokens_named(settings, folder, model))
    parameters = adapter_weights(model)
    if {name: w.shape for name, w in saved.items()} != {name: w.shape for name, w in parameters.items()}:
        raise MindlingError(f"The adapter in {folder} is not plain LoRA for this base model. Merge it with peft first.")
    with torch.no_grad():
        for name, weight in parameters.items():
            weight.copy_(saved[name])


def _tokens_named(settings: dict[str, Any], folder: Path, model: GPT) -> dict[str, list[int]]:
    named = settings.get("trainable_token_indices") or {}
    by_layer = named if isinstance(named, dict) else {"embed_tokens": named}  # PEFT takes a bare list for that layer.
    for ids in by_layer.values():
        if not isinstance(ids, list) or not all(
            type(each) is int and 0 <= each < model.config.vocab_size for each in ids
        ):
            raise MindlingError(
                f"The trainable_token_indices of the adapter in {folder} are not tokens of this base model. "
                "Give the base that it was trained on."
            )
    return by_layer


def adapter_weights(model: GPT) -> dict[str, Tensor]:
    """Under the names that PEFT gives them."""
    weights: dict[str, Tensor] = {TOKEN_LAYERS[name]: layer.lora_rows for name, layer in token_layers(model).items()}
    for name, layer in lora_layers(model).items():
        weights[f"base_model.model.model.{name}.lora_A.weight"] = layer.lora_A
        weights[f"base_model.model.model.{name}.lora_B.weight"] = layer.lora_B
    return weights
