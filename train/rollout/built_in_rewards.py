"""The rewards that come with Mindling. Each scores one episode from 0 to 1.

An answer is read for its value, so that 0.75, 3/4 and 四分之三 are the same, and 1/4 is not. Numbers are read here,
exactly: math-verify takes 1(1/2) for 1, and 25 for 25%. It compares the formulas.
"""

import json
import re
import signal
import threading
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from cn2an import cn2an

from mindling.text import repeated_share, words_of
from mindling.train.data.rows.tasks import Task
from mindling.train.rollout.episodes import Episode

THOUGHT_THEN_ANSWER = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
ARTICLE = re.compile(r"\b[Aa] (?!is\b|or\b|and\b)(?=[a-z])")


def exact_answer(episode: Episode) -> float:
    """The reply is the answer, apart from its thoughts, letter case, spaces, a full stop and how a value is written."""
    said = final_part(_said(episode))
    return any(
        words_and_values(said) == words_and_values(answer) or (is_formula(answer) and same_formula(said, answer))
        for answer in answers_of(episode.task)
    )


def contains_answer(episode: Episode) -> float:
    """The share of the answers that stand in the reply as whole words."""
    answers = answers_of(episode.task)
    return sum(_contains(_said(episode), answer) for answer in answers) / len(answers)


def final_number(episode: Episode) -> float:
    """The last number in the reply has the value of the last one in the answer."""
    return any(ends_in(final_part(_said(episode)), answer) for answer in answers_of(episode.task))


def thinking_format(episode: Episode) -> float:
    """Each turn is one thought, which is not empty, and then an answer."""
    parts = [THOUGHT_THEN_ANSWER.fullmatch(reply.raw) for reply in episode.replies]
    return all(match and all(part.strip() and "think>" not in part for part in match.groups()) for match in parts)


def tool_call(episode: Episode) -> float:
    """A tool is called, and every call is whole, names a tool on offer, and has the arguments that the tool takes."""
    calls = [call for reply in episode.replies for call in reply.calls]
    text, described = "".join(reply.raw for reply in episode.replies), map(json.loads, episode.task.prompt.tools)
    offered = {each.get("name"): each.get("parameters") for each in (tool.get("function", tool) for tool in described)}
    all_read = text.count("<tool_call>") == text.count("</tool_call>") == len(calls) > 0
    return all_read and all(name in offered and _fits(arguments, offered[name]) for name, arguments in calls)


def length(episode: Episode) -> float:
    """The reply says something, and ends by itself within --max_new_tokens."""
    return episode.stopped and bool(episode.replies[-1].text.strip())


def repetition(episode: Episode) -> float:
    """1 less the share of its runs of three words that it has used before."""
    return 1 - repeated_share(" ".join(reply.raw for reply in episode.replies))


BUILT_IN: dict[str, Callable[[Episode], float]] = {
    reward.__name__: reward
    for reward in (exact_answer, contains_answer, final_number, thinking_format, tool_call, length, repetition)
}
NEED_AN_ANSWER = ("exact_answer", "contains_answer", "final_number")


def answers_of(task: Task) -> list[str]:
    listed = task.answer if isinstance(task.answer, list) else [task.answer]
    # A float's last digits are noise, as in 0.30000000000000004.
    return [final_part(f"{each:.15g}" if isinstance(each, float) else str(each)) for each in listed]


def _said(episode: Episode) -> str:
    return episode.replies[-1].content


def _contains(reply: str, answer: str) -> bool:
    wanted = words_and_values(answer)
    said = words_and_values(ARTICLE.sub("", reply) if wanted == ["a"] else reply)  # "A fish" does not choose A.
    return bool(wanted) and any(said[start : start + len(wanted)] == wanted for start in range(len(said)))


def _fits(arguments: str, schema: Any) -> bool:
    try:
        given = json.loads(arguments)
    except ValueError:
        return False
    if not isinstance(given, dict) or not isinstance(schema, dict):
        return isinstance(given, dict)
    return set(schema.get("required") or ()) <= given.keys() <= set(schema.get("properties") or given)


