"""A bot's answers beside those of a lookup in its own training data, and the worst of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.judge.statistics import STATISTICS, answer_terms
from mindling.text import counted
from mindling.train.answers.fixed import Taught
from mindling.train.answers.lookup import Lookup, SpellingIndex
from mindling.train.answers.questions import is_right, wording_of
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import reader_of
from mindling.train.options.data import DataOptions
from mindling.train.options.settings import saved_settings

MOST_STAGES = 10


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


def taught_to(model: str) -> Taught | None:
    """What the SFT run that is, or led to, `model` has taught it, if its files are still here."""
    settings: dict[str, Any] = {"model": model}
    for _ in range(MOST_STAGES):
        if "model" in settings and settings.get("stage") != "sft":
            settings = saved_settings(Path(settings["model"]).expanduser())
    paths = settings.get("data_path") if settings.get("stage") == "sft" else None
    if not paths or not all(Path(each).exists() for each in paths):
        return None
    options = DataOptions(columns=tuple(settings.get("columns", ())), encoding=settings.get("encoding"))
    try:
        return Taught.read(reader_of(open_inputs(paths, options), Chats(), options), settings.get("fixed_answers"))
    except MindlingError as error:
        warn(
            "The model's training data cannot be read, so the model cannot be compared with simply looking up the "
            f"answers there. {error}"
        )
        return None


def beside_lookup(all_answers: list[Answer], taught: Taught) -> dict[str, int]:
    """Empty for free-form chats, which nothing can answer word for word. Stock replies are counted apart.

    A reply in other words than the right answer counts as `nearest` if no other answer is more like it.
    """
    if not taught.has_fixed_answers and not any(taught.teaches_any([each.wanted]) for each in all_answers):
        return {}
    stock = [each for each in all_answers if taught.is_stock_reply(each.wanted)]
    answers = [each for each in all_answers if not taught.is_stock_reply(each.wanted)]
    lookup, wanted = Lookup(taught.questions), list(dict.fromkeys(each.wanted for each in answers))
    among_wanted, known = SpellingIndex(wanted), {wording_of(each.text.lower()) for each in taught.questions}

    def is_nearest(each: Answer) -> bool:
        at = among_wanted.nearest(each.reply) if len(wanted) > 1 else None
        return each.is_right or (at is not None and wanted[at] == each.wanted)

    theirs = [each._replace(reply=lookup.answer(each.question)) for each in answers]
    counts = {
        "asked": len(answers),
        "trained_on": sum(wording_of(each.question.lower()) in known for each in answers),
        "model_right": sum(each.is_right for each in answers),
        "lookup_right": sum(each.is_right for each in theirs),
        "model_nearest": sum(map(is_nearest, answers)),
        "lookup_nearest": sum(map(is_nearest, theirs)),
    }
    if stock:
        counts |= {"stock_asked": len(stock), "stock_right": sum(each.is_right for each in stock)}
    return counts


def in_words(counts: dict[str, int]) -> list[str]:
    sentences = _on_answers(counts) if counts["asked"] else []
    if "stock_asked" in counts:
        sentences.append(
            "Questions that should get a stock reply, such as a decline, are counted separately: the model gives the "
            f"right one to {counts['stock_right']:,} of {counts['stock_asked']:,}."
        )
    return sentences


def _on_answers(counts: dict[str, int]) -> list[str]:
    share = {name: f"{count / counts['asked']:.0%}" for name, count in counts.items()}
    sentences = [
        f"Of {counted(counts['asked'], 'question')}, the model answers {share['model_right']} correctly, word for "
        f"word. Simply looking up the training question with the most similar spelling gets {share['lookup_right']}."
    ]
    if counts["model_nearest"] - counts["model_right"] > counts["asked"] / 20:
        sentences.append(
            "If a reply counts as right when it is closer to the right answer than to any other, the model gets "
            f"{share['model_nearest']} and the lookup {share['lookup_nearest']}."
        )
    if counts["trained_on"]:
        sentences.append(f"The training data has {counts['trained_on']:,} of these very questions.")
    return sentences
