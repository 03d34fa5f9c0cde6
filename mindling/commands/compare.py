"""`mindling compare`: several models side by side."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    from mindling.tokenizer.turns import Chat

PIECE_BYTES = 8192


@dataclass(frozen=True, kw_only=True)
class Options(JudgingOptions):
    """Put models side by side: their figures on --data_path, each against the first's, and their replies.

    Given only run folders, it makes a table from their own records, and says whether they differ by more than seeds do.
    """

    model: tuple[str, ...]
    """Two or more run folders, checkpoints, model folders or Hub ids."""
    prompts: str | None = None
    """A file with a prompt on each line, or with chats. By default, a few of --data_path on which the models differ."""
    out: Path | None = None
    """Also write the comparison as one HTML page."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling compare")
    comparison = compare(options)
    print(json.dumps(comparison.to_json()) if options.json else printable("\n".join(comparison.lines())))


def compare(options: Options) -> "Comparison | Experiment":
    from mindling.judge.experiment import Experiment
    from mindling.train.report.page import kind_of_page

    if options.out and options.out.is_dir():
        raise MindlingError(f"--out {options.out} is a folder. Name a file, such as comparison.html.")
    if options.out and options.out.exists() and (kind := kind_of_page(options.out)) != "comparison":
        what = f"the report of a {kind}" if kind else "not a report of Mindling's"
        raise MindlingError(f"--out {options.out} exists, and is {what}. Name another file, such as comparison.html.")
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
    from mindling.judge.scoring import Scorer, Scores, usual_length
    from mindling.judge.side_by_side import Exchange, Prompt, most_telling, prompts_in, replies_of, usual_prompts_for
    from mindling.locate import SMALL_FILES, locate
    from mindling.model.record import read_stages, was_taught_to_chat
    from mindling.train.data.rows.formats import open_files
    from mindling.train.data.rows.minimal_pairs import MINIMAL_PAIRS

    files = open_files(options) if options.data_path else []
    options.refuse_answers_without_questions([file.stage for file in files])
    prompts = list(map(Prompt, _read_prompts(options))) if options.prompts else prompts_in(files)
    # Every name is checked before the first model is measured, and only one is in memory at a time.
    records = [read_stages(locate(name, hub_files=SMALL_FILES)) for name in options.model]
    length = options.length_for(min(map(usual_length, records)))
    answering = options.greedy if options.answers else None
    scores, replies, tokenizers = [], [], set()
    for name in options.model:
        loaded = options.load(name)
        prompts = prompts or usual_prompts_for(loaded, as_chats=any(map(was_taught_to_chat, records)))
        scorer = Scorer(loaded, length, options.batch_size, answering, None, options.cuda_graphs, PIECE_BYTES)
        scores.append([scorer.score(file) for file in files])
        replies.append(replies_of(loaded, prompts, options.greedy, options.cuda_graphs))
        tokenizers.add(loaded.tokenizer.fingerprint)
        del loaded, scorer
    tables = [table_of(file.name, list(each), len(tokenizers) == 1) for file, *each in zip(files, *scores, strict=True)]
    if len(files) > 1 and all(file.stage == MINIMAL_PAIRS for file in files):
        tables.append(table_of("All files", [Scores.joined(each) for each in scores], len(tokenizers) == 1))
    notes = [EXPLANATION] if files else []
    if files and len(tokenizers) > 1:
        notes.append(
            "The tokenizers differ, so losses cannot be compared. Compare bits per byte instead, which is measured on "
            "the rows that fit every model whole."
        )
    notes += [
        f"No row of {table.file} fits every model whole. Raise --max_seq_len." for table in tables if not table.lines
    ]
    exchanges = [Exchange(each.text, each.right, said) for each, *said in zip(prompts, *replies, strict=True)]
    return Comparison(options.model, tables, exchanges if options.prompts else most_telling(exchanges), notes)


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
