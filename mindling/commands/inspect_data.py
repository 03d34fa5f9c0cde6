"""`mindling inspect`: what training would see in the data."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from mindling.console import printable
from mindling.errors import MindlingError
from mindling.program import parse_flags
from mindling.text import counted, to_two_digits
from mindling.train.options.data import MixtureOptions

if TYPE_CHECKING:
    from mindling.tokenizer.bpe import Tokenizer
    from mindling.train.data.batching.pools import BatchMaker
    from mindling.train.data.rows.reader import Reader

HISTOGRAM_BARS, BAR_WIDTH, PROBLEMS_PRINTED = 8, 30, 50
# A sample, and how much of a file that has to be converted it is drawn from.
SAMPLE_BYTES, CONVERTED_BYTES = 16_000_000, 64_000_000
TOKENIZER_SAMPLE_BYTES, VOCAB_SIZE = 2_000_000, 6400


@dataclass(frozen=True, kw_only=True)
class Options(MixtureOptions):
    """Show what training would see in the data, before any rows are held out. Exits 2 if training would refuse it."""

    tokenizer: str | None = None
    """A tokenizer's folder, a run, a tokenizer.json or a Hub id. Without it, one is trained on a sample."""
    stage: Literal["pretrain", "sft", "dpo"] | None = None
    """Read the rows as this stage would. By default, the stage that they suit."""
    max_seq_len: int | None = None
    """The most tokens in one sequence. By default 512, or for long chats the length that training would choose."""
    batch_size: int = 16
    """The micro-batch for which padding is worked out."""
    show: int = 0
    """Print this many of the first examples, with the trained tokens highlighted."""
    sample: bool | None = None
    """Read only 16 MB from across the data. This is the default, except with --json."""
    json: bool = False
    """Print one JSON object."""

    @property
    def is_sampled(self) -> bool:
        return not self.json if self.sample is None else self.sample


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling inspect")
    if options.batch_size < 1 or (options.max_seq_len is not None and options.max_seq_len < 2) or options.show < 0:
        raise MindlingError("--batch_size must be at least 1, --max_seq_len at least 2, and --show 0 or more.")
    options.check_weights()

    from mindling.tokenizer.bpe import Tokenizer
    from mindling.train.data.batching.pools import BatchMaker
    from mindling.train.data.files.inputs import open_inputs
    from mindling.train.data.rows.checking import check_sources
    from mindling.train.data.rows.formats import read_as
    from mindling.train.data.rows.held_out import validation_records
    from mindling.train.data.rows.lengths import needed_length, refuse_short_length
    from mindling.train.recipe import LONGEST_CONTEXT, STANDARD_CONTEXT

    given = Tokenizer.load(options.tokenizer) if options.tokenizer else None
    inputs = open_inputs(options.data_path, options, most_bytes=CONVERTED_BYTES if options.is_sampled else math.inf)
    stage, reader = read_as(options.stage, inputs, options)
    if not any(reader.sample(1 << 20)):
        check_sources(reader)
    tokenizer = given or _quick_tokenizer(reader)
    length = options.max_seq_len or min(max(STANDARD_CONTEXT, needed_length(reader, tokenizer)), LONGEST_CONTEXT)
    maker = BatchMaker(reader, tokenizer, options.batch_size, length)
    report = {"stage": stage} | build_report(maker, options)
    print(json.dumps(report) if options.json else "\n".join(report_lines(report, tokenizer)))
    # After the report, which shows what is wrong with data that training would refuse.
    check_sources(reader)
    validation_records(reader)
    refuse_short_length(reader, tokenizer, length)
    if not report["examples"]:
        raise MindlingError("The data holds nothing to train on.")


def _quick_tokenizer(reader: "Reader") -> "Tokenizer":
    from mindling.tokenizer.bpe import Tokenizer

    texts = [text for record in reader.sample(TOKENIZER_SAMPLE_BYTES) for text in reader.format.texts(record)]
    return Tokenizer.train(texts, VOCAB_SIZE, quiet=True)


