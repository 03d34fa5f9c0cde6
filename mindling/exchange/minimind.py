"""Reading MiniMind's .pth files: bare tensors, with no configuration and no tokenizer."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindling.console import say
from mindling.errors import MindlingError
from mindling.model.config import MINIMIND_POSITIONS, PRESETS, ModelConfig
from mindling.model.generation import continue_text
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.model.tensor_files import read_pickle
from mindling.tokenizer.bpe import Tokenizer

# Both tokenizers have 6,400 entries, but not equally many added tokens.
TOKENIZERS = {3: "MiniMind2", 36: "minimind-3"}
# Part of a key that gives each kind of file away, and why it is refused.
REFUSED_KINDS = {
    ".shared_experts.": (
        "is MiniMind2's mixture of experts, whose shared expert Mindling does not implement. "
        "Choose minimind-3's `_moe` file, or a dense one"
    ),
    "tok_embeddings.": (
        "is an older MiniMind model, from before April 2025. Its rotary pairs are interleaved, so renaming its keys "
        "would give a wrong model. Choose the weights of MiniMind2 or minimind-3"
    ),
    ".lora.": "is a MiniMind LoRA adapter, not a whole model. Merge it into its base with MiniMind first",
}
PLAIN_TEXTS = (
    "今天天气很好，我们一起去公园散步。公园里有很多人，孩子们在草地上玩。",
    "The weather is good today, so we are going for a walk in the park with the children.",
)


def read_minimind(file: Path) -> dict[str, Tensor]:
    """The file's tensors, under the names that `GPT` uses."""
    if not file.is_file():
        raise MindlingError(
            f"--weights {file} is not a file. Give a MiniMind .pth file; a model folder needs no import."
        )
    saved = read_pickle(file)
    if isinstance(saved, dict) and isinstance(saved.get("model"), dict):
        say(f"Leaving out the training state: {', '.join(str(key) for key in saved if key != 'model')}.")
        saved = saved["model"]
    if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise MindlingError(f"{file} is not a dictionary of tensors. Give a file such as MiniMind's full_sft_512.pth.")
    for mark, reason in REFUSED_KINDS.items():
        if any(mark in str(key) for key in saved):
            raise MindlingError(f"{file} {reason}.")
    # DistributedDataParallel and torch.compile each put a prefix of their own before MiniMind's.
    weights = {re.sub(r"^(module\.|_orig_mod\.)*(model\.)?", "", str(key)): value for key, value in saved.items()}
    if len(weights) < len(saved):
        raise MindlingError(f"{file} holds the same tensor name under two prefixes. Give the file of a single model.")
    return weights


def infer_config(weights: dict[str, Tensor], heads: int | None = None) -> tuple[ModelConfig, str | None]:
    """The model's config, and the name of the preset that supplied what the file cannot tell, if one matches."""

    def matrix(name: str) -> Tensor:
        if name not in weights or weights[name].ndim != 2 or not weights[name].numel():
            raise MindlingError(f"The file has no matrix {name}. Give the weights of MiniMind2 or minimind-3.")
        return weights[name]

    norm, experts = weights.get("layers.0.self_attn.q_norm.weight"), len(weights.get("layers.0.mlp.gate.weight", ()))
    if experts and norm is None:
        raise MindlingError("The file has experts but no QK-norm, as no standard model has. Choose minimind-3's.")
    embedding, norm_size = matrix("embed_tokens.weight"), None if norm is None else norm.numel()
    sizes: dict[str, Any] = {
        "hidden_size": embedding.shape[1],
        "num_hidden_layers": len({name.split(".")[1] for name in weights if name.startswith("layers.")}),
        "intermediate_size": len(matrix(f"layers.0.mlp.{'experts.0.' if experts else ''}up_proj.weight")),
        "num_experts": experts,
    }
    query_width, key_width = (len(matrix(f"layers.0.self_attn.{name}.weight")) for name in ("q_proj", "k_proj"))

    def fits(preset: ModelConfig) -> bool:
        size = preset.head_size
        return (
            all(getattr(preset, name) == value for name, value in sizes.items())
            and (query_width, key_width) == (preset.num_attention_heads * size, preset.num_key_value_heads * size)
            and norm_size == (size if preset.qk_norm else None)
        )

    match = next((name for name, preset in PRESETS.items() if fits(preset)), None)
    if heads is None and match is not None:
        heads = PRESETS[match].num_attention_heads
    head_size = _head_size(query_width, key_width, heads, norm_size)
    config = replace(
        # Without a match, the rotary base and the norms' epsilon are those of MiniMind's model of the same kind.
        PRESETS[match or ("64m" if norm_size else "26m")],
        **sizes,
        num_attention_heads=query_width // head_size,
        num_key_value_heads=key_width // head_size,
        head_dim=head_size,
        max_position_embeddings=MINIMIND_POSITIONS,
        vocab_size=len(embedding),
        tie_word_embeddings=torch.equal(weights.get("lm_head.weight", embedding), embedding),
    )
    return config, match


def refuse_mixed_generations(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Only minimind-3's weights have QK-norm."""
    weights = "minimind-3" if config.qk_norm else "MiniMind2"
    if (theirs := TOKENIZERS.get(len(tokenizer.backend.get_added_tokens_decoder()), weights)) != weights:
        where = "the model/ folder of MiniMind's repository" if config.qk_norm else "jingyaogong/MiniMind2"
        raise MindlingError(
            f"These are {weights}'s weights, but the tokenizer is {theirs}'s, whose ids stand for other tokens. For "
            f"--tokenizer, give {where}. If you did train them with this one, add --trust_tokenizer."
        )


def _head_size(query_width: int, key_width: int, heads: int | None, norm_size: int | None) -> int:
    """Only the heads' total width shows in the matrices. But with QK-norm, the norm is as long as a head."""
    if heads is None and norm_size:
        return norm_size
    fitting = {
        query_width // size: size
        for size in ([norm_size] if norm_size else range(key_width, 0, -1))
        if size % 2 == 0 and query_width % size == 0 and key_width % size == 0
    }
    if heads in fitting:
        return fitting[heads]
    cause = "matches no preset and cannot tell how many heads it has" if heads is None else f"cannot have {heads} heads"
    raise MindlingError(
        f"This file {cause}. Pass the --num_attention_heads that it was trained with: one of "
        f"{', '.join(map(str, fitting))}. MiniMind uses 8."
    )


def show_sample(model: GPT, tokenizer: Tokenizer, prompt: str) -> None:
    say("A sample follows. If it is gibberish, the tokenizer is the wrong one.")
    print(prompt + "".join(continue_text(model, tokenizer, prompt, Sampling(max_new_tokens=48, temperature=0))))


def refuse_wrong_tokenizer(model: GPT, tokenizer: Tokenizer) -> None:
    """A wrong one of the right size passes every other check."""
    loss, guessing = min(_loss(model, tokenizer, text) for text in PLAIN_TEXTS), math.log(tokenizer.vocab_size)
    if loss > 0.9 * guessing:
        raise MindlingError(
            f"On plain Chinese and English the model's loss is {loss:.1f}, and blind guessing scores {guessing:.1f}, "
            "so nothing was written. Give the --tokenizer that these weights were trained with. If this is the one, "
            "and the model knows neither language, pass --trust_tokenizer."
        )


@torch.no_grad()
def _loss(model: GPT, tokenizer: Tokenizer, text: str) -> float:
    ids = torch.tensor([tokenizer.start_id, *tokenizer.encode(text)], device=model.device)
    return F.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()
