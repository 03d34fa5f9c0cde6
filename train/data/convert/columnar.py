"""Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.train.data.convert.output import CHUNK_BYTES, Rows

ROWS_AT_ONCE = 256
FAULTS = (pyarrow.ArrowException, OSError, UnicodeError, OverflowError)


def parquet_rows(path: Path, name: str) -> Rows:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
            batches = table.iter_batches(ROWS_AT_ONCE, columns=_columns(table.schema_arrow))
            with Progress(f"Converting {name}", table.metadata.num_rows) as progress:
                for row in _rows(batches):
                    progress.advance(1)
                    yield row
    except FAULTS as error:
        raise MindlingError(f"{name} is a truncated or damaged Parquet file ({error}). Fetch it again.") from None


def arrow_rows(path: Path, name: str) -> Rows:
    """`save_to_disk` writes Arrow's stream form, and Feather its file form."""

    def batches() -> Iterator[Any]:
        with pyarrow.OSFile(str(path)) as file, Progress(f"Converting {name}", file.size()) as progress:
            if file.read_at(6, 0) == b"ARROW1":
                whole = pyarrow.ipc.open_file(file)
                stored = map(whole.get_batch, range(whole.num_record_batches))
            else:
                file.seek(0)
                stored = pyarrow.ipc.open_stream(file)
            for batch in stored:
                progress.advance(batch.nbytes)
                wanted = batch.select(_columns(batch.schema))
                yield from (wanted.slice(start, ROWS_AT_ONCE) for start in range(0, len(batch), ROWS_AT_ONCE))

    try:
        yield from _rows(batches())
    except FAULTS as error:
        raise MindlingError(f"{name} is a truncated or damaged Arrow file ({error}). Fetch it again.") from None


def _columns(schema: Any) -> list[str]:
    """A date is never the text, and one in the wrong unit cannot even be converted."""
    return [field.name for field in schema if not pyarrow.types.is_temporal(field.type)]


def _rows(batches: Iterator[Any]) -> Rows:
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        yield json.dumps(_without_nulls(row), ensure_ascii=False, default=_as_json).encode(), number


def _as_json(value: Any) -> Any:
    """Bytes may be text. An image is not, and becomes something that no role takes, but whose key can be named."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return {"bytes": len(value)}


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each object in it is padded with the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
