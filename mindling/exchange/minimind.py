"""Reading MiniMind's .pth files: bare tensors, with no configuration and no tokenizer."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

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


@dataclass(frozen=True)
class Sizes:
    """What the tensors' shapes reveal. Heads are not among them: only their total width shows."""

    hidden_size: int
    num_hidden_layers: int
    intermediate_size: int
    query_width: int
    key_width: int
    norm_head_size: int
    """With QK-norm, the norm is as long as a head. Otherwise 0."""
    num_experts: int = 0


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
    sizes = _sizes_in(weights)
    match = next((name for name, preset in PRESETS.items() if _sizes_of(preset) == sizes), None)
    if heads is None and match is not None:
        heads = PRESETS[match].num_attention_heads
    head_size = _head_size(sizes, heads)
    embedding = weights["embed_tokens.weight"]
    # Without a match, the rotary base and the norms' epsilon are those of MiniMind's model of the same kind.
    nearest = PRESETS[match or ("64m" if sizes.norm_head_size else "26m")]
    config = replace(
        nearest,
        hidden_size=sizes.hidden_size,
        num_hidden_layers=sizes.num_hidden_layers,
        intermediate_size=sizes.intermediate_size,
        num_attention_heads=sizes.query_width // head_size,
        num_key_value_heads=sizes.key_width // head_size,
        head_dim=head_size,
        num_experts=sizes.num_experts,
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
            f"These are {weights}'s weights, but the tokenizer is {theirs}'s, whose ids mean other things. Give "
            f"--tokenizer {where}. If you did train them with this one, add --trust_tokenizer."
        )


def _sizes_in(weights: dict[str, Tensor]) -> Sizes:
    def shape(name: str) -> torch.Size:
        if name not in weights or weights[name].ndim != 2 or not weights[name].numel():
            raise MindlingError(f"The file has no matrix {name}. Give the weights of MiniMind2 or minimind-3.")
        return weights[name].shape

    norm = weights.get("layers.0.self_attn.q_norm.weight")
    experts = len(weights.get("layers.0.mlp.gate.weight", ()))
    if experts and norm is None:
        raise MindlingError("The file has experts but no QK-norm, as no standard model has. Choose minimind-3's.")
    return Sizes(
        hidden_size=shape("embed_tokens.weight")[1],
        num_hidden_layers=len({name.split(".")[1] for name in weights if name.startswith("layers.")}),
        intermediate_size=shape(f"layers.0.mlp.{'experts.0.' if experts else ''}up_proj.weight")[0],
        query_width=shape("layers.0.self_attn.q_proj.weight")[0],
        key_width=shape("layers.0.self_attn.k_proj.weight")[0],
        norm_head_size=0 if norm is None else norm.numel(),
        num_experts=experts,
    )


def _sizes_of(config: ModelConfig) -> Sizes:
    return Sizes(
        hidden_size=config.hidden_size,
        num_hidden_layers=config.num_hidden_layers,
        intermediate_size=config.intermediate_size,
        query_width=config.num_attention_heads * config.head_size,
        key_width=config.num_key_value_heads * config.head_size,
        norm_head_size=config.head_size if config.qk_norm else 0,
        num_experts=config.num_experts,
    )


def _head_size(sizes: Sizes, heads: int | None) -> int:
    fitting = {
        sizes.query_width // size: size
        for size in ([sizes.norm_head_size] if sizes.norm_head_size else range(sizes.key_width, 0, -1))
        if size % 2 == 0 and sizes.query_width % size == 0 and sizes.key_width % size == 0
    }
    if heads is None and sizes.norm_head_size:
        return sizes.norm_head_size
    if heads in fitting:
        return fitting[heads]
    cause = "matches no preset and cannot tell how many heads it has" if heads is None else f"cannot have {heads} heads"
    raise MindlingError(
        f"This file (width {sizes.hidden_size}, {sizes.num_hidden_layers} layers) {cause}. Pass the "
        f"--num_attention_heads that it was trained with: one of {', '.join(map(str, fitting))}. MiniMind uses 8."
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
