"""Looking inside a model: the tokens of a text, their probabilities, and where attention goes.

Every text that a model has trained on began with the start token. `Tokenizer.encode` leaves that out, and without it
the probabilities are those of an input that the model has never seen. So these take a text, and add it themselves.
"""

from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from mindling.errors import MindlingError
from mindling.model import gpt
from mindling.model.folder import LoadedModel
from mindling.model.generation import text_prompt


class Token(NamedTuple):
    text: str
    id: int
    probability: float


class AttentionMaps(NamedTuple):
    tokens: list[str]
    weights: Tensor
    """(layers, heads, positions, positions). Each row says how much its token takes from each token, and sums to 1."""


def next_tokens(loaded: LoadedModel, text: str, count: int = 10) -> list[Token]:
    """The likeliest tokens to follow `text`, as generation would see them at temperature 1."""
    probabilities = _probabilities(loaded, text_prompt(loaded.tokenizer, text))[-1]
    likeliest = probabilities.argsort(descending=True)[:count].tolist()
    return [Token(loaded.tokenizer.spell(index), index, probabilities[index].item()) for index in likeliest]


def token_probabilities(loaded: LoadedModel, text: str) -> list[Token]:
    """Each token of `text`, with the probability that the model gave it after those before it."""
    ids = loaded.tokenizer.encode(text)
    rows = _probabilities(loaded, [loaded.tokenizer.start_id, *ids])[:-1]
    return [
        Token(loaded.tokenizer.spell(index), index, row[index].item()) for index, row in zip(ids, rows, strict=True)
    ]


def attention_maps(loaded: LoadedModel, text: str) -> AttentionMaps:
    ids = text_prompt(loaded.tokenizer, text)
    attend, maps = gpt.attend, []

    def attend_and_keep(queries: Tensor, keys: Tensor, values: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # The fast kernels give only weights @ values. With the identity matrix as the values, that is the weights.
        identity = torch.eye(len(ids), device=values.device, dtype=values.dtype).expand(*values.shape[:2], -1, -1)
        maps.append(attend(queries, keys, identity.contiguous(), *args, **kwargs)[0])
        return attend(queries, keys, values, *args, **kwargs)

    with patch.object(gpt, "attend", attend_and_keep):
        _probabilities(loaded, ids)
    if not maps:
        raise MindlingError("The model's code no longer calls `attend`, which is where its attention is read.")
    return AttentionMaps([loaded.tokenizer.spell(index) for index in ids], torch.stack(maps).cpu())


@torch.no_grad()
def _probabilities(loaded: LoadedModel, ids: list[int]) -> Tensor:
    """Of the token after each of `ids`: (positions, vocabulary)."""
    context = loaded.model.config.max_position_embeddings
    if len(ids) > context:
        raise MindlingError(f"The text takes {len(ids):,} tokens, and the model's context has {context:,}. Shorten it.")
    logits: Tensor = loaded.model(torch.tensor([ids], device=loaded.model.device))[0]
    return logits.float().softmax(dim=-1).cpu()
