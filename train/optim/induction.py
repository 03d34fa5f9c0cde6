"""First weights with which a new model can already copy from its context.

A text repeats its names and phrases. So after "Mary Smith ... Mary", a good guess is "Smith". A transformer makes that
guess with two attention heads (Olsson et al. 2022, "In-context Learning and Induction Heads"):

1. In an early block, a *previous-token head* notes at each position which token came before it.
2. In a later block, an *induction head* looks for a position whose note names the present token. The token at that
   position followed the present one last time.

Neither head is of much use without the other, so a model takes millions of tokens to stumble on the pair. Here they
are written into the first weights. Training is free to change them, and still has to learn what to do with the token
that they find. A long run would find them by itself, so it is short runs that gain.

The heads read and write three parts of a position's vector:

    | constant | name ... | the rest of the embedding ... | note ... |

The *name* is a stretch of the token's random embedding, and so tells it from other tokens. The *note* starts empty.
"""

import torch

from mindling.errors import MindlingError
from mindling.model.config import ModelConfig
from mindling.model.gpt import GPT, Attention, Block

# The first number of every token's vector, beside others of about 1.
CONSTANT = 4.0
# How much of the constant goes into the query and the key of a previous-token head.
LOOK_BACK = 2.0
# How much of the name goes into the query of an induction head, and of the note into its key.
MATCH = 2.0
# The two heads keep this share of their random weights, so that what is written here decides where they look.
RANDOM_SHARE = 0.1


@torch.no_grad()
def start_with_induction_heads(model: GPT) -> None:
    """The embedding has to be random, with numbers of about 1, and the matrices scaled by their fan-in."""
    config = model.config
    first, *later = (block.self_attn for block in model.layers if isinstance(block, Block))
    for attention in (first, *later):
        _refuse_other_matrices(attention, config)
    name, note = _name_and_note(config)
    model.embed_tokens.weight[:, 0] = CONSTANT
    model.embed_tokens.weight[:, note] = 0

    _keep_little_of(first, head=0, key_head=0)
    _look_at_previous_token(first, config)
    _write_note(first, name, note)
    for attention in later:
        _keep_little_of(attention, config.num_attention_heads - 1, config.num_key_value_heads - 1)
        _look_for_note(attention, name, note)
        if config.num_attention_heads > 1:  # Most of what a block learns builds on the token before.
            _look_at_previous_token(attention, config)


def _refuse_other_matrices(attention: Attention, config: ModelConfig) -> None:
    """To leave the heads out instead would make an edit of attention look worse than it is."""
    width = config.hidden_size
    queries = config.num_attention_heads * config.head_size
    keys = config.num_key_value_heads * config.head_size
    needed = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width), "o_proj": (width, queries)}
    found = {name: tuple(weight.shape) for name, weight in attention.named_parameters()}
    for name, shape in needed.items():
        if found.get(f"{name}.weight") != shape:
            raise MindlingError(
                f"The normed architecture writes its first weights into attention's {name}, which your edit has "
                "renamed or reshaped. Pass --architecture standard, also to the runs that you compare this one with."
            )


def _name_and_note(config: ModelConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """Their places in the vector. Each fills half a head, but leaves most of the vector to the embedding."""
    pairs = max(1, min(config.head_size // 4, config.hidden_size // 8))
    places = torch.arange(2 * pairs)
    return 1 + places, config.hidden_size - len(places) + places


def _keep_little_of(attention: Attention, head: int, key_head: int) -> None:
    """Several query heads may share one head of keys, so the two are counted apart."""
    size = attention.head_size
    attention.q_proj.weight[head * size : (head + 1) * size] *= RANDOM_SHARE
    attention.k_proj.weight[key_head * size : (key_head + 1) * size] *= RANDOM_SHARE


def _look_at_previous_token(attention: Attention, config: ModelConfig) -> None:
    """The first head's query and key both read the constant, and so are much the same for all tokens.

    Rotary positions then turn them, and they fit best where they point the same way. The key starts one position's turn
    ahead, so that happens one position back.
    """
    size = attention.head_size
    pairs = torch.arange(max(1, size // 8))  # Only the pairs that turn fastest can tell neighbours apart.
    partners = pairs + size // 2
    one_turn = config.rope_theta ** (-2 * pairs / size)
    for projection, angles in (attention.q_proj, torch.zeros_like(one_turn)), (attention.k_proj, one_turn):
        projection.weight[pairs, 0] = LOOK_BACK * angles.cos()
        projection.weight[partners, 0] = LOOK_BACK * angles.sin()


def _write_note(attention: Attention, name: torch.Tensor, note: torch.Tensor) -> None:
    """The first head takes the name of the token that it looks at, and its output puts that into the note."""
    values = torch.arange(len(name))
    attention.v_proj.weight[values] = 0
    attention.v_proj.weight[values, name] = 1
    attention.o_proj.weight[note] = 0
    attention.o_proj.weight[note, values] = 1


def _look_for_note(attention: Attention, name: torch.Tensor, note: torch.Tensor) -> None:
    """The last head's query is the token's own name, and its key is the note. They fit where the two are the same.

    Both go into the pairs of numbers that rotary positions turn most slowly, so the distance hardly matters.
    """
    size = attention.head_size
    pairs = torch.arange(size // 2 - len(name) // 2, size // 2)
    places = torch.cat([pairs, pairs + size // 2])
    in_last_head = places - size  # Negative indices count from the end.
    attention.q_proj.weight[in_last_head, name] = MATCH
    attention.k_proj.weight[in_last_head, note] = MATCH
