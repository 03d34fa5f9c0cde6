"""A decoder-only GPT. Its parts carry the names that Llama's have in `transformers`.

Each token becomes a vector. Every block then adds to that vector: first what attention gathers from earlier
positions, then what a small feed-forward network makes of it. The last vector scores each possible next token.

Shapes are written as (rows, positions, hidden): sequences in the batch, tokens in each, and `hidden_size`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindling.model.cache import Cache, LayerCache
from mindling.model.config import ModelConfig
from mindling.model.experts import MixtureOfExperts
from mindling.model.rotary import slowdown

INITIAL_STD = 0.02
# Without AMX, torch's attention gains nothing from a CPU's bf16, and plain products are over twice as fast. They keep
# every score in memory, so they serve only up to this many positions.
LONGEST_SPELLED_OUT = 0 if torch.cpu.get_capabilities().get("amx_bf16") else 1024

Masks = tuple[Tensor | None, Tensor | None]  # Dropout's, for the two halves of a block.


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.dropout: Tensor | None = None  # In training, the chance that a number is dropped. It is not saved.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        for weight in self.parameters():
            if weight.ndim == 2 and not weight.is_meta:  # A meta tensor is only a shape, to be loaded into.
                nn.init.normal_(weight, std=INITIAL_STD)

    @property
    def output_weight(self) -> Tensor:
        """(vocabulary, hidden). Usually the embedding itself ("tied"), which saves a small model many weights."""
        return self.embed_tokens.weight if self.lm_head is None else self.lm_head.weight

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(self, ids: Tensor, cache: Sequence[Cache] | None = None) -> Tensor:
        """Ids (rows, positions) to logits (rows, positions, vocabulary): a score for each token that may come next.

        Training calls `run_blocks` instead, and then scores only the positions that have a target.
        """
        return self.logits(self.hidden_states(ids, cache))

    def hidden_states(
        self, ids: Tensor, cache: Sequence[Cache] | None = None, positions: Tensor | None = None
    ) -> Tensor:
        normed: Tensor = self.norm(self.run_blocks(ids, cache, positions))
        return normed

    def run_blocks(self, ids: Tensor, cache: Sequence[Cache] | None = None, positions: Tensor | None = None) -> Tensor:
        """Only generation has a `cache` of the earlier positions, and rows that stand at different `positions`."""
        if positions is None:
            start = cache[0].length if cache else 0
            positions = torch.arange(start, start + ids.shape[1], device=ids.device)
        cos, sin = rotary_angles(self.config, positions)
        x: Tensor = self.embed_tokens(ids)  # (rows, positions, hidden), here and after every block.
        x = masked(x, self.dropout_mask(x))
        for index, block in enumerate(self.layers):
            masks = self.dropout_mask(x), self.dropout_mask(x)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                # Forget the block's inner values, and compute them again in the backward pass, with the same masks.
                x = checkpoint(block, x, cos, sin, None, masks, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, cos, sin, cache[index] if cache else None, masks)
        return x

    def dropout_mask(self, x: Tensor) -> Tensor | None:
        """Zeros at random, so that the model cannot rely on any one number to recite its text. The rest make up."""
        if self.dropout is None or not torch.is_grad_enabled():
            return None
        return torch.rand(x.shape, device=x.device).ge_(self.dropout).div_(1 - self.dropout).type_as(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output_weight)

    def new_cache(self, capacity: int) -> list[LayerCache]:
        return [LayerCache(capacity) for _ in self.layers]

    def zero_output_projections(self) -> None:
        """Make every block start as the identity, which bears a higher learning rate."""
        for name, weight in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.zeros_(weight)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MixtureOfExperts(config, FeedForward) if config.num_experts else FeedForward(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None, masks: Masks = (None, None)) -> Tensor:
        # Each half adds to x and does not replace it, so the gradient has a straight path back to the first block.
        x = x + masked(self.self_attn(self.input_layernorm(x), cos, sin, cache), masks[0])
        return x + masked(self.mlp(self.post_attention_layernorm(x)), masks[1])


class Attention(nn.Module):
    """Each position takes a mix of the earlier positions' values, weighted by how well its query fits their keys.

    Several heads do this side by side. In grouped-query attention, some query heads share each key and value head.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.q_proj = Linear(config.hidden_size, config.num_attention_heads * self.head_size, config.qkv_bias)
        self.k_proj = Linear(config.hidden_size, config.num_key_value_heads * self.head_size, config.qkv_bias)
        self.v_proj = Linear(config.hidden_size, config.num_key_value_heads * self.head_size, config.qkv_bias)
        self.o_proj = Linear(config.num_attention_heads * self.head_size, config.hidden_size)
        self.q_norm = RMSNorm(self.head_size, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, config.rms_norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_size)  # (rows, positions, heads, head size)
        queries, keys, values = (each.view(heads) for each in project(x, self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)  # Keeps their products from growing.
        queries, keys = rotate(queries, cos, sin), rotate(keys, cos, sin)
        # Heads are independent, so they go beside the rows: (rows, heads, positions, head size).
        queries, keys, values = queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        mixed = attend(queries, keys, values, cache.mask if cache else None)
        mixed = mixed.transpose(1, 2).flatten(2)  # (rows, positions, heads * head size)
        output: Tensor = self.o_proj(mixed)
        return output


class FeedForward(nn.Module):
    """SwiGLU, on each position by itself: widen it twice, let one copy gate the other, and narrow it again."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        output: Tensor = self.down_proj(F.silu(gate) * up)
        return output


class RMSNorm(nn.Module):
    """x / sqrt(mean(x ** 2)) * weight, so that a layer's input has one size however much has been added to it."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        # Squares overflow fp16, and autocast on a CPU would not protect them.
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).type_as(x)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)  # Of the models that load here, only Qwen2 has any.

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)  # x @ weight.T: (..., inputs) to (..., outputs).


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output for the same x."""
    are_plain = all(isinstance(layer, Linear) and layer.bias is None for layer in layers)
    if are_plain and x.is_cuda and torch.compiler.is_compiling():
        # One wide product costs a GPU less than several narrow ones, and the compiler joins the weights for free.
        joined = F.linear(x, torch.cat([layer.weight for layer in layers]))
        outputs: Sequence[Tensor] = joined.split([layer.out_features for layer in layers], dim=-1)
        return outputs
    return [layer(x) for layer in layers]


def rotary_angles(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines (positions, 1, head size). Not buffers, which `.half()` would round.

    Rotary positions turn each pair of numbers in a head by an angle that grows with the position: some pairs quickly,
    others slowly. The product of a turned query and a turned key then depends on how far apart they are.
    """
    exponents = torch.arange(0, config.head_size, 2, device=positions.device, dtype=torch.float32) / config.head_size
    frequencies = (config.rope_theta**exponents).reciprocal()
    if scaling := config.rope_scaling:
        frequencies = frequencies * slowdown(config, frequencies)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if scaling:
        cos, sin = cos * scaling.attention_factor, sin * scaling.attention_factor
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + half a head) by its position's angle."""
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # The head's second half, and then its first.
    return torch.addcmul(x * cos, swapped, sin).type_as(x)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(queries @ keys.T / sqrt(head size)) @ values, where no position may look at a later one (causal).

    Padding needs no mask: it is on the right, where no real position looks. In generation, `mask` hides the part of the
    cache that a shorter row has not filled.
    """
    new, total = queries.shape[2], keys.shape[2]
    if new == 1 < total or mask is not None:
        # One new position sees all the keys. So heads that share keys can pose as positions, and read them once.
        folded = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
        return F.scaled_dot_product_attention(folded, keys, values, attn_mask=mask).reshape(queries.shape)
    if not queries.is_cpu:
        # With shared heads, a GPU can fall back to its slow kernel: in fp32, and on cards before Ampere.
        sharing = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(sharing, dim=1), values.repeat_interleave(sharing, dim=1)
    elif new == total and (torch.compiler.is_compiling() or new > 128):
        # A CPU also works out the scores that it then hides. The first half can do without half of the keys.
        first = _attend_causally(*(each[:, :, : new // 2] for each in (queries, keys, values)))
        return torch.cat([first, _attend_causally(queries[:, :, new // 2 :], keys, values)], dim=2)
    return _attend_causally(queries, keys, values)


def _attend_causally(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries belong to the last of the keys' positions."""
    (heads, new, size), total = queries.shape[1:], keys.shape[2]
    spell_out = queries.is_cpu and queries.dtype == torch.bfloat16 and total <= LONGEST_SPELLED_OUT
    if new == total and not spell_out:
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=queries.is_cpu)
    later = queries.new_full((new, total), -torch.inf).triu(total - new + 1)  # Added to the scores, it hides them.
    if not spell_out:
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=later, enable_gqa=queries.is_cpu)
    # The formula itself. Heads that share keys pose as more positions.
    later, keys, values = later.repeat(heads // keys.shape[1], 1), keys.flatten(0, 1), values.flatten(0, 1)
    # The product adds the mask, since a compiled softmax that works it out for each score takes twice as long.
    scores = torch.baddbmm(later, (queries * size**-0.5).reshape(keys.shape[0], -1, size), keys.mT)
    return (scores.softmax(dim=-1) @ values).view(queries.shape)