# The rest of this file reads answers.
DECIMAL = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![0-9a-z.])\.[0-9]+)(?:e[-+]?[0-9]{1,3})?"
SCALES: dict[str, Fraction | int] = {
    "%": Fraction(1, 100),
    "万": 10**4,
    "亿": 10**8,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
}
NUMBER = re.compile(
    rf"""(?P<minus>(?<![0-9a-z)}}π])-)?  # The one in 10-3 is no sign.
    (?:(?P<whole>[0-9]+)(?:[ 又]|(?=\())(?=\(?[0-9]+/[0-9]))?  # As in 1 1/2.
    (?P<bracket>\()?(?P<top>{DECIMAL})(?:[ ]?/[ ]?(?P<bottom>{DECIMAL}))?(?(bracket)\))
    (?:[ ]?(?P<scale>{"|".join(SCALES)}))?""",
    re.VERBOSE,
)
# What stands between the numbers of a sum, a date or a time, and what surrounds a number in a formula.
JOINT = re.compile(r" ?[-+*×÷/] ?|:")
BEFORE_IN_FORMULA = re.compile(r"(?:[0-9a-z)}π] ?[-+×÷/] ?|[√^_{]|sqrt ?)\(?$")
AFTER_IN_FORMULA = re.compile(r" ?(?:[π√^]|\\pi|\\sqrt|[+×÷/] ?[0-9(\\])")
WITH_UNIT = re.compile(r"(?:[a-z] ?= ?)?#(?: ?\(?[^\s#\d]{1,12}\)?)?[.。]?")
# An answer of several parts, as (1, 2) or 3小时20分, and not a sum with its result.
SEVERAL = re.compile(r"[^#]{0,4}#(?:(?![^#]*(?:[-+*×÷/:是得于]|is|are))[^#=]{1,7}(?:[a-z] ?= ?)?#)+[^#]{0,8}")
FORMULA_SIGN = re.compile(r"\\[a-z]|[√π^]|\) ?[-+*/]|[-+*/] ?\(")

NUMERAL = "[零一二两三四五六七八九十百][零一二两三四五六七八九十百千万亿点]*"
# Numerals are parts of many words, as in 一共 (in all). So they count only where a sentence ends by stating a value.
STATED_NUMERAL = re.compile(
    rf"(?:^|(?<=[是为得于有共剩=: -]))(?!一[^个十百千万亿点。.!]){NUMERAL}(?=\D{{0,3}}[。.!]?$)"
)
LONE_NUMERAL = re.compile(rf"(?:^|(?<=^-)){NUMERAL}(?=[。.!]?$)")
SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹]+")
# Each is a pattern and its plain form, applied in this order.
SPELLINGS = [
    (r"\\(?:text|mathrm|mbox)\w*\{([^{}]*)\}", r" \1"),
    (r"\\?[$¥€£]|\\[!,;()\[\]]|\\left|\\right|\*\*|\^\{?\\circ\}?", ""),
    (r"(?:(?<=[m米])|(?<=ft))\^?\{?2\}?(?![0-9])", "²"),  # This is part of the unit, and no number.
    (r"(?:(?<=[m米])|(?<=ft))\^?\{?3\}?(?![0-9])", "³"),
    (r"\\%| percent", "%"),
    (r"\{,\}", ","),
    (r"\\times|\\cdot", "×"),
    (rf"[−–]|(?:负|零下|negative )(?=[0-9]|{NUMERAL})", "-"),
    ("⁄", "/"),
    (r"\\[dt]?frac ?(?:\{(-?[0-9.]+)\}|([0-9]))(?:\{([0-9.]+)\}|([0-9]))", r"(\1\2/\3\4)"),
]
CHINESE_FRACTION = re.compile(rf"(?:({NUMERAL})又)?({NUMERAL}|[0-9]+)分之({NUMERAL}|[0-9.]+)")


def final_part(text: str) -> str:
    """Of a worked solution, what GSM8K marks with `####` and MATH with `\\boxed`. Of any other text, all."""
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if boxed else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:index].strip()
    marked = re.search(r"(?<!#)####([^#\n]+)$", text.strip())
    return (marked[1] if marked else text).strip()


def words_and_values(text: str) -> list[str | Fraction]:
    """Numbers stay whole, so that 3 is not found in 3.5 or in -3."""
    # Inside a sentence, a numeral may be part of a name, such as 四川.
    text, found, end = _plain(text, LONE_NUMERAL).rstrip(".。!"), list[str | Fraction](), 0
    for number in NUMBER.finditer(text):
        found += [*words_of(text[end : number.start()]), _value(number)]
        end = number.end()
    return found + words_of(text[end:])


