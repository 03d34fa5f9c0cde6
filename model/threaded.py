"""Faster matrix products for generating on a CPU, where the usual ones are made for far more rows.

With one row, torch gives the product to a single core on AMD's processors. With a few dozen, it spends much of its time
copying the weights into the order that its kernel reads, which can be done once instead. That makes 32 rows about 1.8
times as fast. torch has only private operations for it: its public `to_mkldnn` gives about half of the gain.
"""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindling.model.gpt import GPT

Product = Callable[[Tensor], Tensor]


def for_generating(model: GPT, rows: int) -> tuple[GPT, Product]:
    """A twin of the model for about this many rows, and its output layer. The model itself is left as it is."""
    if not model.output_weight.is_cpu or model.output_weight.dtype != torch.float32:
        return model, model.logits
    # `deepcopy` takes what is in its memo as copied already, so the twin shares the weights.
    twin = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    for layer in twin.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["forward"] = _with_bias(_product_with(layer.weight.detach(), rows), layer.bias)
    return twin, _product_with(model.output_weight.detach(), rows)


def _with_bias(product: Product, bias: Tensor | None) -> Product:
    return product if bias is None else lambda x: product(x) + bias


def _product_with(weight: Tensor, rows: int) -> Product:
    processor = torch.cpu.get_capabilities()
    if rows > 1 and processor.get("avx2") and torch.backends.mkldnn.is_available():
        # These are the operations with which `torch.compile` does the same. They need the weights' memory once more.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
    return partial(F.linear if "Intel" in str(processor.get("cpu_name")) else project, weight=weight)


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`."""
    if x.numel() != x.shape[-1]:
        return F.linear(x, weight)
    # Each thread takes a slice of the matrix.
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    slices = math.gcd(outputs, threads)
    columns = x.reshape(1, 1, inputs).mT.expand(slices, -1, -1)
    return torch.bmm(weight.reshape(slices, -1, inputs), columns).view(*x.shape[:-1], outputs)
