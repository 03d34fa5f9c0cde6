"""NorMuon: Muon with three refinements, each from a paper of 2025.

- Polar Express (arXiv 2505.16932) orthogonalises better in the same five steps, with a polynomial for each.
- NorMuon (arXiv 2510.05491) evens out the step among the neurons, of which Muon leaves some nearly idle.
- Cautious weight decay (arXiv 2510.12402) shrinks a weight only if the step takes it toward zero anyway.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from mindling.train.optim.muon import Muon, orthogonalise

# Each is the best polynomial for the singular values that the one before leaves, starting from those of 0.001 to 1.
OPTIMAL_STEPS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
# A value that rounding has lifted past that range would blow up. So each step first divides the values by this.
MARGIN = 1.02
POLAR_EXPRESS = [(a / MARGIN, b / MARGIN**3, c / MARGIN**5) for a, b, c in OPTIMAL_STEPS]
# How slowly a neuron's mean squared step changes.
NEURON_BETA = 0.9
TINY = 1e-12


class NorMuon(Muon):
    def _step_matrices(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> None:
        ahead = dict(zip(weights, self._momenta_ahead(group, weights, gradients), strict=True))
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)

        for (outputs, _), alike in by_shape.items():
            momenta = torch.stack([ahead[weight] for weight in alike])  # (matrices, outputs, inputs)
            directions = self._evened_out(alike, orthogonalise(momenta, self.cpu_dtype, POLAR_EXPRESS))
            # As in Muon, the step of one output's weights has a length of about 1.
            lengths = directions.norm(dim=(1, 2), keepdim=True).clamp(min=TINY)
            directions = directions * (outputs**0.5 / lengths)

            values = torch.stack(alike)
            is_shrinking = directions * values > 0  # The direction is subtracted.
            directions = directions.add(values * is_shrinking, alpha=group["weight_decay"])
            self.descend(alike, list(directions.contiguous().unbind()), group["lr"], weight_decay=0.0)

    def _evened_out(self, weights: list[Tensor], directions: Tensor) -> Tensor:
        """Divide each neuron's step by its usual size, as AdamW does with each weight's.

        The neurons lie along a matrix's longer side. Along the shorter, orthogonalising has made all lengths equal.
        """
        outputs, inputs = directions.shape[1:]
        squares = directions.square().mean(dim=2 if outputs >= inputs else 1, keepdim=True)
        for weight in weights:
            if "neuron_squares" not in self.state[weight]:
                self.state[weight]["neuron_squares"] = weight.new_zeros(squares.shape[1:])
        averages = [self.state[weight]["neuron_squares"] for weight in weights]
        self.update_averages(averages, list(squares.contiguous().unbind()), NEURON_BETA)
        return directions * (torch.stack(averages) + TINY).rsqrt()
