"""The rewards that come with Mindling. Each scores one episode from 0 to 1."""

import json
import re
from collections.abc import Callable
from typing import Any

from mindling.text import repeated_share
from mindling.train.data.rows.tasks import Task
from mindling.train.rollout.answers import ends_in, final_part, is_formula, same_formula, words_and_values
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
