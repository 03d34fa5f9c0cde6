"""Blocks, lanes and length groups: every row once, in a good order."""

import json
import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpus, write_jsonl

from mindling.train.data.batching.lanes import LanePosition, Stream
from mindling.train.data.batching.padding import group_by_length, padded_width
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.files.blocks import Blocks
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.held_out import split_off
from mindling.train.data.rows.reader import Reader
from mindling.train.options.data import DataOptions

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=30)


@dataclass(frozen=True)
class SmallPools(BatchMaker):
    pool_bytes = 2000


def reader_of(paths, block_bytes=None):
    options = DataOptions()
    inputs = open_inputs(list(map(str, paths)), options, splits=False)
    return Reader(Blocks(inputs.sources, block_bytes), Documents(), options, inputs)


def updates_of(maker, lanes, processes=1, positions=None, epoch=0):
    """Yield each update's examples, lane by lane, with the positions that follow it."""
    streams = [Stream(maker, lanes, 7, rank, processes) for rank in range(processes)]
    for stream in streams:
        stream.seek(epoch, positions or [LanePosition()] * lanes)
    owned = sorted((lane for stream in streams for lane in stream.lanes), key=lambda lane: lane.index)
    while not all(lane.finished() for lane in owned):
        taken = [stream.next_micro_batches() for stream in streams]
        assert len({len(update) for update in taken}) == 1
        batches = [taken[lane % processes][lane // processes] for lane in range(lanes)]
        yield (
            [[tuple(tokens.ids) for (tokens,) in batch.examples] for batch in batches],
            [lane.position for lane in owned],
        )
    for stream in streams:
        stream.close()


def examples_of(updates):
    return [example for update, _ in updates for batch in update for example in batch]


@SEEDED
@given(
    files=st.lists(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=15), min_size=1, max_size=3),
    block_bytes=st.integers(1, 300),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_block_size_reads_every_row_once(tmp_path_factory, files, block_bytes, line_end):
    folder = tmp_path_factory.mktemp("blocks")
    for index, texts in enumerate(files):
        lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
        (folder / f"{index}.jsonl").write_bytes(line_end.join(lines).encode())
    reader, expected = reader_of([folder], block_bytes), [[text] for texts in files for text in texts]
    assert reader.read(reader.blocks.in_order()).records == expected
    assert sorted(reader.read(reader.blocks.shuffled(1)).records) == sorted(expected)


@SEEDED
@given(
    rows=st.integers(1, 120),
    block_bytes=st.integers(20, 3000),
    lanes=st.integers(1, 5),
    processes=st.integers(1, 4),
    stop=st.integers(0, 50),
)
def test_any_processes_and_resume_point_give_every_example_once(
    tmp_path_factory, tokenizer, rows, block_bytes, lanes, processes, stop
):
    texts = corpus(rows)
    path = write_jsonl(tmp_path_factory.mktemp("lanes") / "d.jsonl", [{"text": text} for text in texts])
    maker = SmallPools(reader_of([path], block_bytes), tokenizer, 3, 32)
    whole = list(updates_of(maker, lanes))
    expected = Documents().encode([[text] for text in texts], tokenizer, 32).examples
    assert Counter(examples_of(whole)) == Counter(tuple(tokens.ids) for (tokens,) in expected)
    stop %= len(whole)
    resumed = updates_of(maker, lanes, processes, positions=whole[stop][1])
    assert [update for update, _ in resumed] == [update for update, _ in whole[stop + 1 :]]


@SEEDED
@given(st.lists(st.integers(1, 99), max_size=200), st.integers(1, 8))
def test_groups_keep_to_the_budget(lengths, rows):
    groups = group_by_length(lengths, rows, 100)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        width = padded_width(max(lengths[index] for index in group), 100)
        assert len(group) * width <= rows * 100
        assert width % 16 == 0 or width == 100
        assert group is groups[-1] or (len(group) + 1) * width > rows * 100


@pytest.mark.parametrize("max_seq_len", [2, 7, 32])
def test_a_long_document_is_split_so_that_each_token_is_trained_once(tokenizer, max_seq_len):
    text = " ".join(corpus(5))
    pieces = [tokens for (tokens,) in Documents().encode([[text]], tokenizer, max_seq_len).examples]
    assert [index for tokens in pieces for index in tokens.ids[tokens.trained]] == [*tokenizer.encode(text), 2]
    assert max(len(tokens.ids) for tokens in pieces) == max_seq_len


def test_grouping_pads_little_and_shuffles_the_widths(tmp_path, tokenizer):
    rng = random.Random(0)
    rows = [{"text": " the" * int(rng.lognormvariate(5.5, 0.7) + 1)} for _ in range(2000)]
    reader = reader_of([write_jsonl(tmp_path / "d.jsonl", rows)])
    batches = BatchMaker(reader, tokenizer, 16, 512).pool(reader.blocks.in_order(), 0).batches
    assert sum(batch.real_positions for batch in batches) > 0.95 * sum(batch.total_positions for batch in batches)
    rises = [a.ids.shape[1] < b.ids.shape[1] for a, b in pairwise(batches)]
    assert 0.3 < sum(rises) / len(rises) < 0.7


@pytest.mark.parametrize("layout", ["one sorted file", "a file each"])
def test_sorted_data_trains_like_shuffled_data(tmp_path, tokenizer, layout):
    chinese, english = ([{"text": f"{word} {i}"} for i in range(n)] for word, n in (("小猫", 6000), ("cat", 14000)))
    for index, rows in enumerate([chinese + english] if layout == "one sorted file" else [chinese, english]):
        write_jsonl(tmp_path / f"{index}.jsonl", rows)
    reader = reader_of([tmp_path])
    starts = []
    for epoch in (0, 1):
        updates = updates_of(SmallPools(reader, tokenizer, 4, 32), 4, epoch=epoch)
        starts.append([tokenizer.decode(ids) for ids in examples_of(next(updates) for _ in range(32))])
    for texts in (*starts, [text for (text,) in split_off(reader, 0.02).values()]):
        assert len(texts) <= 0.06 * 20_000
        assert sum("小猫" in text for text in texts) / len(texts) == pytest.approx(0.3, abs=0.07)
    assert len(set(starts[0]) & set(starts[1])) < 0.2 * len(starts[0])


def test_no_copy_of_a_held_out_document_is_trained_on(tmp_path, tokenizer):
    texts = corpus(200, longest=5)
    rows = [{"text": text} for text in texts] + [{"id": 1, "Text": f"<s>{text}</s>"} for text in texts]
    reader = reader_of([write_jsonl(tmp_path / "d.jsonl", rows)])
    chosen = split_off(reader, 0.1)
    trained = examples_of(updates_of(BatchMaker(reader, tokenizer, 4, 64, held_out=chosen), 2))
    held_out = {text for (text,) in chosen.values()}
    assert len(held_out) == 20
    assert Counter(map(tokenizer.decode, trained)) == dict.fromkeys(set(texts) - held_out, 2)


def test_a_process_tokenizes_its_own_share_and_nothing_before_its_position(text_file, tokenizer, monkeypatch):
    tokenized, encode = [], Documents.encode
    monkeypatch.setattr(
        Documents, "encode", lambda self, rows, *rest: tokenized.extend(rows) or encode(self, rows, *rest)
    )
    with closing(Stream(SmallPools(reader_of([text_file]), tokenizer, 4, 64), 4, 0, rank=1, processes=2)) as stream:
        for first_pool, share in ((0, 0.5), (4, 0.17)):
            tokenized.clear()
            stream.seek(0, [LanePosition(pool=first_pool)] * 4)
            while not all(lane.finished() for lane in stream.lanes):
                stream.next_micro_batches()
            assert len(tokenized) / 400 == pytest.approx(share, abs=0.08)
