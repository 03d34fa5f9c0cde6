"""`mindling import`: turn MiniMind's weights into a model folder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindling.commands.running import RunningOptions
from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.model.config import ModelConfig
from mindling.program import parse_flags
from mindling.text import counted

SETTINGS_NOT_IN_THE_FILE = ("rope_theta", "rms_norm_eps", "max_position_embeddings", "num_experts_per_tok")


@dataclass(frozen=True, kw_only=True)
class Options(RunningOptions):
    """Turn a .pth file of MiniMind2 or minimind-3 into a model folder, and print a sample of its writing."""

    weights: Path
    """The .pth file."""
    tokenizer: str
    """The tokenizer that it was trained with: a folder, a tokenizer.json or a Hub id."""
    out_dir: Path
    """The model folder to write."""
    num_attention_heads: int | None = None
    """Needed if the file matches no preset and has no QK-norm."""
    rope_theta: float | None = None
    """The base of the rotary positions. Unset, it is the preset's."""
    rms_norm_eps: float | None = None
    """The norms' epsilon. Unset, it is the preset's."""
    max_position_embeddings: int | None = None
    """The model's context, in tokens. Unset, it is 32768, as in MiniMind's own config."""
    num_experts_per_tok: int | None = None
    """How many experts each token uses, in a `_moe` file. Unset, it is 1, as in minimind-3."""
    prompt: str = "中国的首都是"
    """The text that the sample continues."""
    trust_tokenizer: bool = False
    """Accept a tokenizer that seems to be the wrong one for these weights."""
    overwrite: bool = False
    """Replace an earlier model at --out_dir."""

    def __post_init__(self) -> None:
        for name, value in self.given_settings().items():
            if not 0 < value < math.inf:
                raise MindlingError(f"--{name} must be above 0, not {value}.")

    def given_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS_NOT_IN_THE_FILE if getattr(self, name) is not None}


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling import")

    import torch

    from mindling.exchange.destination import check_weights_fit, claim_folder
    from mindling.exchange.minimind import (
        infer_config,
        read_minimind,
        refuse_mixed_generations,
        refuse_wrong_tokenizer,
        show_sample,
    )
    from mindling.files import written_into
    from mindling.model.folder import model_from_weights, save_model
    from mindling.model.function import refuse_edited
    from mindling.tokenizer.bpe import Tokenizer

    device = options.claim_device()
    target = claim_folder(options.out_dir, "--out_dir", overwrite=options.overwrite)
    weights, tokenizer = read_minimind(options.weights.expanduser()), Tokenizer.load(options.tokenizer)
    config, preset = infer_config(weights, options.num_attention_heads)
    config = replace(config, **options.given_settings())
    if tokenizer.vocab_size != config.vocab_size:
        raise MindlingError(
            f"--tokenizer {options.tokenizer} has {tokenizer.vocab_size:,} tokens, but the weights have "
            f"{config.vocab_size:,}. Give the tokenizer that they were trained with."
        )
    if not options.trust_tokenizer:
        refuse_mixed_generations(config, tokenizer)
    refuse_edited(config, "import weights")
    model = model_from_weights(config, weights)
    check_weights_fit(model, torch.float32)
    say(f"All {len(weights)} tensors are accounted for: {sum(w.numel() for w in model.parameters()):,} parameters.")
    _describe(config, preset, options)
    show_sample(model.to(device), tokenizer, options.prompt)
    if not options.trust_tokenizer:
        refuse_wrong_tokenizer(model, tokenizer)
    with written_into(target, last="config.json") as folder:
        save_model(folder, model, tokenizer, [{"stage": "import", "data": [options.weights.name], "held_out": {}}])
    say(f"Wrote {options.out_dir}.")


def _describe(config: ModelConfig, preset: str | None, options: Options) -> None:
    say(
        f"Width {config.hidden_size}, {counted(config.num_hidden_layers, 'layer')}, "
        f"{counted(config.num_attention_heads, 'query head')}, "
        f"{counted(config.num_key_value_heads, 'key-value head')}, {'with' if config.qk_norm else 'no'} QK-norm."
    )
    assumed = [name for name in SETTINGS_NOT_IN_THE_FILE if name not in options.given_settings()]
    assumed = [name for name in assumed if config.num_experts or name != "num_experts_per_tok"]
    flags = " ".join(f"--{name} {getattr(config, name):g}" for name in assumed)
    if assumed and preset:
        say(f"From the matching preset, {preset}: {flags}")
    elif assumed:
        warn(f"No preset has this shape. Assuming {flags}; pass these flags if it was trained with other values.")
