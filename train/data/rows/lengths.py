"""How long the rows are, judging by a sample: the `--max_seq_len` that they need, and one that is too short."""

from mindling.errors import MindlingError
from mindling.text import counted
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import FIT_SAMPLE_BYTES
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.reader import Reader
from mindling.train.data.rows.tasks import Tasks

LENGTH_STEP, MOST_UNENDED = 128, 0.2


def needed_length(reader: Reader, tokenizer: Tokenizer, reply_tokens: int = 0) -> int:
    """Room for 99 in 100 chats, and for `reply_tokens` that are yet to be written. Text is split, and so needs none."""
    if not isinstance(reader.format, Chats | Preferences | Tasks):
        return 0
    encoded = reader.format.encode(list(reader.sample(FIT_SAMPLE_BYTES)), tokenizer, 1 << 30)
    lengths = sorted(max(len(tokens.ids) for tokens in example) for example in encoded.examples) or [0]
    return -(-(lengths[-1 - len(lengths) // 100] + reply_tokens) // LENGTH_STEP) * LENGTH_STEP


def refuse_short_length(reader: Reader, tokenizer: Tokenizer, max_seq_len: int) -> None:
    records = list(reader.sample(FIT_SAMPLE_BYTES))
    encoded, checked = reader.format.encode(records, tokenizer, max_seq_len), counted(len(records), "row")
    if encoded.dropped * 2 > len(records):
        finding = f"{encoded.dropped:,} of the {checked} checked had nothing to train on within the first"
    elif encoded.unended > MOST_UNENDED * len(encoded.examples):
        finding = (
            f"The model would not learn to stop: in {encoded.unended:,} of the {checked} checked, the reply does not "
            "end within the first"
        )
    else:
        return
    needed = needed_length(reader, tokenizer)
    cure = f" to {needed}" if needed > max_seq_len else ""
    raise MindlingError(f"{finding} {max_seq_len} tokens. Raise --max_seq_len{cure}.")