def is_number(text: str) -> bool:
    """With or without a unit, as `24 m²`."""
    return bool(WITH_UNIT.fullmatch(NUMBER.sub("#", _plain(text)))) and not is_formula(text)


def is_formula(text: str) -> bool:
    plain = re.sub(r"^-\(", "", _plain(text))
    is_prose = re.search(r"(?<![\\a-z{])[a-z]{4}|[\u4e00-\u9fff]", plain)
    return bool(FORMULA_SIGN.search(plain)) and not is_prose


def ends_in(reply: str, answer: str) -> bool:
    """Whether the last number or formula of the reply has the value of the answer's."""
    if is_formula(answer):
        *_, last = [reply, *re.findall(r"\$([^$]+)\$", reply)]
        return same_formula(re.split(r"[\u4e00-\u9fff]+(?=[^。.])|\bis\b", last)[-1], answer)
    if SEVERAL.fullmatch(NUMBER.sub("#", _plain(answer))):
        ours, theirs = (list(map(_value, NUMBER.finditer(_plain(each)))) for each in (reply, answer))
        return ours[-len(theirs) :] == theirs
    said, wanted = last_number(reply), last_number(answer)
    # To "what percentage", with the answer 25, 25% is right too.
    is_whole = isinstance(wanted, Fraction) and wanted.denominator == 1 and "%" not in _plain(answer)
    return wanted is not None and (said == wanted or (is_whole and last_number(reply, percent_is_unit=True) == wanted))


def last_number(text: str, percent_is_unit: bool = False) -> Fraction | str | None:
    """A sum, a date or a time stays a text: `7 + 5` is the question, and not the answer 12, or 5."""
    text = _plain(text).replace("%", "") if percent_is_unit else _plain(text)
    if not (numbers := list(NUMBER.finditer(text))):
        return None
    first = last = numbers.pop()
    while numbers and JOINT.fullmatch(text, numbers[-1].end(), first.start()):
        first = numbers.pop()
    if BEFORE_IN_FORMULA.search(text[: first.start()]) or AFTER_IN_FORMULA.match(text, last.end()):
        return None
    return _value(last) if first is last else text[first.start() : last.end()].replace(" ", "")


def same_formula(one: str, other: str) -> bool:
    from math_verify import parse, verify  # It loads SymPy, which takes a second.

    # Its limit on the time that a formula may take needs a signal, which Windows and other threads do not get.
    seconds = 5 if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread() else 0
    said, wanted = (parse(f"${_as_latex(each)}$", parsing_timeout=seconds) for each in (one, other))
    return bool(verify(wanted, said, float_rounding=12, timeout_seconds=seconds))


def _as_latex(text: str) -> str:
    return re.sub(r"√([0-9.]+)", r"\\sqrt{\1}", _with_carets(text).replace("$", "").replace("−", "-").strip(" .。:："))


def _with_carets(text: str) -> str:
    return SUPERSCRIPTS.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)


def _plain(text: str, numerals: re.Pattern[str] = STATED_NUMERAL) -> str:
    """One spelling for all that means the same."""
    # NFKC would make 11/2 of 1½, and one number of 12，100.
    text = re.sub("(?=[¼-¾⅐-⅞])|(?<=[，：])", " ", _with_carets(text))
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, plain in SPELLINGS:
        text = re.sub(pattern, plain, text)
    text = CHINESE_FRACTION.sub(lambda part: "{0}({2}/{1})".format(*map(_in_digits, part.groups(""))), text.strip())
    return numerals.sub(lambda numeral: _in_digits(numeral[0]), text)


def _in_digits(numeral: str) -> str:
    with suppress(ValueError, LookupError, OverflowError):
        return f"{cn2an('一百' if numeral == '百' else numeral, 'smart'):.15g}"
    return numeral


def _value(number: re.Match[str]) -> Fraction | str:
    try:
        top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
        size = (int(number["whole"] or 0) + top / bottom) * SCALES.get(number["scale"], 1)
    except (ZeroDivisionError, ValueError):  # Python reads no number of thousands of digits.
        return number[0]
    return -size if number["minus"] else size
