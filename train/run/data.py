"""The data of one run: its readers, its held-out rows, and the checks that come before the first update."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import xxhash
from accelerate import PartialState
from filelock import FileLock

from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.files import atomic_write
from mindling.sample import sample_rows
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.lanes import HeadStart, LanePosition, Stream
from mindling.train.data.batching.mixture import Mixture
from mindling.train.data.batching.padding import group_examples
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.batching.source import DataPosition
from mindling.train.data.convert.cache import cache_folder
from mindling.train.data.files.blocks import Blocks
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.checking import FIT_SAMPLE_BYTES, check_and_announce, reader_of
from mindling.train.data.rows.documents import Documents, pieces_of
from mindling.train.data.rows.examples import Example, RowFormat
from mindling.train.data.rows.held_out import hashes_to_skip, hold_out, read_whole, refuse_if_all_held_out
from mindling.train.data.rows.lengths import needed_length
from mindling.train.data.rows.long_documents import piece_size, pieces_to_join, with_long_documents_cut
from mindling.train.data.rows.reader import Reader, Rows
from mindling.train.options import TrainOptions
from mindling.train.options.facts import DataFacts
from mindling.train.progress import ResumeState
from mindling.train.recipe import LONGEST_CONTEXT, STANDARD_HELD_OUT, Recipe
from mindling.train.run.migration import migrate, with_what_was_allowed

FEWEST_PROBE_ROWS, MOST_PROBE_ROWS, PROBE_POSITIONS = 8, 32, 2048
OFTEN = 10
PIECE_BYTES = "size of a long document's pieces"
JOINED_PIECES = "number of pieces that are joined"
HEAD_START = "part of the text that the model had read"
# The points of the curve are measured on this much of the held-out text, but on no fewer rows than this.
CURVE_BYTES, FEWEST_CURVE_ROWS = 32_000, 8
CURVE_PIECE_BYTES = 2048
WAS_MIGRATED, ORDER = "origin in an earlier version", "order of the data"
# Each worker process tokenizes on several threads, and takes a few seconds to start.
MOST_WORKERS, SMALLEST_DATA_FOR_WORKERS = 4, 2_000_000


@dataclass
class RunData:
    reader: Reader
    piece_bytes: int | None
    """The size of the pieces that long documents are cut into, if they are."""
    held_out_records: list[Any] = field(default_factory=list)
    held_out_hashes: frozenset[int] = frozenset()
    """The rows that training must skip."""
    held_out_by_source: list[list[Any]] = field(default_factory=list)
    """The same records, by the entry of --data_path that they come from, if there are several."""
    was_migrated: bool = False
    """Whether an earlier version began the run. It then keeps its held-out rows, which were not chosen by prompt."""
    order: int = 0
    """How many migrations have given the run a new order of data."""
    is_migrating: bool = False
    is_resumed: bool = False
    val_reader: Reader | None = None
    joined_pieces: int = 1
    head_start: HeadStart = field(default_factory=HeadStart)
    lanes_before: list[LanePosition] = field(default_factory=list)
    """Where the lanes stood in the run that gives the head start."""
    pools_before: tuple[int, int] | None = None
    """That run's batch size and context, which decide what its pools held."""

    @classmethod
    def open(cls, options: TrainOptions, row_format: RowFormat[Any], has_begun: bool = False) -> Self:
        """For checking the data before there is a recipe. A run that `has_begun` is not refused for it again."""
        share = STANDARD_HELD_OUT if options.val_fraction is None else options.val_fraction
        return cls.read(options, row_format, has_begun=has_begun).prepared(share)

    @classmethod
    def read(
        cls,
        options: TrainOptions,
        row_format: RowFormat[Any],
        built_in_rows: Callable[[], list[dict[str, Any]]] | None = None,
        identity: dict[str, Any] | None = None,
        has_begun: bool = False,
    ) -> Self:
        """`built_in_rows` are trained on when there is no --data_path. By default they are the stage's sample.

        `identity` is that of the run being resumed, which reads the data as it did at first.
        """
        options.check_weights()
        if identity and identity.get(WAS_MIGRATED, True):
            options = with_what_was_allowed(options)
        paths = list(options.data_path)
        read = partial(open_inputs, options=options, is_resumed=has_begun or identity is not None)
        if not paths:
            paths = [str(rows_as_file(options.stage, built_in_rows() if built_in_rows else sample_rows(options.stage)))]
        val_inputs = read([options.val_path], splits=False) if options.val_path else None
        inputs = read(paths, held_out=val_inputs.opened if val_inputs else ())
        if options.val_path or options.val_fraction == 0:
            inputs.leave_out_validation("--val_path is given" if options.val_path else "--val_fraction is 0")
        reader = reader_of(inputs, row_format, options)
        if identity:
            data = cls._as_it_began(reader, identity, options)
        else:
            check_and_announce(reader)
            data = cls(reader, None)
        data.val_reader = reader_of(val_inputs, row_format, options) if val_inputs else None
        for source in data.reader.sources:
            source.start_watching()
        return data

    def go_on_from(self, identity: Mapping[str, Any], state: ResumeState | None) -> bool:
        """Take up the reading where the run that made --model left it. False if that run had none of these files."""
        now = [source.watch.fingerprint if source.watch else source.fingerprint() for source in self.reader.files]
        if state is None or not set(now) & set(identity["data"]):
            return False
        # With other pieces, text that the model has been trained on would now be held out.
        self.piece_bytes = identity.get(PIECE_BYTES)
        weights = list(getattr(self.reader.options, "data_weights", ()))
        if now == identity["data"] and weights == identity.get("--data_weights", []):
            earlier = HeadStart(**identity.get(HEAD_START, {}))
            seed = identity["--seed"] if earlier.seed is None else earlier.seed
            self.head_start = HeadStart(round(earlier.passes + state.data.epochs_done, 9), seed)
            self.joined_pieces = identity.get(JOINED_PIECES, 1)
            self.lanes_before = state.data.lanes
            self.pools_before = identity["--batch_size"], identity["--max_seq_len"]
        return True

    def prepared(self, val_fraction: float, max_seq_len: int = 0) -> Self:
        """Cut long documents and hold rows out. Which rows those are depends on nothing but the data and the share."""
        whole = self.reader
        if not self.is_resumed and isinstance(whole.format, Documents):
            self.piece_bytes = self.piece_bytes or piece_size(whole.blocks.total_bytes)
            if self.piece_bytes and not self.head_start.share:
                self.joined_pieces = pieces_to_join(self.piece_bytes, max_seq_len)
        if self.piece_bytes:
            self.reader = with_long_documents_cut(whole, self.piece_bytes)
        if self.val_reader:
            self._hold_out_val_path(self.val_reader)
        else:
            self._hold_out_a_share(val_fraction)
        if self.piece_bytes and self.joined_pieces > 1:
            self.reader = with_long_documents_cut(whole, self.piece_bytes, self.joined_pieces, self.held_out_hashes)
        return self

    def first_position(self, recipe: Recipe) -> DataPosition:
        if not self.head_start.share:
            return DataPosition([LanePosition()] * recipe.micro_batches)
        has_same_pools = self.pools_before == (recipe.batch_size, recipe.max_seq_len)
        if has_same_pools and len(self.lanes_before) == recipe.micro_batches:
            return DataPosition([LanePosition(lane.pool, lane.offset) for lane in self.lanes_before])
        # In an order that is not the stream's own, each lane is moved to the same share of its epoch.
        return DataPosition([LanePosition(order=-1)] * recipe.micro_batches)

    @classmethod
    def _as_it_began(cls, reader: Reader, identity: dict[str, Any], options: TrainOptions) -> Self:
        reader = reader.over(Blocks(_as_at_first(reader.inputs.sources, identity["data"])))
        reader.inputs.lost.clear()  # The run has done without those files from its start.
        check_and_announce(reader)
        migration = migrate(identity, reader, options)
        return cls(
            reader,
            identity.get(PIECE_BYTES),
            joined_pieces=identity.get(JOINED_PIECES, 1),
            head_start=HeadStart(**identity.get(HEAD_START, {})),
            was_migrated=identity.get(WAS_MIGRATED, True),
            order=identity.get(ORDER, 0) + (migration == "new order"),
            is_migrating=migration is not None,
            is_resumed=True,
        )

    def _hold_out_val_path(self, val_reader: Reader) -> None:
        val_reader.inputs.name_skipped()
        reader, self.held_out_records = self.reader, read_whole(val_reader)
        if not (self.was_migrated or reader.inputs.is_val_path):
            self.held_out_hashes = hashes = hashes_to_skip(reader, self.held_out_records, self.piece_bytes)
            refuse_if_all_held_out(reader, hashes, "--val_path")
            if any(reader.is_held_out(each, hashes) for each in reader.sample(FIT_SAMPLE_BYTES)):
                say("Some rows of the data, or their prompts, are in --val_path too, and are left out of training.")

    def _hold_out_a_share(self, fraction: float) -> None:
        reader, by_source = self.reader, hold_out(self.reader, fraction, by_prompt=not self.was_migrated)
        if fraction and not any(by_source):
            say(
                "There are too few rows to hold any out, so the run has no held-out loss. To get one, give other rows "
                "to --val_path."
            )
        self.held_out_records = records = [record for each in by_source for record in each]
        self.held_out_by_source = by_source if by_source[1:] else []
        if self.was_migrated:
            self.held_out_hashes = frozenset(map(reader.content_hash, records))
        else:
            piece_bytes = self.piece_bytes if reader.inputs.validation else None
            self.held_out_hashes = hashes_to_skip(reader, records, piece_bytes)

    def refuse_patience_without_held_out(self, patience: int | None) -> None:
        if patience and not self.held_out_records:
            raise MindlingError("--patience needs held-out rows, and this run has none. Give --val_path, or more data.")

    def facts(self, tokenizer: Tokenizer | None, max_seq_len: int | None, reply_tokens: int = 0) -> DataFacts:
        blocks, rows = self.reader.blocks, self.reader.format
        # No line may begin in a sample's blocks, where the rows are whole books.
        samples = map(self.reader.read, blocks.cut(blocks.shuffled(0), FIT_SAMPLE_BYTES))
        read = next((each for each in samples if each.records), Rows())
        scale = blocks.total_bytes / max(read.size_bytes, 1)
        text = "".join(text for record in read.records for text in rows.texts(record))
        wide = sum(count * scale >= OFTEN and not character.isascii() for character, count in Counter(text).items())
        examples = rows.encode(read.records, tokenizer, max_seq_len or LONGEST_CONTEXT).examples if tokenizer else []
        tokens = scale * sum(len(tokens.ids) for example in examples for tokens in example) if tokenizer else None
        has_split = bool(self.reader.inputs.validation)
        size, count = scale * len(text.encode()), scale * max(1, len(read.records))
        needed = needed_length(self.reader, tokenizer, reply_tokens) if tokenizer and not max_seq_len else 0
        return DataFacts(size, count, tokens, has_split, wide, needed)

    def probe_batches(self, tokenizer: Tokenizer, recipe: Recipe) -> list[Batch] | None:
        """This process's share of a few training rows from across the data, by which the guard judges the weights."""
        sample = self.reader.sample(FIT_SAMPLE_BYTES)
        records = [each for each in sample if not self.reader.is_held_out(each, self.held_out_hashes)]
        records = sorted(records, key=self.reader.content_hash)[:MOST_PROBE_ROWS]
        examples, positions = [], 0
        for record in records:
            for example in self.reader.format.encode([record], tokenizer, recipe.max_seq_len).examples[:1]:
                examples.append(example)
                positions += sum(len(tokens.ids) for tokens in example)
            if len(examples) >= FEWEST_PROBE_ROWS and positions >= PROBE_POSITIONS:
                break
        return _share_of(examples, recipe)

    def stream(self, tokenizer: Tokenizer, options: TrainOptions, recipe: Recipe) -> Stream:
        processes = PartialState()
        pin_memory = processes.device.type == "cuda"
        maker = BatchMaker(
            self.reader,
            tokenizer,
            recipe.batch_size,
            recipe.max_seq_len,
            self.held_out_hashes,
            pin_memory,
            recipe.fresh_windows,
            recipe.prompt_noise,
            recipe.packing,
        )
        on_cpu, threads = processes.device.type == "cpu", recipe.num_workers
        small = self.reader.blocks.total_bytes < SMALLEST_DATA_FOR_WORKERS
        mixture = Mixture.of(maker, options.data_weights) if options.data_weights else None
        if mixture:
            say("\n".join(mixture.lines(self.reader.inputs.entries, recipe.epochs)))
        return Stream(
            maker,
            recipe.micro_batches,
            options.seed,
            processes.process_index,
            processes.num_processes,
            workers=0 if on_cpu or small else min(MOST_WORKERS, threads),
            epochs=0 if on_cpu else recipe.epochs or math.inf,
            mixture=mixture,
            order=self.order,
            head_start=self.head_start,
        )

    def held_out_batches(self, tokenizer: Tokenizer, recipe: Recipe) -> list[Batch] | None:
        """This process's share, or None if the run has nothing to evaluate on."""
        batches = self.batches_of(self.held_out_records, tokenizer, recipe)
        if self.held_out_records and batches is None:
            warn(
                "No held-out row fits --max_seq_len, so the run has no held-out loss. To get one, raise --max_seq_len."
            )
        return batches

    def batches_of(self, records: list[Any], tokenizer: Tokenizer, recipe: Recipe) -> list[Batch] | None:
        return _share_of(self.reader.format.encode(records, tokenizer, recipe.max_seq_len).examples, recipe)

    def curve_sample(self) -> tuple[list[Any], float]:
        """Held-out rows for the points of the curve, and their share of all. Any run on this data gets the same."""
        rows = self.reader.format

        def size_of(record: Any) -> int:
            return sum(len(text.encode()) for text in rows.texts(record))

        records, total = self.held_out_records, sum(map(size_of, self.held_out_records))
        if total <= 2 * CURVE_BYTES:
            return records, 1.0
        if isinstance(rows, Documents):  # A whole book may be one row.
            records = [piece for record in records for piece in pieces_of(record, CURVE_PIECE_BYTES)]
        sample, size = list[Any](), 0
        for record in sorted(records, key=self.reader.content_hash):
            if size >= CURVE_BYTES and len(sample) >= FEWEST_CURVE_ROWS:
                break
            sample.append(record)
            size += size_of(record)
        return sample, size / total


