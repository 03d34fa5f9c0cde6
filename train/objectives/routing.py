"""Running a micro-batch through the blocks, and what experts add to any objective: a loss that keeps them all in use.

An expert that gets more tokens learns faster, and so gets more still. The balancing loss works against that. For one
row and one layer it is experts * sum(share of the picks * mean probability), which is 1 when the load is even, and the
number of experts when one takes all. Each row is judged by itself, so it does not matter which rows share a pass.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindling.figures import Figure
from mindling.model.experts import MixtureOfExperts
from mindling.model.gpt import GPT, Block, Masks, masked, rotary_angles
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import IGNORED
from mindling.train.objectives.base import Diagnosis, Objective, by_position

# A new router is uneven for a while, and mends by itself.
COLLAPSE_STEPS = 100
IDLE = 0.1
"""An expert is idle with less than this part of an even share."""


class Routing(NamedTuple):
    """Both are means over a row's tokens: (layers, rows, experts)."""

    probabilities: Tensor
    shares: Tensor
    """Of the picks."""


LATEST_ROUTING: WeakKeyDictionary[GPT, Routing] = WeakKeyDictionary()
"""Of each model's latest pass, until `Balanced` takes it."""


def run_batch(model: GPT, batch: Batch) -> Tensor:
    """The last block's output (rows, positions, hidden). Padding is kept from any routers, and their work is noted."""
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


class Balanced(Objective):
    def __init__(self, inner: Objective, coefficient: float) -> None:
        super().__init__(inner.model)
        config = self.model.config
        # In a tuple it is not a submodule, under which the model's weights would have second names.
        self.wrapped, self.coefficient = (inner,), coefficient
        self.shape = (config.num_hidden_layers, config.num_experts)
        self.tallies = tuple(f"picks {layer} {expert}" for layer, expert in np.ndindex(self.shape))
        self.declared = (*inner.declared, Figure("aux_loss", "balancing loss"))
        self.figures = (*inner.figures, "aux_loss", *self.tallies)
        self.ranked_by, self.spike_margin = inner.ranked_by, inner.spike_margin
        self.diagnoses = (*inner.diagnoses, Diagnosis(self._collapse, COLLAPSE_STEPS))
        self.why_no_fast_path = "the number of tokens that each expert gets keeps changing"

    @property
    def inner(self) -> Objective:
        return self.wrapped[0]

    def count(self, batch: Batch) -> int:
        return self.inner.count(batch)

    def derived_figures(self, sums: Mapping[str, float], count: int, text_bytes: int) -> dict[str, float]:
        return self.inner.derived_figures(sums, count, text_bytes)

    def forward(self, batch: Batch) -> Tensor:
        LATEST_ROUTING.pop(self.model, None)
        sums = self.inner(batch)
        if self.model not in LATEST_ROUTING:  # The objective has called the model by itself.
            run_batch(self.model, batch)
        probabilities, shares = LATEST_ROUTING.pop(self.model)  # (layers, rows, experts)
        counts = self.inner.count_by_row(batch)
        balance = (self.shape[1] * (shares * probabilities).sum(dim=2).mean(dim=0) * counts).sum()
        # This adds the balancing loss's gradient and not its value, so `loss` means what it does without experts.
        loss = sums[0] + self.coefficient * (balance - balance.detach())
        return torch.cat([loss[None], sums[1:], balance[None], (shares * counts[:, None]).sum(dim=1).flatten()])

    def logged(self, means: Mapping[str, float]) -> dict[str, Any]:
        shares = self._shares(means)
        own = {"expert_shares": shares.mean(axis=0).tolist(), "busiest_expert_by_layer": shares.max(axis=1).tolist()}
        return self.inner.logged({name: means[name] for name in means if name not in self.tallies}) | own

    def _shares(self, means: Mapping[str, float]) -> NDArray[np.float64]:
        return np.array([means[name] for name in self.tallies]).reshape(self.shape)

    def _collapse(self, means: Mapping[str, float]) -> str | None:
        experts = self.shape[1]
        idle = (self._shares(means) < IDLE / experts).sum(axis=1)
        if 2 * idle.max() < max(1, experts - self.model.config.num_experts_per_tok):
            return None
        return (
            f"The router of layer {idle.argmax() + 1} has collapsed: it gives next to no tokens to {idle.max()} of its "
            f"{experts} experts. Raise --router_aux_loss_coef from {self.coefficient:g}, or lower --learning_rate."
        )
