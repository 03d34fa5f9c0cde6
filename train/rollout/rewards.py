"""The rewards of `--reward`, built in or the user's own: choosing them, checking them and scoring with them."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindling.console import say
from mindling.errors import MindlingError
from mindling.model.replies import Reply
from mindling.sample import sample_rows
from mindling.text import counted, words_of
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.turns import Message, body_of
from mindling.train.data.batching.source import SourceError
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.checking import FIT_SAMPLE_BYTES, check_sources, reader_of
from mindling.train.data.rows.cures import naming_answer
from mindling.train.data.rows.tasks import Task, Tasks
from mindling.train.options import GRPOOptions
from mindling.train.options.columns import Columns
from mindling.train.options.settings import saved_settings
from mindling.train.rollout.built_in_rewards import (
    BUILT_IN,
    NEED_AN_ANSWER,
    answers_of,
    is_formula,
    is_number,
    last_number,
)
from mindling.train.rollout.episodes import Episode
from mindling.train.rollout.user_code import UserCode, call, described

LONGEST_SHORT_ANSWER, MOSTLY = 30, 0.9


class Rewards:
    def __init__(self, options: GRPOOptions, code: UserCode) -> None:
        if unknown := [spec for spec in options.reward if spec not in BUILT_IN and ":" not in spec]:
            raise MindlingError(f"--reward {unknown[0]} is neither FILE.py:FUNCTION nor one of {', '.join(BUILT_IN)}.")
        # A run that has begun goes on with its rewards. Of the user's own, nothing can be told in advance.
        has_begun = options.resume and options.out_dir and saved_settings(options.out_dir)
        is_judged = not options.reward or (not has_begun and BUILT_IN.keys() & options.reward)
        self.tasks, self.max_steps = sample_tasks(options) if is_judged else [], options.max_steps
        self.specs = specs = options.reward or (suited_reward(self.tasks, options.parsed_columns()),)
        if self.tasks:
            refuse_unearnable(specs, self.tasks, options)
        self.weights = list(options.reward_weights or [1.0] * len(specs))
        if len(self.weights) != len(specs):
            raise MindlingError(
                f"--reward_weights needs one number for each --reward: it has {len(self.weights)} for {len(specs)}."
            )
        self.names = [spec.rpartition(":")[2] for spec in specs]
        if len(set(self.names)) < len(specs):
            raise MindlingError(
                "Two --reward functions have the same name, so the log could not tell them apart. Rename one."
            )
        self.users = {name: code.function("--reward", s) for name, s in zip(self.names, specs, strict=True) if ":" in s}
        self.needs_answer = next((spec for spec in specs if spec in NEED_AN_ANSWER), None)

    def score(self, episodes: Sequence[Episode], step: int) -> NDArray[np.float64]:
        """(episodes, rewards), not yet weighted."""
        scores = np.zeros((len(episodes), len(self.names)))
        for index, name in enumerate(self.names if episodes else ()):
            if name in self.users:
                state = SimpleNamespace(global_step=step, max_steps=self.max_steps)
                scores[:, index] = _ask(name, self.users[name], _arguments(episodes) | {"trainer_state": state})
            else:
                scores[:, index] = [BUILT_IN[name](episode) for episode in episodes]
        return scores


def _ask(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> list[float]:
    count, cure = len(arguments["completions"]), "Mend it, and go on with --resume."
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    try:
        result = call(function, arguments)
    except Exception as error:
        raise SourceError(f"The reward function {name} raised {described(error)}. {cure}") from error
    values = result.tolist() if hasattr(result, "tolist") else result  # An array or a tensor.
    if isinstance(values, list | tuple) and len(values) == count and not any(isinstance(v, str) for v in values):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            # As in TRL, None says that the reward does not apply to this prompt.
            numbers = [0.0 if value is None else float(value) for value in values]
            if all(map(math.isfinite, numbers)):
                return numbers
    raise SourceError(
        f"The reward function {name} returned {repr(result)[:80]}, and not a list of {count} finite numbers, one for "
        f"each completion. {cure}"
    )


def _arguments(episodes: Sequence[Episode]) -> dict[str, Any]:
    """What TRL gives a reward function: a list for each key of the rows, and the conversations as lists of messages."""
    keys = dict.fromkeys(key for episode in episodes for key in episode.task.row if key != "prompt")
    return deepcopy(
        {key: [episode.task.row.get(key) for episode in episodes] for key in keys}
        | {
            "answer": [episode.task.answer for episode in episodes],
            "prompts": [[_message(turn) for turn in episode.task.prompt.messages] for episode in episodes],
            "completions": [[_message(turn) for turn in episode.turns] for episode in episodes],
            "completion_ids": [episode.ids[episode.prompt_length :] for episode in episodes],
        }
    )


def _message(turn: Message | Reply) -> dict[str, Any]:
    """The content is all that was written, with its tags."""
    if isinstance(turn, Message):
        return {"role": turn.role, "content": body_of(turn)}
    calls = [
        {"type": "function", "function": {"name": name, "arguments": _loaded(given)}} for name, given in turn.calls
    ]
    return {"role": "assistant", "content": turn.raw, **({"tool_calls": calls} if calls else {})}


def _loaded(arguments: str) -> Any:
    with suppress(ValueError):
        return json.loads(arguments)
    return arguments


def sample_tasks(options: GRPOOptions) -> list[Task]:
    """By these it is judged which reward suits the answers, and which can never be earned."""
    if not options.data_path:
        return [Tasks().parse(row) for row in sample_rows("grpo")]
    reader = reader_of(open_inputs(options.data_path, options), Tasks(passes_keys_on=True), options)
    check_sources(reader)
    return list(reader.sample(FIT_SAMPLE_BYTES))


def suited_reward(tasks: Sequence[Task], columns: Columns) -> str:
    naming = naming_answer(tasks[0].row, columns) if tasks else ""
    answers = [answer for task in tasks if task.answer is not None for answer in answers_of(task)]
    if not answers:
        raise MindlingError(
            f"The rows have no answers to reward, so {naming}choose a --reward that "
            "needs none, such as FILE.py:FUNCTION."
        )
    if sum(is_number(answer) or is_formula(answer) for answer in answers) >= MOSTLY * len(answers):
        say("Reward     final_number, since the answers are numbers. --reward chooses another.")
        return "final_number"
    long = [answer for answer in answers if len(words_of(answer)) > LONGEST_SHORT_ANSWER]
    if 2 * len(long) > len(answers):
        raise MindlingError(
            f"The answers are long texts, which no reply would match word for word, such as {long[0][:60]!r}. If each "
            f"ends in its result, pass --reward final_number. Otherwise {naming}write a --reward FILE.py:FUNCTION, "
            "or train on these rows with `mindling sft`."
        )
    say("Reward     exact_answer, since the answers are short texts. --reward chooses another.")
    return "exact_answer"


def refuse_unearnable(rewards: Sequence[str], tasks: Sequence[Task], options: GRPOOptions) -> None:
    if "final_number" in rewards:
        lost = [
            task
            for task in tasks
            if task.answer is not None
            and not any(is_formula(answer) or last_number(answer) is not None for answer in answers_of(task))
        ]
        _refuse_most(lost, tasks, "final_number", "has no number", "Use --reward exact_answer, or leave --reward out")
    if "tool_call" in rewards and not (options.tools or any(task.prompt.tools for task in tasks)):
        raise MindlingError("No reply can earn --reward tool_call, since the rows offer no tools. Pass --tools.")
    if "thinking_format" in rewards and options.thinking is False:
        raise MindlingError("No reply can earn --reward thinking_format under --no_thinking. Leave one of them out.")


def refuse_long_answers(rewards: Sequence[str], tasks: Sequence[Task], tokenizer: Tokenizer, most_tokens: int) -> None:
    for reward in sorted({"exact_answer", "contains_answer"} & set(rewards)):
        lost = [task for task in tasks if min(map(len, tokenizer.encode_batch(answers_of(task)))) > most_tokens]
        _refuse_most(lost, tasks, reward, f"has over {most_tokens} tokens", "Raise --max_new_tokens")


def _refuse_most(lost: Sequence[Task], tasks: Sequence[Task], reward: str, why: str, cure: str) -> None:
    if not lost:
        return
    finding = (
        f"No reply can earn --reward {reward} on {len(lost):,} of the {counted(len(tasks), 'row')} checked, where the "
        f"answer {why}, as in {answers_of(lost[0])[0][:60]!r}."
    )
    if 2 * len(lost) > len(tasks):
        raise MindlingError(f"{finding} {cure}.")
    say(finding)
