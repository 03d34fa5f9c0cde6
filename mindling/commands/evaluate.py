"""`mindling eval`: how well a model does on each of some files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mindling.commands.running import LoadingOptions
from mindling.console import printable, warn
from mindling.errors import MindlingError
from mindling.files import atomic_write, write_json
from mindling.model.sampling import Sampling
from mindling.program import parse_flags
from mindling.train.options.bounds import Count, Length
from mindling.train.options.data import DataOptions

WORST_KEPT = 10


@dataclass(frozen=True, kw_only=True)
class JudgingOptions(LoadingOptions, DataOptions):
    """How a model is measured."""

    max_seq_len: Length | None = None
    """The most tokens in one sequence. By default the model's last trained length or 512, times any YaRN factor."""
    batch_size: Count = 16
    """How many full-length sequences are measured at once. It does not change the result."""
    answers: bool = False
    """Also have the model write each chat's last reply, with no randomness, and compare it with the right one."""
    max_new_tokens: Count = 256
    """The longest reply."""
    json: bool = False
    """Print one JSON object."""

    def length_for(self, trained: int) -> int:
        return self.max_seq_len or round(trained * (self.rope_scaling_factor or 1))

    def refuse_answers_without_questions(self, stages: list[str]) -> None:
        if self.answers and not {"sft", "dpo"} & set(stages):
            raise MindlingError("--answers needs --data_path with chats or pairs, which have the right replies.")

    @property
    def greedy(self) -> Sampling:
        return Sampling(temperature=0, max_new_tokens=self.max_new_tokens)


@dataclass(frozen=True, kw_only=True)
class Options(JudgingOptions):
    """Measure a model on each file: on a text, a chat's replies, a preference pair, or a minimal pair of sentences."""

    model: str
    """A run folder, a checkpoint, a model folder or a Hub id."""
    reference: str | None = None
    """The model that DPO started from. Pairs then also get the reward accuracy that DPO reports."""
    out: Path | None = None
    """Also write the JSON object to this file."""


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    """What --json prints."""
    lines: list[str]


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling eval")
    figures, lines = evaluate(options)
    print(json.dumps(figures) if options.json else printable("\n".join(lines)))


def evaluate(options: Options) -> Evaluation:
    from mindling.judge.answers import beside_lookup, in_words, taught_to, worst_of
    from mindling.judge.scoring import Scorer, Scores, as_json, as_lines, usual_length
    from mindling.train.data.rows.formats import open_files

    if options.out and options.out.exists():
        raise MindlingError(f"{options.out} exists. Delete it, or give another --out.")
    files, loaded = open_files(options), options.load(options.model)
    reference = options.load(options.reference) if options.reference else None
    if reference and reference.tokenizer.fingerprint != loaded.tokenizer.fingerprint:
        raise MindlingError("--reference has another tokenizer than --model. Give the model that DPO started from.")
    options.refuse_answers_without_questions([file.stage for file in files])
    if options.answers and not loaded.can_chat:
        warn("This is a base model, which has not learned to answer.")
    scorer = Scorer(
        loaded,
        options.length_for(usual_length(loaded.stages)),
        options.batch_size,
        answering=options.greedy if options.answers else None,
        reference=reference.model if reference else None,
        cuda_graphs=options.cuda_graphs,
    )
    scores = [(file, scorer.score(file)) for file in files]
    together = [own for _, own in scores]
    taught = taught_to(options.model) if options.answers else None

    def figures_of(parts: list[Scores]) -> dict[str, Any]:
        figures, answers = as_json(parts), [answer for own in parts for answer in own.answers]
        if answers:
            figures["worst"] = [each._asdict() for each in worst_of(answers, WORST_KEPT) if not each.is_right]
        if answers and taught and (counts := beside_lookup(answers, taught)):
            figures["beside_lookup"] = counts
        return figures

    result = figures_of(together)
    result["files"] = [{"file": file.name, "stage": file.stage} | figures_of([own]) for file, own in scores]
    if options.out:
        with atomic_write(options.out) as aside:
            write_json(aside, result)
    lines = [line for file, own in scores for line in as_lines(file.name, [own])]
    if len(files) > 1:
        lines += as_lines("All files", together)
    lines += in_words(result["beside_lookup"]) if "beside_lookup" in result else []
    lines += ["Brackets hold 95% intervals. To tell whether one model is better than another, use `mindling compare`."]
    return Evaluation(result, lines)
