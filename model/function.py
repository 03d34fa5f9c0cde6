"""Which function the model's code computes, so that weights are never run as another one than they were trained as.

Weights do not say what was done with them: after a change of the activation they still load, and give wrong results.
So the code is asked. It builds a tiny *probe* model with fixed weights, and the probe's logits for a fixed text are
summed up in a few numbers, the *fingerprint*. Tidying the code leaves those as they are. Another formula does not.
"""

import inspect
import tomllib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindling.errors import MindlingError
from mindling.model import experts, gpt
from mindling.model.config import ModelConfig
from mindling.model.edits import CODE_FOLDER, Fingerprint, are_same
from mindling.model.gpt import GPT

FOLDER = Path(__file__).resolve().parent
SOURCE_FILES = ("config.py", "experts.py", "gpt.py", "rotary.py")
FINGERPRINT_LENGTH = 4
# Enough to show an edit that only touches the later blocks, or that limits attention to the last 512 tokens.
PROBE_LAYERS = 8
PROBE_POSITIONS = 544
# Among many tokens, one would find two experts so nearly equal that rounding chooses between them.
PROBE_POSITIONS_WITH_EXPERTS = 32


class OtherFunctionError(MindlingError):
    """The code does not compute the function that some weights were trained as."""


class Edit(NamedTuple):
    """Code that computes another function than the stock model."""

    fingerprint: Fingerprint
    sources: dict[str, bytes]
    """The files as they were when the fingerprint was taken. Their owner may be at the next edit by now."""


def edit_of(config: ModelConfig) -> Edit | None:
    """None if, for a model of this kind, the code computes the stock function."""
    return _edit_of(probe_config(config), _code_in_memory())


def require_function(config: ModelConfig, trained_as: Fingerprint | None, folder: Path) -> None:
    """`trained_as` is the fingerprint of the weights in `folder`, or None for the stock function."""
    edit = edit_of(config)
    if are_same(trained_as, edit.fingerprint if edit else None):
        return
    if trained_as is None:
        cause = f"was trained with the stock model code, but the code in {FOLDER} has been edited"
        cure = "Undo the edit to use this model, for instance with `git stash`."
    else:
        here = "has other edits" if edit else "is the stock code"
        cause = f"was trained with edited model code, but the code in {FOLDER} {here}"
        cure = f"Make that edit again to use this model. Its code is kept in {folder / CODE_FOLDER}."
    raise OtherFunctionError(
        f"{folder} {cause}. The same weights would now give other outputs, so every result would be wrong. {cure} To "
        "compare runs across edits, use `mindling compare --model RUN RUN`, which needs only their records."
    )


def refuse_edited(config: ModelConfig, action: str) -> None:
    """For whatever hands a model to other programs, or takes one from them."""
    if edit_of(config):
        raise OtherFunctionError(
            f"Cannot {action}: the model's code in {FOLDER} has been edited. Other programs have only the stock code, "
            "and would compute something else from the same weights. An edited model works with Mindling's own "
            "commands, such as generate, chat and serve. To share it, share its folder together with your code."
        )


def probe_config(config: ModelConfig) -> ModelConfig:
    """A tiny shape with the same features, among them any field that an edit has added to the config."""
    return replace(
        config,
        hidden_size=32,
        num_hidden_layers=PROBE_LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=0,
        intermediate_size=48,
        vocab_size=64,
        max_position_embeddings=PROBE_POSITIONS,
        rope_scaling=None,
        # No real model has these two values, so it shows if the code ignores them.
        rope_theta=500.0,
        rms_norm_eps=0.01,
        num_experts=4 if config.num_experts else 0,
        num_experts_per_tok=min(config.num_experts_per_tok, 2),
        norm_topk_prob=config.norm_topk_prob or not config.num_experts,
    )


