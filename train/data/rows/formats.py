"""Which stage's rows a file holds, for the commands that take any kind."""

from contextlib import suppress
from typing import Any

from mindling.train.data.files.blocks import Blocks
from mindling.train.data.files.inputs import Inputs, open_inputs
from mindling.train.data.rows.by_columns import stage_for
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import first_rows, reader_of
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import BadRowError, RowFormat
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.reader import Reader
from mindling.train.options.data import DataOptions

SAMPLE_BYTES = 200_000


def read_as(stage: str | None, inputs: Inputs, options: DataOptions) -> tuple[str, Reader]:
    formats: dict[str, RowFormat[Any]] = {"pretrain": Documents(options.text_key), "dpo": Preferences(), "sft": Chats()}
    blocks = Blocks(inputs.sources)
    stage = stage or _likeliest({name: Reader(blocks, each, options, inputs) for name, each in formats.items()})
    return stage, reader_of(inputs, formats[stage], options)


def holds_chats(options: DataOptions) -> bool:
    """For a stage that takes either text or chats."""
    return read_as(None, open_inputs(options.data_path, options), options)[0] != "pretrain"


def _likeliest(readers: dict[str, Reader]) -> str:
    """The stage that can use the most rows of a sample, and of two such the one that leaves less text unused."""
    reader, scores = readers["sft"], {}
    for stage in readers:
        rows = readers[stage].read(reader.blocks.sample(SAMPLE_BYTES))
        unused = rows.unused.total()
        is_second_choice = stage == "pretrain" and reader.columns.asks_for_chats
        scores[stage] = len(rows.records) + rows.left_out.total(), -unused, not is_second_choice
    if max(scores.values())[0]:
        return max(scores, key=scores.__getitem__)
    # No stage can. The refusal should come from the one that knows best what is wrong.
    for row in first_rows(reader, 0, 1):
        with suppress(BadRowError):
            return stage_for(Fields.of_row(row, reader.columns)) or "pretrain"
    return "pretrain"


class AnyText(Documents):
    """Rows of every stage, even mixed, as the texts that a tokenizer learns from."""

    def parse(self, row: Any) -> list[str]:
        for row_format in (Documents(self.text_key), Preferences(), Chats()):
            with suppress(BadRowError):
                return row_format.texts(row_format.with_columns(self.columns).parse(row))  # type: ignore[arg-type]
        return super().parse(row)
