"""`mindling compare`: several models side by side."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from mindling.commands.evaluate import JudgingOptions
from mindling.console import printable, say
from mindling.errors import MindlingError
from mindling.locate import is_run_folder
from mindling.program import parse_flags

if TYPE_CHECKING:
    from mindling.judge.comparison import Comparison
    from mindling.judge.experiment import Experiment
    from mindling.model.folder import LoadedModel
    from mindling.tokenizer.turns import Chat
    from mindling.train.data.rows.formats import DataFile

PROMPTS_FROM_DATA, OPENING_CHARACTERS, PIECE_BYTES = 5, 40, 8192


@dataclass(frozen=True, kw_only=True)
class Options(JudgingOptions):
    """Put models side by side: their figures on --data_path, each against the first's, and their replies.

    Given only run folders, it makes a table from their own records, and says whether they differ by more than seeds do.
    """

    model: tuple[str, ...]
    """Two or more run folders, checkpoints, model folders or Hub ids."""
    prompts: str | None = None
    """A file with a prompt on each line, or with chats. By default, the first few of --data_path."""
    out: Path | None = None
    """Also write the comparison as one HTML page."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling compare")
    comparison = compare(options)
    print(json.dumps(comparison.to_json()) if options.json else printable("\n".join(comparison.lines())))


def compare(options: Options) -> "Comparison | Experiment":
    from mindling.judge.experiment import Experiment
    from mindling.train.report.page import has_mark

    if options.out and options.out.is_dir():
        raise MindlingError(f"--out {options.out} is a folder. Name a file, such as report.html.")
    if options.out and options.out.exists() and not has_mark(options.out):
        raise MindlingError(f"--out {options.out} exists, and is not a report of Mindling's. Name another file.")
    are_runs = bool(options.model) and all(is_run_folder(Path(name).expanduser()) for name in options.model)
    has_nothing_to_measure = not (options.data_path or options.prompts or options.answers)
    comparison = Experiment.of(options.model) if are_runs and has_nothing_to_measure else _measured(options)
    if options.out:
        comparison.write_page(options.out)
        say(f"Wrote {options.out}.")
    return comparison


def _measured(options: Options) -> "Comparison":
    if len(options.model) < 2:
        raise MindlingError("--model needs two models or more. For one, use `mindling eval`.")

    from mindling.judge.comparison import EXPLANATION, Comparison, table_of
    from mindling.judge.scoring import Scorer, Scores, last_words, usual_length
    from mindling.locate import SMALL_FILES, locate
    from mindling.model.record import read_stages
    from mindling.train.data.rows.formats import open_files
    from mindling.train.data.rows.minimal_pairs import MINIMAL_PAIRS

    files = open_files(options) if options.data_path else []
    options.refuse_answers_without_questions([file.stage for file in files])
    prompts = _read_prompts(options) if options.prompts else _first_prompts(files)
    # Every name is checked before the first model is measured, and only one is in memory at a time.
    lengths = [usual_length(read_stages(locate(name, hub_files=SMALL_FILES))) for name in options.model]
    answering = options.greedy if options.answers else None
    scores, replies, tokenizers = [], [], set()
    for name in options.model:
        loaded = options.load(name)
        length = options.length_for(min(lengths))
        scorer = Scorer(loaded, length, options.batch_size, answering, None, options.cuda_graphs, PIECE_BYTES)
        scores.append([scorer.score(file) for file in files])
        replies.append(_replies(loaded, prompts, options))
        tokenizers.add(loaded.tokenizer.fingerprint)
        del loaded, scorer
    tables = [table_of(file.name, list(each), len(tokenizers) == 1) for file, *each in zip(files, *scores, strict=True)]
    if len(files) > 1 and all(file.stage == MINIMAL_PAIRS for file in files):
        tables.append(table_of("All files", [Scores.joined(each) for each in scores], len(tokenizers) == 1))
    notes = [EXPLANATION] if files else []
    if files and len(tokenizers) > 1:
        notes.append(
            "The tokenizers differ, so losses cannot be compared. Bits per byte can, on rows that no model had to cut."
        )
    notes += [
        f"No row of {table.file} fits every model whole. Raise --max_seq_len." for table in tables if not table.lines
    ]
    shown = [prompt if isinstance(prompt, str) else last_words(prompt) for prompt in prompts]
    return Comparison(options.model, tables, shown, list(map(list, zip(*replies, strict=True))), notes)


def _read_prompts(options: Options) -> "list[Chat | str]":
    from mindling.train.data.rows.reader import Reader
    from mindling.train.data.rows.tasks import Questions

    is_text = Path(str(options.prompts)).suffix.lower() in (".txt", "")
    reading = replace(options, text_unit="line" if is_text and options.text_unit == "auto" else options.text_unit)
    reader = Reader.open([str(options.prompts)], Questions(), reading)
    rows = reader.read(reader.blocks.in_order())
    reader.report(rows.problems)
    if not rows.records:
        raise MindlingError(f"--prompts {options.prompts} holds no prompts. Write one on each line of a .txt file.")
    return rows.records


def _first_prompts(files: "list[DataFile]") -> "list[Chat | str]":
    """A document's first words stay text to be continued, even for a chat model."""
    from mindling.judge.scoring import as_chat
    from mindling.tokenizer.turns import Chat, Message
    from mindling.train.data.rows.prompts import before_last_reply

    prompts: list[Chat | str] = []
    for _, stage, reader in files[:PROMPTS_FROM_DATA]:
        parts = reader.blocks.cut(reader.blocks.in_order(), 1 << 16)
        for record in islice(
            (each for ids in parts for each in reader.read(ids).records), max(1, PROMPTS_FROM_DATA // len(files))
        ):
            is_text = stage not in ("sft", "dpo")
            prompts.append(record[0][:OPENING_CHARACTERS] if is_text else before_last_reply(as_chat(record)))
    return prompts or [Chat((Message("user", text),)) for text in ("Hello! Who are you?", "你好，请介绍一下你自己。")]


def _replies(loaded: "LoadedModel", prompts: "list[Chat | str]", options: Options) -> list[str]:
    """A base model continues the question instead of answering it."""
    from mindling.judge.scoring import ask, last_words

    asked = [each if loaded.chat_format or isinstance(each, str) else last_words(each) for each in prompts]
    return [
        done.reply.text + " […]" * (done.finish_reason == "length")
        if done
        else "[The prompt does not fit the context.]"
        for done in ask(loaded, asked, options.greedy, options.cuda_graphs)
    ]
