"""A bot's answers beside those of a lookup in its own training data, and the worst of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.judge.statistics import STATISTICS, answer_terms
from mindling.text import counted, words_of
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import reader_of
from mindling.train.options.data import DataOptions
from mindling.train.options.settings import saved_settings
from mindling.train.report.baselines import Lookup, Question, Quiz, is_right, questions_of

LOOKUP_BYTES, MOST_STAGES = 10_000_000, 10


class Answer(NamedTuple):
    question: str
    wanted: str
    reply: str

    @property
    def is_right(self) -> bool:
        return is_right(self.reply, [self.wanted])


def worst_of(answers: list[Answer], count: int) -> list[Answer]:
    """Wrong ones first, by chrF. A right answer comes up a second time only when all have had their turn."""

    def chrf(each: Answer) -> float:
        return STATISTICS["chrf"].value(np.array(answer_terms(each.reply, each.wanted, True)["chrf"]))

    ranked = sorted(answers, key=lambda each: (each.is_right, chrf(each)))
    firsts = {each.wanted: each for each in reversed(ranked)}
    return sorted(ranked, key=lambda each: (each.is_right, firsts[each.wanted] is not each))[:count]


def taught_questions(model: str) -> list[Question]:
    """Those of the SFT run that is, or led to, `model`: if its files are still here, and have fixed answers."""
    settings: dict[str, Any] = {"model": model}
    for _ in range(MOST_STAGES):
        if "model" in settings and settings.get("stage") != "sft":
            settings = saved_settings(Path(settings["model"]).expanduser())
    paths = settings.get("data_path") if settings.get("stage") == "sft" else None
    if not paths or not all(Path(each).exists() for each in paths):
        return []
    options = DataOptions(columns=tuple(settings.get("columns", ())), encoding=settings.get("encoding"))
    try:
        chats = list(reader_of(open_inputs(paths, options), Chats(), options).sample(LOOKUP_BYTES))
    except MindlingError as error:
        warn(f"There is no lookup to compare with, since the model's training data cannot be read. {error}")
        return []
    return questions_of(chats) if (quiz := Quiz.of(chats, [])) and quiz.has_fixed_answers else []


def beside_lookup(answers: list[Answer], taught: list[Question]) -> dict[str, int]:
    """A reply in other words than the right answer counts as `nearest` if no other answer is more like it."""
    lookup, wanted = Lookup([each.text for each in taught]), list(dict.fromkeys(each.wanted for each in answers))
    among_wanted, known = Lookup(wanted), {tuple(words_of(each.text.lower())) for each in taught}

    def looked_up(each: Answer) -> Answer:
        return each._replace(reply="" if (at := lookup.nearest(each.question)) is None else taught[at].answers[0])

    def is_nearest(each: Answer) -> bool:
        at = among_wanted.nearest(each.reply) if len(wanted) > 1 else None
        return each.is_right or (at is not None and wanted[at] == each.wanted)

    theirs = list(map(looked_up, answers))
    return {
        "asked": len(answers),
        "trained_on": sum(tuple(words_of(each.question.lower())) in known for each in answers),
        "model_right": sum(each.is_right for each in answers),
        "lookup_right": sum(each.is_right for each in theirs),
        "model_nearest": sum(map(is_nearest, answers)),
        "lookup_nearest": sum(map(is_nearest, theirs)),
    }


def in_words(counts: dict[str, int]) -> list[str]:
    share = {name: f"{count / counts['asked']:.0%}" for name, count in counts.items()}
    sentences = [
        f"Of {counted(counts['asked'], 'question')}, the model answers {share['model_right']} rightly, word for word. "
        f"Looking up the most similar question in its training data gets {share['lookup_right']}."
    ]
    if counts["model_nearest"] - counts["model_right"] > counts["asked"] / 20:
        sentences.append(
            "Counting any reply that is more like the right answer than like the others, "
            f"the model gets {share['model_nearest']} and the lookup {share['lookup_nearest']}."
        )
    if counts["trained_on"]:
        sentences.append(f"The training data has {counts['trained_on']:,} of these very questions.")
    return sentences
