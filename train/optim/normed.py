"""What `--architecture normed` does in training: the first weights, and an embedding whose vectors keep one size.

Both are only values of ordinary weights. So at every step the model is a stock Qwen3, and model/gpt.py needs no change.
"""

import torch
import torch.nn.functional as F
from torch import nn

from mindling.model.gpt import GPT
from mindling.train.optim.induction import start_with_induction_heads

# A normed embedding's numbers are far larger than the output layer's, so their steps are this many times as large.
EMBEDDING_RATE_FACTOR = 7
# Small, so that at first every token is about as likely as any other.
OUTPUT_STD = 0.001


@torch.no_grad()
def norm_embedding(model: GPT) -> None:
    """Scale each token's vector to a root mean square of 1. This follows every update.

    So the blocks' outputs never drown a rare token, and the embedding bears a high rate, since it cannot grow.
    """
    embedding = model.embed_tokens.weight
    embedding.copy_(F.rms_norm(embedding, embedding.shape[1:]))


@torch.no_grad()
def is_normed(model: GPT) -> bool:
    """Nearly so, since averaging the weights or fine-tuning them changes the sizes a little."""
    if model.lm_head is None:
        return False
    embedding = model.embed_tokens.weight
    sizes = embedding.norm(dim=1) / embedding.shape[1] ** 0.5
    return bool((sizes - 1).abs().mean() < 0.2)


@torch.no_grad()
def set_first_weights(model: GPT, zero_init: bool) -> None:
    assert model.lm_head is not None
    nn.init.normal_(model.lm_head.weight, std=OUTPUT_STD)
    nn.init.normal_(model.embed_tokens.weight)
    for name, weight in model.layers.named_parameters():
        if name.endswith("_proj.weight"):
            # By *fan-in*: a sum of n inputs grows as the root of n, so this keeps the outputs as large as the inputs.
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    if zero_init:
        model.zero_output_projections()
    start_with_induction_heads(model)
    norm_embedding(model)
