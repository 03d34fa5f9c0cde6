"""Which stage's rows a file holds, for the commands that take any kind."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mindling.errors import MindlingError
from mindling.train.data.files.blocks import Blocks
from mindling.train.data.files.inputs import Inputs, open_inputs
from mindling.train.data.rows.by_columns import stage_for
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import check_sources, first_rows, reader_of, refuse_absent_keys, verdict
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import BadRowError, RowFormat
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.minimal_pairs import MINIMAL_PAIRS, MinimalPairs
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.reader import Reader
from mindling.train.options.data import DataOptions

SAMPLE_BYTES = 200_000


def read_as(stage: str | None, inputs: Inputs, options: DataOptions, to_measure: bool = False) -> tuple[str, Reader]:
    """No stage trains on minimal pairs, so those are known only in files that a model is to be measured on."""
    formats: dict[str, RowFormat[Any]] = {"pretrain": Documents(options.text_key), "dpo": Preferences(), "sft": Chats()}
    if to_measure:
        formats[MINIMAL_PAIRS] = MinimalPairs()
    blocks = Blocks(inputs.sources)
    stage = stage or _likeliest({name: Reader(blocks, each, options, inputs) for name, each in formats.items()})
    return stage, reader_of(inputs, formats[stage], options)


class DataFile(NamedTuple):
    name: str
    stage: str
    reader: Reader


def open_files(options: DataOptions, splits: bool = False) -> list[DataFile]:
    """Each file is read as the stage that it suits. With `splits`, the files are for training: only that split is."""
    inputs, files = open_inputs(options.data_path, options, splits=splits), []
    joined = [replace(inputs, sources=[source]) for source in inputs.sources if len(source.parts) > 1]
    if not splits and any(read_as(None, each, options, to_measure=True)[0] == MINIMAL_PAIRS for each in joined):
        # Many small files are usually read as one. But each of these tests another point of grammar.
        inputs = open_inputs(options.data_path, options, splits=False, joins_small_files=False)
    refuse_absent_keys(Reader(Blocks(inputs.sources), Documents(), options, inputs))
    for source in inputs.sources:
        stage, reader = read_as(None, replace(inputs, sources=[source]), options, to_measure=not splits)
        if len(inputs.sources) > 1 and not (source.was_named or options.strict) and (why := verdict(reader, 0)):
            inputs.skipped[source.name] = why
            continue
        checked = check_sources(reader, is_held_out=True)
        reader.report_unused(checked.unused, checked.left_out)
        files.append(DataFile(source.name, stage, reader))
    inputs.name_skipped()
    if not files:
        raise MindlingError("None of the files holds rows that can be used. `mindling inspect` shows why.")
    return files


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
