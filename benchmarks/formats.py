"""The time and memory of opening each kind of input, at a usual size and at ten times that."""

import csv
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from subprocess import DEVNULL

import datasets
import psutil
import tyro

from benchmarks.corpus import Corpus, CorpusOptions, hardware, print_table

OPEN = """
import sys
from mindling.train.data.files.inputs import DataOptions, open_inputs
from mindling.train.data.rows.checking import check_sources
from mindling.train.data.rows.formats import read_as

check_sources(read_as("pretrain", open_inputs(sys.argv[1:], DataOptions()), DataOptions())[1])
"""
Texts = Iterator[str]


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """The files repeat the text, and are deleted afterwards."""

    megabytes: int = 40
    """The usual size. Folders and workbooks get a quarter of it."""


def write_lines(path: Path, lines: Texts) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(lines)


def write_csv(path: Path, texts: Texts) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow(["id", "text"])
        writer.writerows(enumerate(texts))


def write_workbook(path: Path, texts: Texts) -> None:
    import openpyxl

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for text in ["text", *texts]:
        sheet.append(["".join(filter(str.isprintable, text))])
    book.save(path)


def write_folder(path: Path, texts: Texts) -> None:
    path.mkdir()
    for number, parts in enumerate(zip(*[texts] * 4, strict=False)):
        (path / f"{number}.md").write_text("\n\n".join(parts), encoding="utf-8")


def write_wrapped_json(path: Path, texts: Texts) -> None:
    path.write_text(json.dumps({"data": [{"text": text} for text in texts]}, ensure_ascii=False), encoding="utf-8")


KINDS: dict[str, tuple[Callable[[Path, Texts], None], float]] = {
    "rows.jsonl": (
        lambda path, texts: write_lines(path, (json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts)),
        1,
    ),
    "table.csv": (write_csv, 1),
    "wrapped.json": (write_wrapped_json, 1),
    "book.md": (lambda path, texts: write_lines(path, (f"{text}\n\n" for text in texts)), 1),
    "stories.txt": (lambda path, texts: write_lines(path, (f"{text}\n<|endoftext|>\n" for text in texts)), 1),
    "saved_dataset": (lambda path, texts: datasets.Dataset.from_dict({"text": list(texts)}).save_to_disk(path), 1),
    "markdown_folder": (write_folder, 0.25),
    "table.xlsx": (write_workbook, 0.25),
}


def repeated(texts: list[str], size: float) -> Texts:
    for number, text in enumerate(cycle(texts)):
        yield f"{number} {text}"
        if (size := size - len(text.encode())) < 0:
            return


def measure(words: list[object], cache: Path) -> str:
    """With nothing in the cache."""
    shutil.rmtree(cache, ignore_errors=True)
    started, peak = time.perf_counter(), 0
    environment = os.environ | {"MINDLING_CACHE": str(cache)}
    process = psutil.Popen([sys.executable, *map(str, words)], env=environment, stdout=DEVNULL, stderr=DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    return "failed" if process.returncode else f"{time.perf_counter() - started:.0f} s, {peak / 1e6:,.0f} MB"


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    texts, folder, rows = Corpus.prepare(options).texts(), options.work_dir / "formats", []
    for name, (write, share) in KINDS.items():
        rows.append([name, f"{options.megabytes * share:g} MB"])
        for factor in (1, 10):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write(folder / name, repeated(texts, factor * share * options.megabytes * 1e6))
            rows[-1].append(measure(["-c", OPEN, folder / name], folder / "cache"))
        rows[-1].append(measure(["-m", "mindling", "inspect", "--data_path", folder / name], folder / "cache"))
    shutil.rmtree(folder)
    print(f"{hardware()}\n")
    print_table(["Input", "Usual size", "Opening it", "At ten times", "`inspect` at ten times"], rows)


if __name__ == "__main__":
    main()