def _share_of(examples: list[Example], recipe: Recipe) -> list[Batch] | None:
    processes = PartialState()
    groups = group_examples(examples, recipe.batch_size, recipe.max_seq_len)
    ours = groups[processes.process_index :: processes.num_processes]
    return [Batch.of(group, recipe.max_seq_len) for group in ours] if groups else None


def _as_at_first(sources: list[Source], fingerprints: list[str]) -> list[Source]:
    """Leave out what has been appended to each file since the run began, since it would change the order."""
    if len(sources) != len(fingerprints):
        return sources
    earlier = [
        replace(source, size=int(mark.partition("-")[0])) for source, mark in zip(sources, fingerprints, strict=True)
    ]
    for index, (now, then) in enumerate(zip(sources, earlier, strict=True)):
        if now.size > then.size and then.fingerprint() == fingerprints[index]:
            say(f"{now.name} has grown since this run began. The run goes on without the new rows.")
        else:
            earlier[index] = now
    return earlier


def rows_as_file(stage: str, rows: list[dict[str, Any]]) -> Path:
    """The generated sample as a file, so that it takes the same path as anyone's data."""
    content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    path = cache_folder() / f"generated-{stage}-{xxhash.xxh3_64_hexdigest(content)}.jsonl"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with atomic_write(path) as aside:
                aside.write_bytes(content)
    return path
