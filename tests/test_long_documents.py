"""A long document is spread over the run, and loses no token by it."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import column
from support import corpus, log_file, mindling, write_jsonl

from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.rows.documents import Documents, pieces_of
from mindling.train.data.rows.long_documents import with_long_documents_cut
from mindling.train.data.rows.reader import Reader
from mindling.train.options.data import DataOptions
from mindling.train.update import WeightUpdater


def book(rows, seed):
    return " ".join(corpus(rows, seed))


def pairs(records, tokenizer):
    """Each trained token with the one that it is predicted from."""
    examples = Documents().encode(records, tokenizer, 40).examples
    return [
        pair for (tokens,) in examples for pair in zip(tokens.ids[:-1].tolist(), tokens.ids[1:].tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    "snippets",
    [[book(60, 0)], [log_file(200)], corpus(80), ["the cat", book(30, 1), "小猫", book(20, 2)]],
    ids=["book", "log", "short snippets", "both"],
)
def test_the_pieces_train_the_tokens_of_the_whole(tokenizer, snippets):
    pieces = pieces_of(snippets, 500)
    assert len(pieces) > 5
    assert max(len("".join(piece).encode()) for piece in pieces) < 1500
    # Only a start token that follows an end token is no longer predicted, where a cut falls between two snippets.
    assert [pair for pair in pairs(pieces, tokenizer) if pair != (2, 1)] == [
        pair for pair in pairs([snippets], tokenizer) if pair != (2, 1)
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    texts=st.lists(st.text("ab \n猫", min_size=1, max_size=400).filter(str.strip), min_size=1, max_size=8),
    piece_bytes=st.integers(8, 100),
    last_line_ends=st.booleans(),
)
def test_no_character_is_lost_or_doubled(tmp_path_factory, texts, piece_bytes, last_line_ends):
    path = write_jsonl(tmp_path_factory.mktemp("cut") / "d.jsonl", [{"text": text} for text in texts])
    path.write_bytes(path.read_bytes()[: None if last_line_ends else -1])
    reader = with_long_documents_cut(Reader.open([str(path)], Documents(), DataOptions()), piece_bytes)
    rows = reader.read(reader.blocks.shuffled(3))
    assert not rows.problems
    assert Counter("".join(text for record in rows.records for text in record)) == Counter("".join(texts))


def test_a_long_row_that_is_bad_is_still_named_by_its_line(tmp_path, command):
    rows = [{"text": text} for text in corpus(30)] + [{"text": book(40, 0)}, {"lyrics": book(40, 1)}]
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    said = mindling(*command(tmp_path / "run", data_path=data, max_skipped=1, epochs=1)).err
    assert "d.jsonl line 32" in said
    assert "bad rows skipped: 1" in said


MIXES = {
    "one book": [book(900, 0)],
    "books": [book(150, seed) for seed in range(6)],
    "a book among rows": [*corpus(500), book(500, 1)],
    "a log among rows": [*corpus(700), log_file(1500)],
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("lanes", [1, 4])
def test_any_mix_keeps_to_its_plan_anneals_and_has_held_out_rows(tmp_path, command, monkeypatch, mix, lanes):
    monkeypatch.setattr(BatchMaker, "pool_bytes", 4000)  # Many pools, as a large file has.
    monkeypatch.setattr("mindling.train.data.batching.source.PLAN_SAMPLE_BYTES", 24_000)
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in MIXES[mix]])
    sizes = {"accumulation_steps": lanes, "batch_size": 16 // lanes, "epochs": 1}
    said = mindling(*command(tmp_path / "run", data_path=data, **sizes)).err
    rates = column(tmp_path / "run", "lr")
    assert int(re.search(r"about (\d+) steps", said)[1]) == pytest.approx(len(rates), rel=0.15)
    assert all(rate < 0.25 * max(rate for _, rate in rates) for _, rate in rates[-3:])
    assert column(tmp_path / "run", "val_loss")


def test_a_book_reaches_every_part_of_the_run(tmp_path, command, monkeypatch, tokenizer):
    monkeypatch.setattr(BatchMaker, "pool_bytes", 8000)
    marker, shares, update = tokenizer.encode("Q")[0], [], WeightUpdater.update

    def noted(self, micro_batches, count):
        shares.append(sum(int((batch.targets == marker).sum()) for batch in micro_batches))
        return update(self, micro_batches, count)

    monkeypatch.setattr(WeightUpdater, "update", noted)
    texts = [*corpus(600), " Q ".join(corpus(400, seed=1))]
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in texts])
    mindling(*command(tmp_path / "run", data_path=data, epochs=1))
    fifths = [sum(shares[len(shares) * n // 5 : len(shares) * (n + 1) // 5]) / sum(shares) for n in range(5)]
    assert all(0.1 < share < 0.3 for share in fifths)
