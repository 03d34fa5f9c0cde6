"""The objective of GRPO: make the tokens of better replies likelier, and those of worse replies less likely.

A reply's *advantage* is how far its reward lies above the mean of its group, in standard deviations. A token's *ratio*
is its probability now, divided by its probability when it was sampled. The loss is about -ratio * advantage. Its value
says nothing about progress, as the advantages of a group add up to zero. Watch the reward instead.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mindling.figures import Figure
from mindling.model.gpt import GPT
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.rollouts import RolloutBatch
from mindling.train.objectives.base import Diagnosis, Objective, frozen_copy, reference_of
from mindling.train.objectives.cross_entropy import cross_entropy
from mindling.train.objectives.next_token import hidden_at_targets
from mindling.train.options import GRPOOptions

CISPO_CAP = 5.0
NEARLY_ALL, STUCK_UPDATES = 0.9, 20


class Policy(Objective):
    ranked_by = "reward"
    spike_margin = math.inf
    why_no_fast_path = "each reply brings its own advantage"

    def __init__(self, model: GPT, options: GRPOOptions, reward_names: Sequence[str]) -> None:
        super().__init__(model)
        self.options, self.reference = options, frozen_copy(model) if options.kl_beta else ()
        computed = (
            Figure("loss", "loss"),
            *[Figure("kl", "KL from the start")] * bool(options.kl_beta),
            *[Figure("clipped", "share of tokens clipped")] * (options.num_iterations > 1),
        )
        self.scored = (
            Figure("reward", "reward", "{label} {value:.3f}", lower_is_better=False),
            *(Figure(f"reward_{name}", name, "{label} {value:.3f}", lower_is_better=False) for name in reward_names),
            Figure("reply_tokens", "tokens in a reply", "{value:.1f} {label}"),
            Figure("equal_groups", "share of tied groups"),
        )
        """These come with the rollouts."""
        self.figures = tuple(figure.name for figure in computed + self.scored)
        self.declared = (
            *computed,
            *self.scored,
            Figure("spread", "spread of the reward", "spread {value:.3f}", derived=True),
        )
        self.diagnoses = (Diagnosis(_nothing_to_compare, STUCK_UPDATES, also_at_end=True),)

    def count(self, batch: Batch) -> int:
        return len(batch.examples)

    def count_by_row(self, batch: Batch) -> Tensor:
        return (super().count_by_row(batch) > 0).float()

    def forward(self, batch: RolloutBatch) -> Tensor:
        options, rollouts = self.options, batch.rollouts
        advantages = batch.by_target([each.advantage for each in rollouts])  # (targets,), as are all of these.
        weights = batch.by_target([each.weight for each in rollouts])
        reference_log_probs = self._reference_log_probs(batch) if options.kl_beta else None
        log_probs = log_probs_of(self.model, batch, options.temperature)
        old = [value for each in rollouts for value in each.old_log_probs or ()]
        # With fresh samples the ratio is 1, and its gradient is that of log p.
        ratios = (log_probs - (log_probs.new_tensor(old) if old else log_probs.detach())).exp()

        if options.loss_type == "cispo":
            # A token that has risen a lot still counts, but by no more than the cap.
            cap = options.epsilon_high or CISPO_CAP
            losses, is_clipped = -ratios.detach().clamp(max=cap) * advantages * log_probs, ratios > cap
        else:
            # A token that has moved far enough in the wanted direction gets no more gradient from these samples.
            bounded = ratios.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
            losses = -torch.minimum(ratios * advantages, bounded * advantages)
            is_clipped = bounded * advantages < ratios * advantages
        columns = {"loss": losses, "clipped": is_clipped}
        if reference_log_probs is not None:
            gap = reference_log_probs - log_probs
            kl = gap.exp() - gap - 1  # Never negative, and on average the KL divergence.
            columns |= {"loss": losses + options.kl_beta * kl, "kl": kl}
        computed = [(columns[name] * weights).sum() for name in self.figures if name in columns]
        scored = [sum(each.figures[figure.name] for each in rollouts) for figure in self.scored]
        return torch.cat([torch.stack(computed), log_probs.new_tensor(scored)])

    def _reference_log_probs(self, batch: Batch) -> Tensor:
        with reference_of(self.model, self.reference) as reference:
            return log_probs_of(reference, batch, self.options.temperature)

    def derived_figures(self, sums: Mapping[str, float], count: int, text_bytes: int) -> dict[str, float]:
        """The standard deviation of the reward among the held-out prompts."""
        return {"spread": max(0.0, sums["squared reward"] / count - (sums["reward"] / count) ** 2) ** 0.5}


def log_probs_of(model: GPT, batch: Batch, temperature: float) -> Tensor:
    """Of each target, at the temperature at which it was sampled. Dividing the vectors divides the logits."""
    return -cross_entropy(hidden_at_targets(model, batch) / temperature, model.output_weight, batch.targets)


def _nothing_to_compare(means: Mapping[str, float]) -> str | None:
    if means["equal_groups"] < NEARLY_ALL:
        return None
    return (
        f"In {means['equal_groups']:.0%} of the groups all replies earn the same reward (the mean is "
        f"{means['reward']:.2f}), and GRPO can only learn from differences within a group. If they all fail, teach the "
        "task by SFT first, use easier prompts, give partial rewards, or raise --temperature or --num_generations. "
        "If they all succeed, the task is learned."
    )
