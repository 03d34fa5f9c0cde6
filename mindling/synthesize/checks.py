"""Judging a teacher's sentence by its words alone. That finds what is made up or turned round, but not all of it."""

import re
from collections.abc import Sequence, Set

from mindling.synthesize.passages import sentences_of, without_list_marks

CHINESE, KANA = "\u3400-\u9fff", re.compile("[\u3040-\u30ff]")
LETTERS = re.compile(rf"[{CHINESE}]+|[^\W\d_{CHINESE}]+")
STEM_LETTERS, SUPPORTED_SHARE = 4, 0.7
# A table's row has no verbs, so a sentence made from it has more words of its own.
SUPPORTED_BY_A_ROW = 0.5
# These words say nothing of the subject.
COMMON = frozenset(
    """about after all also and any are been before but can could did does don for from get had has have here how into
    its just may might more much must need not only our out please should some tell than that the their them then there
    these they this use want was way were what when where which who why will with would yes you your
    什么 怎么 如何 可以 是否 多少 哪些 哪里 我的 你们 我们 一个 没有 需要 为什 请问 一下 能不 不能 么办""".split()  # noqa: SIM905
)
NUMBER = re.compile(
    r"\d+(?:[.,]\d+)*|[两二三四五六七八九十百千万]+|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|hundred)\b"
)
NEGATION = re.compile(r"\b(?:no|not|never|cannot|without|none)\b|n['’]t\b|[不没无未勿禁]")


def plain(text: str) -> str:
    """Two questions that differ only in case, spaces and marks are the same."""
    return re.sub(r"[\W_]+", "", text.casefold())


def language_of(text: str) -> str:
    """Which prompts suit it. The English ones serve every language but Chinese."""
    runs = LETTERS.findall(text)
    chinese = sum(len(run) for run in runs if re.match(f"[{CHINESE}]", run))
    return "zh" if chinese > len(runs) / 2 and not KANA.search(text) else "en"


def terms_of(text: str) -> set[str]:
    """The beginnings of its telling words, and in Chinese each two characters in a row."""
    terms = set[str]()
    for run in LETTERS.findall(text.casefold()):
        if re.match(f"[{CHINESE}]", run):
            terms |= {run[at : at + 2] for at in range(len(run) - 1)} - COMMON
        elif len(run) > 2 and run not in COMMON:
            terms.add(run.removesuffix("s")[:STEM_LETTERS])
    return terms


def share_in(terms: Set[str], known: Set[str]) -> float:
    return len(terms & known) / len(terms) if terms else 1.0


def is_supported(answer: str, sentences: Sequence[str], title: str, share: float = SUPPORTED_SHARE) -> bool:
    """Each sentence has the passage's numbers and most of its words, and says "not" if its nearest sentence does."""
    whole = " ".join([title, *sentences]).casefold()
    answer = without_list_marks(answer).casefold()  # The number of a step is no fact.
    claims = [
        each for line in answer.split("\n") for each in sentences_of(line) if terms_of(each) or NUMBER.search(each)
    ]
    if not claims or not set(NUMBER.findall(answer)) <= set(NUMBER.findall(whole)):
        return False
    for claim in claims:
        terms = terms_of(claim)
        nearest = max(sentences, key=lambda sentence: len(terms & terms_of(sentence))).casefold()
        is_turned = bool(NEGATION.search(claim)) != bool(NEGATION.search(nearest)) and plain(claim) not in plain(whole)
        if is_turned or share_in(terms, terms_of(whole)) < share:
            return False
    return True
