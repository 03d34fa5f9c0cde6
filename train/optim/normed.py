"""What `--architecture normed` does in training: the first weights, and an embedding whose vectors keep one size.

Both are only values of ordinary weights. So at every step the model is a stock Qwen3, and model/gpt.py needs no change.
"""

import torch
import torch.nn.functional as F
from torch import nn

from mindling.model.gpt import GPT, Block

# A normed embedding's numbers are far larger than the output layer's, so their steps are this many times as large.
EMBEDDING_RATE_FACTOR = 10
# Small, so that at first every token is about as likely as any other.
OUTPUT_STD = 0.001
# The first number of every token's vector, beside others of about 1.
CONSTANT = 4.0
# How much of the constant goes into the queries and keys of the head that looks back.
LOOK_BACK = 2.0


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
    sizes = model.embed_tokens.weight.square().mean(dim=1).sqrt()
    return model.lm_head is not None and bool((sizes - 1).abs().mean() < 0.2)


@torch.no_grad()
def set_first_weights(model: GPT) -> None:
    assert model.lm_head is not None
    nn.init.normal_(model.lm_head.weight, std=OUTPUT_STD)

    nn.init.normal_(model.embed_tokens.weight)
    model.embed_tokens.weight[:, 0] = CONSTANT
    norm_embedding(model)

    for name, weight in model.layers.named_parameters():
        if name.endswith("_proj.weight"):
            # By *fan-in*: a sum of n inputs grows as the root of n, so this keeps the outputs as large as the inputs.
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    for block in model.layers:
        assert isinstance(block, Block)
        _look_at_previous_token(block, model.config.rope_theta)


def _look_at_previous_token(block: Block, rope_theta: float) -> None:
    """Every language model learns such a head, and most of what it learns later builds on that. So it starts with one.

    The first head's query and key both read the constant, and so are much the same for all tokens. Rotary positions
    then turn them, and they fit best where they point the same way. The key starts one position's turn ahead, so that
    happens one position back.
    """
    attention = block.self_attn
    size = attention.head_size
    pairs = torch.arange(max(1, size // 8))  # Only the pairs that turn fastest can tell neighbours apart.
    one_turn = rope_theta ** (-2 * pairs / size)
    for projection, angles in (attention.q_proj, torch.zeros_like(one_turn)), (attention.k_proj, one_turn):
        projection.weight[pairs, 0] = LOOK_BACK * angles.cos()
        projection.weight[pairs + size // 2, 0] = LOOK_BACK * angles.sin()