@contextmanager
def probing(config: ModelConfig) -> Iterator[tuple[GPT, Tensor]]:
    """The probe and its ids (1, positions), on the CPU in full fp32. A run's random numbers are left as they were."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # It may be set to multiply in bf16.
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        model = GPT(probe_config(config)).float()
        for name, weight in model.named_parameters():
            # Even a weight that starts at 0 or at 1 gets other values, or its part would not show.
            noise = _noise(name, weight.shape)
            weight.copy_(1 + noise / 4 if weight.ndim < 2 else noise * weight.shape[-1] ** -0.5)
        model.output_weight.mul_(4)  # Large logits show a cap on them.
        positions = PROBE_POSITIONS_WITH_EXPERTS if config.num_experts else PROBE_POSITIONS
        ids = np.random.RandomState(0).randint(model.config.vocab_size, size=(1, positions))
        yield model, torch.from_numpy(ids).long()


def fingerprint_of(logits: Tensor) -> Fingerprint:
    """Sums with fixed random factors, so that every logit counts."""
    factors = _noise("fingerprint", (FINGERPRINT_LENGTH, logits.numel()))
    sums = factors.double() @ logits.flatten().double() / logits.numel() ** 0.5
    return [round(each, 6) for each in sums.tolist()]


def kind_of(config: ModelConfig) -> str:
    """The features that make one stock function differ from another, as stock_functions.toml names them."""
    features = ["tied" if config.tie_word_embeddings else "untied"]
    if config.qk_norm:
        features.append("qk_norm")
    if config.qkv_bias:
        features.append("qkv_bias")
    if config.num_experts:
        features.append("one_expert" if config.num_experts_per_tok == 1 else "several_experts")
        features.append("renormalised" if config.norm_topk_prob else "plain")
    return "-".join(features)


@cache
def stock_fingerprints() -> dict[str, Fingerprint]:
    return tomllib.loads((FOLDER / "stock_functions.toml").read_text(encoding="utf-8"))


@lru_cache(maxsize=64)
def _edit_of(config: ModelConfig, code: tuple[object, ...]) -> Edit | None:
    """`code` only keeps an answer from being used again after the code has changed."""
    kinds = [config]
    if config.num_experts:  # Its probe reads a short text, so the same model without experts reads the long one.
        kinds.append(replace(config, num_experts=0, num_experts_per_tok=1))
    fingerprint = _measure(kinds, seed=0)
    if are_same(fingerprint, [number for kind in kinds for number in stock_fingerprints()[kind_of(kind)]]):
        return None
    if not np.isfinite(fingerprint).all():
        raise MindlingError(f"The edited code in {FOLDER} gives logits that are not finite. Mend the edit.")
    if not are_same(fingerprint, _measure(kinds, seed=1)):
        raise MindlingError(
            f"The edited code in {FOLDER} gives different logits each time for the same input, so evaluations would "
            "be random too. Mindling never calls `eval()`: add noise only if `torch.is_grad_enabled()`, as "
            "`dropout_mask` does."
        )
    return Edit(fingerprint, {name: (FOLDER / name).read_bytes() for name in SOURCE_FILES})


def _measure(kinds: list[ModelConfig], seed: int) -> Fingerprint:
    """`seed` is for any noise that the forward pass adds."""
    fingerprint = []
    try:
        for kind in kinds:
            with probing(kind) as (model, ids):
                torch.default_generator.manual_seed(seed)
                fingerprint += fingerprint_of(model(ids))
    except Exception as error:
        # A mistake in an edit first shows here. Its author needs the traceback, so that stays.
        error.add_note(
            "This came from a tiny model that Mindling builds to see what the model's code computes. "
            "An edit has to take its sizes from `config`, so that it works for any shape."
        )
        raise
    return fingerprint


def _code_in_memory() -> tuple[object, ...]:
    """In a notebook, a function, a method or a constant may be replaced while the program runs."""
    parts: list[Any] = [part for module in (gpt, experts) for part in vars(module).values()]
    parts += [method for part in parts if inspect.isclass(part) for method in vars(part).values()]
    functions = [(part, part.__code__) for part in parts if inspect.isfunction(part)]
    constants = [part for part in parts if isinstance(part, int | float | str)]
    return (*functions, *constants)


def _noise(name: str, shape: Sequence[int]) -> Tensor:
    """NumPy promises that this generator's numbers never change. Each name has its own, so their order is free."""
    numbers = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.tensor(numbers, dtype=torch.float32)
