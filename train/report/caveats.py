"""Ways in which a model does not suit the data that it is about to learn. A run tells of them first, and last."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mindling.tokenizer.bpe import Tokenizer

# A tokenizer that was trained on a language has to split only its rare characters, a few in a hundred.
MOST_SPLIT_SHARE = 0.15
MOST_LONGER_SHARE = 0.01


class Caveat(NamedTuple):
    finding: str
    advice: str = ""
    """What would help more than further training, if anything."""


def unknown_script(tokenizer: Tokenizer, texts: Iterable[str]) -> Caveat | None:
    """A character with no token of its own was rare in the tokenizer's text, and so in the model's."""
    counts = Counter("".join(texts))
    sizes = {character: count * len(character.encode()) for character, count in counts.items()}
    letters = [character for character in counts if character.isalpha() and not character.isascii()]
    split = [letter for letter, ids in zip(letters, tokenizer.encode_batch(letters), strict=True) if len(ids) > 1]
    share = sum(sizes[letter] for letter in split) / max(1, sum(sizes.values()))
    if share <= MOST_SPLIT_SHARE:
        return None
    are_chinese = 2 * sum("\u4e00" <= letter <= "\u9fff" for letter in split) > len(split)
    language = "Chinese" if are_chinese else "that language"
    return Caveat(
        f"{share:.0%} of the data is {'Chinese ' if are_chinese else ''}characters for which the tokenizer has no "
        f"token, so the model has read little or none of {language}, and has to spell it byte by byte.",
        f"to start from a model whose tokenizer and pretraining had {language}, or to leave those rows out",
    )


def unknown_lengths(lengths: Sequence[int], pretrained_context: int) -> Caveat | None:
    """`lengths` are those of some rows, as they will be trained."""
    longer = sum(length > pretrained_context for length in lengths)
    if longer <= MOST_LONGER_SHARE * len(lengths):
        return None
    return Caveat(
        f"The model was pretrained on at most {pretrained_context:,} tokens at a time, and {longer / len(lengths):.0%} "
        f"of these rows are longer, up to {max(lengths):,}. It meets such lengths here for the first time, so it may "
        "lose the thread in a long chat. Pretraining with a higher max_seq_len prevents that."
    )
