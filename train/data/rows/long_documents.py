"""Cutting long documents into pieces before the shuffle, so that a book is spread over the whole run."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from mindling.console import Progress
from mindling.train.data.convert import cache
from mindling.train.data.convert.output import CHUNK_BYTES, MAX_ROW_BYTES
from mindling.train.data.files.blocks import LARGEST_BLOCK, Blocks, Line
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.documents import Piece, pieces_of
from mindling.train.data.rows.reader import Reader, Rows
from mindling.train.data.rows.unused import UnusedKeys


def piece_size(total_bytes: int) -> int:
    """In bytes. Pieces are what is held out, so their size follows the data alone. Small data gets small pieces."""
    return min(max(total_bytes // 512, 1024), 8192)


def pieces_to_join(piece_bytes: int, max_seq_len: int) -> int:
    """For training, enough of them to fill a few sequences, so that little context is lost."""
    return max(1, round(8 * max_seq_len / piece_bytes))


def with_long_documents_cut(reader: Reader, piece_bytes: int, join: int = 1, held_out: Collection[int] = ()) -> Reader:
    """Documents of more than two pieces are copied into the cache, cut up. All other rows stay where they are.

    Up to `join` pieces in a row become one again, leaving out those that are `held_out`.
    """
    files, piece_files = [], []
    for index, source in enumerate(reader.sources):
        files.append(source)
        if long_lines := _long_lines(source, 2 * piece_bytes):
            path = _write_pieces(reader, index, long_lines, piece_bytes, join, held_out)
            files[-1] = replace(source, cut_lines=dict(json.loads(path.with_name("cut.json").read_bytes())))
            unused = json.loads(path.with_name("unused.json").read_bytes())
            reader.report_unused(UnusedKeys(unused), ())
            size = path.stat().st_size
            piece_files.append(Source(source.name, path, size, source.format, holds_pieces=True, entry=source.entry))
    if not any(source.size for source in piece_files):
        return reader
    # With about one piece in each block, all blocks hold equally much, and the lanes end together.
    block_bytes = max(reader.blocks.block_bytes, min(join * piece_bytes, LARGEST_BLOCK))
    return reader.over(Blocks([*files, *piece_files], block_bytes))


def _write_pieces(
    reader: Reader,
    index: int,
    long_lines: list[tuple[int, int]],
    piece_bytes: int,
    join: int,
    held_out: Collection[int],
) -> Path:
    source = reader.sources[index]

    def pieces_to_write(record: list[str]) -> Iterator[Piece]:
        pieces = pieces_of(record, piece_bytes)
        if join == 1:
            yield from pieces
            return
        for is_held_out, group in groupby(pieces, lambda piece: reader.is_held_out(piece, held_out)):
            stretch = [] if is_held_out else list(group)
            yield from (_joined(stretch[start : start + join]) for start in range(0, len(stretch), join))

    def write(target: Path) -> None:
        cut, unused = [], UnusedKeys()
        with (
            source.path.open("rb") as file,
            target.open("wb") as output,
            Progress("Cutting", len(long_lines)) as progress,
        ):
            for start, end in long_lines:
                file.seek(start)
                progress.advance(1)
                rows = Rows()
                records = reader.records_in(Line(index, start, file.read(end - start)), rows)
                if rows.problems:
                    continue  # It stays in its file, where it is reported by its line.
                unused.add(rows.unused)
                pieces = [piece for record in records for piece in pieces_to_write(record)]
                output.writelines(json.dumps(piece.to_row(), ensure_ascii=False).encode() + b"\n" for piece in pieces)
                cut.append((start, end))
        target.with_name("cut.json").write_text(json.dumps(cut))
        target.with_name("unused.json").write_text(json.dumps(unused))

    step = f"pieces of {piece_bytes, source.size, reader.format, reader.columns}"
    if join > 1:
        step += f", joined {join} at a time without {len(held_out), sum(held_out)}"
    return cache.cached([source.path], step, write)


def _joined(pieces: list[Piece]) -> Piece:
    whole = Piece.from_row(pieces[0].to_row())
    for piece in pieces[1:]:
        if whole.ends:
            whole += piece
        else:
            whole[-1:] = [whole[-1] + piece[0], *piece[1:]]
        whole.ends = piece.ends
    return whole


def _long_lines(source: Source, longest: int) -> list[tuple[int, int]]:
    """Where each line of more than `longest` bytes begins and ends. A line over the limit is left as a bad row."""
    return [(start, end) for start, end in _stretches(source, longest) if end - start <= MAX_ROW_BYTES]


def _stretches(source: Source, longest: int) -> Iterator[tuple[int, int]]:
    """Short lines are passed many at a time, by jumping to the last line break within reach."""
    with source.path.open("rb") as file:
        start = 0
        while source.size - start > longest:
            file.seek(start)
            if (last_break := file.read(longest).rfind(b"\n")) >= 0:
                start += last_break + 1
                continue
            while (rest := file.readline(CHUNK_BYTES)) and not rest.endswith(b"\n"):
                pass
            end = min(file.tell(), source.size) if rest else source.size
            yield start, end
            start = end
