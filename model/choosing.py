"""From logits to the next token, for many rows at once, each with settings of its own. It all stays on the device."""

import torch
from torch import Tensor

from mindling.model.sampling import Sampling

NOT_FINITE = -1
"""Chosen for a row whose logits are not finite."""
DAMAGED = "The model's output is not finite, so its weights are damaged. Use an earlier checkpoint."


def settings_of(sampling: Sampling, draw: float) -> list[float]:
    """`draw` is random, from 0 to below 1. Each row brings its own, so that its text does not depend on the others."""
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    return [sampling.temperature, sampling.top_k or torch.inf, sampling.top_p, *penalties, draw]


def choose(
    logits: Tensor, settings: Tensor, seen: Tensor | None, counts: Tensor | None = None, all_greedy: bool = False
) -> Tensor:
    """Logits (rows, vocabulary) to ids (rows,).

    Only the penalties need `seen`, which marks the tokens of each row's prompt and reply, and `counts`, which says how
    often its reply has used each.
    """
    temperature, top_k, top_p, repetition, presence, frequency, draw = settings[:, :, None].unbind(dim=1)
    is_finite = logits.sum(dim=1).isfinite()
    if seen is not None:
        logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    if counts is not None:
        logits = logits - presence * (counts > 0) - frequency * counts
    chosen = logits.argmax(dim=1)
    if not all_greedy:
        logits, tokens = logits.sort(dim=1, descending=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        weights = ((logits - logits[:, :1]) / temperature.clamp(min=1e-30)).exp() * (ranks < top_k)
        likelier = weights.cumsum(dim=1) - weights
        totals = (weights * (likelier <= top_p * weights.sum(dim=1, keepdim=True))).cumsum(dim=1)
        # The token on whose stretch of the running total the draw falls.
        rank = (totals < draw * totals[:, -1:]).sum(dim=1, keepdim=True)
        chosen = torch.where(temperature[:, 0] == 0, chosen, tokens.gather(1, rank)[:, 0])
    return torch.where(is_finite, chosen, NOT_FINITE)
