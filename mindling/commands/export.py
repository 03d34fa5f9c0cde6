"""`mindling export`: write a standalone model folder or a GGUF file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mindling.console import say, shell_command
from mindling.errors import MindlingError
from mindling.program import parse_flags

DTYPES = {"hf": ("fp32", "fp16", "bf16"), "gguf": ("fp32", "fp16", "q8_0")}
# How llama.cpp and torch spell the same types.
SYNONYMS = {"f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write a model in a form that other programs run, with any adapter merged."""

    model: str
    """A run folder, a checkpoint, a model folder, an adapter or a Hub id."""
    format: Literal["hf", "gguf"] = "hf"
    """hf is a folder for transformers and lm-eval. gguf is one file for llama.cpp and Ollama."""
    out: Path
    """The folder or file to write."""
    dtype: str = "fp32"
    """fp32 (or f32) and fp16 (or f16) for either format, bf16 for hf, q8_0 for gguf."""
    rope_scaling_factor: float | None = None
    """Let the model read texts this many times as long as those that it was trained on, by the YaRN method."""
    overwrite: bool = False
    """Replace an earlier export at --out."""

    def checked_dtype(self) -> str:
        dtype = SYNONYMS.get(self.dtype.lower(), self.dtype.lower())
        if dtype not in DTYPES[self.format]:
            choices = ", ".join(DTYPES[self.format])
            raise MindlingError(f"--format {self.format} has no --dtype {self.dtype}. Choose one of {choices}.")
        if self.format == "hf" and self.out.suffix == ".gguf":
            raise MindlingError(
                f"--format hf writes a folder, but --out {self.out} is a GGUF file. Pass --format gguf."
            )
        return dtype


def main(args: Sequence[str]) -> None:
    print(export(parse_flags(Options, args, "mindling export")))


def export(options: Options) -> Path:
    dtype = options.checked_dtype()

    import torch

    from mindling.exchange.destination import check_weights_fit, claim_file, claim_folder, refuse_own_input
    from mindling.exchange.gguf_file import claim_modelfile, write_gguf
    from mindling.files import written_into
    from mindling.model.folder import load_model, save_model
    from mindling.model.function import refuse_edited

    is_gguf = options.format == "gguf"
    target = (claim_file if is_gguf else claim_folder)(options.out, "--out", overwrite=options.overwrite)
    modelfile = claim_modelfile(target, overwrite=options.overwrite) if is_gguf else None
    loaded = load_model(options.model, rope_scaling_factor=options.rope_scaling_factor)
    refuse_edited(loaded.model.config, "export this model")
    refuse_own_input(target, "--out", (loaded.folder, *loaded.base_folders))
    # q8_0 stores a scale for each block of weights, in fp16.
    stored = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "q8_0": torch.float16}[dtype]
    check_weights_fit(loaded.model, stored)
    if modelfile:
        write_gguf(loaded, target, modelfile, dtype)
        say(f"Serve it with llama.cpp:  llama-server -m {shell_command([options.out])}")
        say(f"Or add it to Ollama:      ollama create NAME -f {shell_command([modelfile])}")
    else:
        with written_into(target, last="config.json") as folder:
            save_model(folder, loaded.model, loaded.tokenizer, loaded.stages, stored, loaded.own_sampling)
    return options.out
