"""The cache of converted files is private, and keeps only what is of use."""

import gzip
import os
import time

import pytest
from runs import FORK
from support import corpus, mindling

from mindling.train.data.files.inputs import open_inputs
from mindling.train.options.data import DataOptions


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDLING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_table(file, word="secret"):
    """It is unpacked and then converted, so the cache gets two copies."""
    file.write_bytes(gzip.compress("\n".join(["text,id", *(f"{word} {n},{n}" for n in range(9))]).encode()))
    return file


def read(path):
    mindling("inspect", "--data_path", path)


def copies(cache, word="secret"):
    return [file for file in cache.rglob("*") if file.is_file() and word.encode() in file.read_bytes()]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_the_owner_can_read_a_copy(cache, tmp_path):
    cache.mkdir()
    cache.chmod(0o777)
    read(write_table(tmp_path / "a.csv.gz"))
    assert {(file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) for file in copies(cache)} == {
        (0o600, 0o700)
    }
    assert cache.stat().st_mode & 0o777 == 0o777


def test_a_copy_is_reused_and_goes_with_its_file(cache, tmp_path, text_file):
    read(file := write_table(tmp_path / "a.csv.gz"))
    first = {each: each.stat().st_mtime_ns for each in copies(cache)}
    read(text_file)
    read(file)
    assert {each: each.stat().st_mtime_ns for each in copies(cache)} == first and len(first) == 2
    read(write_table(file, "edited"))
    assert not copies(cache) and len(copies(cache, "edited")) == 2
    file.unlink()
    read(text_file)
    assert not copies(cache, "edited")


def test_a_copy_is_made_again_by_a_new_reader_and_not_by_a_new_version(cache, tmp_path, monkeypatch):
    read(file := write_table(tmp_path / "a.csv.gz"))
    first = set(copies(cache))
    monkeypatch.setattr("mindling.__version__", "99")
    read(file)
    assert set(copies(cache)) == first
    monkeypatch.setattr("mindling.train.data.convert.cache.THIS_READER", 99)
    read(file)
    assert len(copies(cache)) == 2 and first.isdisjoint(copies(cache))


def test_a_folder_of_small_files_has_one_copy(cache, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for number, text in enumerate(corpus(60)):
        (folder / f"{number}.txt").write_text(f"secret {text}", encoding="utf-8")
    for name in ("7.txt", "new.txt", "newer.txt"):
        (folder / name).write_text(f"The note {name}.")
        read(folder)
        assert len(copies(cache)) == 1


def test_a_copy_that_is_long_unused_goes(cache, tmp_path, text_file):
    read(write_table(tmp_path / "a.csv.gz"))
    for file in copies(cache):
        os.utime(file.parent, (0, time.time() - 31 * 24 * 3600))
    read(text_file)
    assert not copies(cache)


def test_the_copies_of_the_first_release_go_and_nothing_else(cache, text_file):
    for name in ("0" * 32, "mine"):
        (cache / name).mkdir(parents=True)
        (cache / name / "data").write_text("secret")
        (cache / f"{name}.lock").touch()
    read(text_file)
    assert copies(cache) == [cache / "mine/data"]


def hold_open(cache, file, pipe):
    os.environ["MINDLING_CACHE"] = str(cache)
    (source,) = open_inputs([str(file)], DataOptions()).sources
    pipe.send(source.path)
    pipe.recv()


def test_a_copy_stays_while_it_is_being_read(cache, tmp_path, text_file):
    (here, there), (ours, theirs) = FORK.Pipe(), (write_table(tmp_path / f"{name}.csv.gz") for name in "ab")
    (process := FORK.Process(target=hold_open, args=(cache, theirs, there))).start()
    try:
        assert here.poll(120)
        (source,), path = open_inputs([str(ours)], DataOptions()).sources, here.recv()
        ours.unlink()
        theirs.unlink()
        read(text_file)
        assert source.path.exists() and path.exists()
    finally:
        process.kill()
        process.join()
    del source
    read(text_file)
    assert not copies(cache)
