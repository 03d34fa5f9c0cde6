"""Asking the teacher until each task has enough, without ever paying twice for a reply."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.files import write_error
from mindling.synthesize.tasks import Task
from mindling.synthesize.teachers import Reply, Request, Teacher
from mindling.text import counted

ROUNDS = 3
# The first tasks are tried by themselves, so that a failing teacher is found before it has cost much.
TRIAL_TASKS, FEWEST_TO_JUDGE = 16, 4
LEAST_KEPT = 0.2


class ReplyCache:
    """A line for each finished request, written as it finishes."""

    def __init__(self, path: Path) -> None:
        self.path, self.replies = path, dict[str, Reply]()
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # A kill may have torn a line.
                row = json.loads(line)
                self.replies[row["request"]] = Reply(row["text"], row["is_cut"])

    def add(self, digest: str, reply: Reply) -> None:
        self.replies[digest] = reply
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({"request": digest, "text": reply.text, "is_cut": reply.is_cut}))
        except OSError as error:
            raise write_error(self.path, error) from error


@dataclass
class Asker:
    teacher: Teacher
    cache: ReplyCache
    seed: int
    made: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""

    def requests_of(self, task: Task) -> list[Request]:
        return [Request(task.prompt, task.temperature, (self.seed << 16) + each) for each in task.next_samples()]

    def kept_reply(self, request: Request) -> Reply | None:
        return self.cache.replies.get(request.digest(self.teacher.identity))

    def recall(self, tasks: Sequence[Task]) -> list[Request]:
        """Give the tasks the replies that are kept. Returns the requests that would have to be made next."""
        missing = []
        for task in tasks:
            for _ in range(ROUNDS):
                requests = self.requests_of(task)
                if new := [each for each in requests if self.kept_reply(each) is None]:
                    missing += new
                    break
                for reply in filter(None, map(self.kept_reply, requests)):
                    task.take(reply)
        return missing

    def fulfil(self, tasks: Sequence[Task], what: str, is_needed: bool = True) -> None:
        """If what the tasks give `is_needed`, a teacher that mostly fails at them is refused."""
        tasks = random.Random(0).sample(tasks, len(tasks))
        trial, rest = tasks[:TRIAL_TASKS], tasks[TRIAL_TASKS:]
        for _ in range(ROUNDS - 1):
            self._ask(trial, f"Trying the teacher on {what}")
        if is_needed and len(trial) >= FEWEST_TO_JUDGE:
            self._refuse_if(2 * sum(not task.kept for task in trial) > len(trial), trial, what)
        self._ask(rest, f"Writing {what}")
        for wanting in [*[rest] * (ROUNDS - 2), tasks]:
            self._ask(wanting, f"Asking again for {what}")
        if is_needed:
            is_thin = sum(len(task.kept) for task in tasks) < LEAST_KEPT * sum(task.wanted for task in tasks)
            self._refuse_if(is_thin or 2 * sum(not task.kept for task in tasks) > len(tasks), tasks, what)
        for task in tasks:
            self.dropped += task.dropped

    def _ask(self, tasks: Sequence[Task], label: str) -> None:
        wanted = [(task, request) for task in tasks for request in self.requests_of(task)]
        replies = {request: self.kept_reply(request) for _, request in wanted}
        if new := [request for request, reply in replies.items() if reply is None]:
            with Progress(label, len(new)) as progress:

                def on_reply(request: Request, reply: Reply) -> None:
                    if not reply.refusal:  # A refusal costs nothing, and its cause may be mended.
                        self.cache.add(request.digest(self.teacher.identity), reply)
                    replies[request], self.made = reply, self.made + 1
                    progress.advance(1)

                self.teacher.answer(new, on_reply)
        # In their own order and not that of their arrival, so that the same replies give the same rows.
        for task, request in wanted:
            task.take(replies[request] or Reply())

    def _refuse_if(self, has_failed: bool, tasks: Sequence[Task], what: str) -> None:
        if not has_failed:
            return
        worst = min(tasks, key=lambda task: len(task.kept)).last_reply
        example = f"It refused a request: {worst.refusal}" if worst.refusal else f"It wrote {worst.text[:200]!r}"
        kept, dropped = sum(len(task.kept) for task in tasks), sum((task.dropped for task in tasks), Counter[str]())
        raise MindlingError(
            f"{self.teacher.name} mostly fails at writing {what}, so no chats were written. From "
            f"{counted(sum(task.replies for task in tasks), 'request')}, {kept:,} could be kept. Dropped: "
            f"{tally(dropped)}. {example}.\n"
            + ("Raise --max_new_tokens, or use" if worst.is_cut else "Use")
            + " a larger --teacher that knows the language of your files."
        )


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common()) or "nothing"
