"""Scoring episodes with the rewards of `--reward`, built in or the user's own."""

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

from mindling.errors import MindlingError
from mindling.model.replies import Reply
from mindling.tokenizer.turns import Message, body_of
from mindling.train.data.batching.source import SourceError
from mindling.train.options import GRPOOptions
from mindling.train.options.settings import saved_settings
from mindling.train.rollout.built_in_rewards import BUILT_IN, NEED_AN_ANSWER
from mindling.train.rollout.choosing import refuse_unearnable, sample_tasks, suited_reward
from mindling.train.rollout.episodes import Episode
from mindling.train.rollout.user_code import UserCode, call, described


class Rewards:
    def __init__(self, options: GRPOOptions, code: UserCode) -> None:
        if unknown := [spec for spec in options.reward if spec not in BUILT_IN and ":" not in spec]:
            raise MindlingError(f"--reward {unknown[0]} is neither FILE.py:FUNCTION nor one of {', '.join(BUILT_IN)}.")
        # A run that has begun goes on with its rewards. Of the user's own, nothing can be told in advance.
        has_begun = options.resume and options.out_dir and saved_settings(options.out_dir)
        is_judged = not options.reward or (not has_begun and BUILT_IN.keys() & options.reward)
        self.tasks, self.max_steps = sample_tasks(options) if is_judged else [], options.max_steps
        self.specs = specs = options.reward or (suited_reward(self.tasks),)
        if self.tasks:
            refuse_unearnable(specs, self.tasks, options)
        self.weights = list(options.reward_weights or [1.0] * len(specs))
        if len(self.weights) != len(specs):
            raise MindlingError(
                f"--reward_weights needs one number for each --reward: it has {len(self.weights)} for {len(specs)}."
            )
        self.names = [spec.rpartition(":")[2] for spec in specs]
        if len(set(self.names)) < len(specs):
            raise MindlingError("Two of --reward have the same name, under which they are logged. Rename one.")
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
