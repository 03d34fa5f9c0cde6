"""Running a micro-batch through the blocks. With experts, padding is kept from the routers, and their work is noted."""

from functools import partial
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindling.model.experts import MixtureOfExperts
from mindling.model.gpt import GPT, Block, Masks, masked, rotary_angles
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED


class Routing(NamedTuple):
    """Both are means over a row's tokens: (layers, rows, experts)."""

    probabilities: Tensor
    shares: Tensor
    """Of the picks."""


LATEST_ROUTING: WeakKeyDictionary[GPT, Routing] = WeakKeyDictionary()
"""Of each model's latest pass, until `balancing.py` takes it."""


def run_batch(model: GPT, batch: Batch) -> Tensor:
    """The last block's output (rows, positions, hidden)."""
    if not model.config.num_experts:
        return model.run_blocks(batch.ids)
    # A position matters if it has a target, or comes before one in its row. The rest is padding.
    matters = by_position((batch.targets != IGNORED).float(), batch).flip(1).cumsum(1).flip(1) > 0
    angles = rotary_angles(model.config, torch.arange(batch.ids.shape[1], device=batch.ids.device))
    x, layers, real = model.embed_tokens(batch.ids), [], matters.flatten().nonzero()[:, 0]
    x = masked(x, model.dropout_mask(x))
    for block in model.layers:
        run = partial(_run_block, cast(Block, block), real, *angles, (model.dropout_mask(x), model.dropout_mask(x)))
        recomputed = model.gradient_checkpointing and torch.is_grad_enabled()
        x, sums = checkpoint(run, x, use_reentrant=False, preserve_rng_state=False) if recomputed else run(x)
        layers.append(sums / matters.sum(dim=1, keepdim=True).clamp(min=1))
    LATEST_ROUTING[model] = Routing(*torch.stack(layers).chunk(2, dim=-1))
    return cast(Tensor, x)


def by_position(values: Tensor, batch: Batch) -> Tensor:
    """From one value for each target to (rows, positions), with zeros where there is none."""
    return values.new_zeros(batch.ids.numel()).index_put((batch.positions,), values).view(batch.ids.shape)


def _run_block(block: Block, real: Tensor, cos: Tensor, sin: Tensor, masks: Masks, x: Tensor) -> tuple[Tensor, Tensor]:
    """As `Block.forward`, but only the `real` positions go on to the experts. Also sums each row's routing."""
    flat = (x + masked(block.self_attn(block.input_layernorm(x), cos, sin, None), masks[0])).flatten(0, 1)
    tokens = block.post_attention_layernorm(flat.index_select(0, real))
    output, probabilities, chosen = cast(MixtureOfExperts, block.mlp).route(tokens)
    output = output if masks[1] is None else output * masks[1].flatten(0, 1)[real]
    picks = F.one_hot(chosen, probabilities.shape[1]).float().mean(dim=1)
    noted = torch.cat([probabilities, picks], dim=1)
    by_row = noted.new_zeros(len(flat), noted.shape[1]).index_copy(0, real, noted).unflatten(0, x.shape[:2]).sum(dim=1)
    return flat.index_add(0, real, output).view(x.shape), by_row
