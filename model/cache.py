"""The keys and values of earlier positions, kept so that generation computes each position once."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values, in buffers that are allocated once."""

    keys: Tensor
    values: Tensor

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append new positions, and return all positions so far."""
        rows, heads, added, head_size = keys.shape
        if self.length == 0:
            self.keys = keys.new_empty(rows, heads, self.capacity, head_size)
            self.values = values.new_empty(rows, heads, self.capacity, head_size)
        start, self.length = self.length, self.length + added
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]