def build_report(maker: "BatchMaker", options: Options) -> dict[str, Any]:
    from mindling.train.data.batching.mixture import Mixture
    from mindling.train.data.batching.survey import first_examples, survey

    found, sources, inputs = (
        survey(maker, SAMPLE_BYTES if options.is_sampled else None),
        maker.reader.sources,
        maker.reader.inputs,
    )
    if options.strict:
        maker.reader.report(found.problems)
    step = -(-maker.max_seq_len // HISTOGRAM_BARS)
    bars = [(low, min(low + step - 1, maker.max_seq_len)) for low in range(1, maker.max_seq_len + 1, step)]
    shown = [tokens for example in first_examples(maker, options.show) for tokens in example]
    mixture = Mixture.of(maker, options.data_weights).lines(inputs.entries, 1) if options.data_weights else ()
    is_partial = any(source.is_partial for source in sources)
    return {
        "files": [{"file": name, "format": format} for source in sources for name, format in source.parts],
        "held_out_files": [name for source in inputs.validation for name, _ in source.parts],
        "skipped_files": inputs.skipped,
        "unused_keys": dict(found.unused),
        "summary": [*inputs.summary(), *mixture, *found.unused.lines(counted=True)],
        "sampled": is_partial or found.share_read < 1,
        "share_read": None if is_partial else found.share_read,
        "own_tokenizer": options.tokenizer is None,
        "spellings": dict(found.spellings.most_common()),
        "rows": found.good_rows + found.bad_rows + found.left_out.total(),
        "bad_rows": found.bad_rows,
        "left_out_rows": dict(found.left_out),
        "duplicates": found.duplicates,
        "problems": [
            dict(zip(("file", "line"), sources[source].place_of(offset), strict=True), reason=reason)
            for source, offset, reason in found.problems
        ],
        "examples": found.examples,
        "target_tokens": found.target_tokens,
        **{what: found.too_long[what] for what in ("split", "truncated", "dropped")},
        "pad_fraction": 1 - found.real_positions / found.grouped_positions if found.examples else 0.0,
        "fixed_pad_fraction": 1 - found.real_positions / (found.lengths.total() * maker.max_seq_len)
        if found.examples
        else 0.0,
        "lengths": [
            {"from": low, "to": high, "sequences": sum(found.lengths[length] for length in range(low, high + 1))}
            for low, high in bars
        ],
        "shown": [{"ids": tokens.ids.tolist(), "trained": tokens.trained.tolist()} for tokens in shown],
    }


def report_lines(report: dict[str, Any], tokenizer: "Tokenizer") -> Iterator[str]:
    yield from map(printable, _figure_lines(report))
    before, after = ("\033[32m", "\033[0m") if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else ("[[", "]]")
    for number, shown in enumerate(report["shown"]):
        title = (
            f"Pair {number // 2 + 1}, {('chosen', 'rejected')[number % 2]}"
            if report["stage"] == "dpo"
            else f"Example {number + 1}"
        )
        yield f"\n{title} ({len(shown['ids'])} tokens; {before}trained{after})"
        runs = groupby(zip(shown["trained"], shown["ids"], strict=True), key=lambda pair: pair[0])
        texts = ((trained, tokenizer.decode([pair[1] for pair in run], show_special=True)) for trained, run in runs)
        yield "".join(f"{before}{printable(text)}{after}" if trained else printable(text) for trained, text in texts)


def _figure_lines(report: dict[str, Any]) -> Iterator[str]:
    yield from report["summary"]
    yield f"Stage      {report['stage']}"
    if report["sampled"]:
        share = report["share_read"]
        where = f"{share:.1%} of the data, from all across it" if share else "a sample from the beginning of the data"
        yield f"Sample     the counts below are for {where}; --no_sample reads it all"
        if share:
            rows = to_two_digits(report["rows"] / share)
            tokens = to_two_digits(report["target_tokens"] / share)
            yield f"           in all, there are about {rows:,.0f} rows and {tokens:,.0f} trained tokens"
    duplicates = counted(report["duplicates"], "exact duplicate")
    yield f"Rows       {report['rows']:,}, of which {report['bad_rows']:,} bad and {duplicates}"
    for spelling, count in list(report["spellings"].items())[:PROBLEMS_PRINTED]:
        yield f"           {count:,} x {spelling}"
    for reason, count in report["left_out_rows"].items():
        yield f"           {count:,} left out: {reason}"
    for problem in report["problems"][:PROBLEMS_PRINTED]:
        yield f"           {problem['file']} line {problem['line']}: {problem['reason']}"
    if report["bad_rows"] > PROBLEMS_PRINTED:
        yield "           --json lists more bad rows"
    yield f"Examples   {report['examples']:,}, with {report['target_tokens']:,} trained tokens"
    if report["own_tokenizer"]:
        yield (
            "           counted with a tokenizer that was just trained on this data; pass --tokenizer to count with "
            "your model's"
        )
    cut, dropped = report["truncated"], report["dropped"]
    yield f"Too long   {counted(report['split'], 'row')} split, {cut:,} cut, {dropped:,} dropped"
    yield (
        f"Padding    {report['pad_fraction']:.1%} when examples are grouped by length, "
        f"{report['fixed_pad_fraction']:.1%} if all were padded to --max_seq_len"
    )
    yield "Lengths"
    tallest = max(bar["sequences"] for bar in report["lengths"]) or 1
    for bar in report["lengths"]:
        marks = "#" * round(BAR_WIDTH * bar["sequences"] / tallest)
        yield f"{bar['from']:>5}-{bar['to']:<5}{marks} {bar['sequences']:,}"
