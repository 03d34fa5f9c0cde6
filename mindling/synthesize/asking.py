"""Asking the teacher until each task has enough, without ever paying twice for a reply."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mindling.console import Progress, warn
from mindling.errors import MindlingError
from mindling.files import write_error
from mindling.synthesize.tasks import Task
from mindling.synthesize.teachers import Failure, Reply, Request, Teacher
from mindling.text import counted
from mindling.train.data.files.inputs import some

ROUNDS = 3
# A request that fails is made this often. After so many failures in a row, the service is taken to be down.
ATTEMPTS, MOST_FAILURES_IN_A_ROW = 3, 24
# The first tasks are tried by themselves, so that a failing teacher is found before it has cost much.
TRIAL_TASKS, FEWEST_TO_JUDGE = 16, 4
LEAST_KEPT = 0.2
MOST_TOPICS_REFUSED, OBJECTIONS = 3, ("refused requests", "stopped replies")
SAMPLES_A_SEED = 1 << 16


class ReplyCache:
    """A line for each whole reply, written as it comes."""

    def __init__(self, path: Path) -> None:
        self.path, self.replies = path, dict[str, Reply]()
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # A kill may have torn a line.
                row = json.loads(line)
                if row["text"].strip() and not row.get("is_cut"):  # An earlier version kept those too.
                    self.replies[row["request"]] = Reply(row["text"])

    def add(self, digest: str, reply: Reply) -> None:
        self.replies[digest] = reply
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({"request": digest, "text": reply.text}))
        except OSError as error:
            raise write_error(self.path, error) from error


@dataclass
class Asker:
    teacher: Teacher
    cache: ReplyCache
    seed: int
    allow_gaps: bool = False
    made: int = 0
    failures_in_a_row: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""

    def requests_of(self, task: Task) -> list[Request]:
        return [
            Request(task.prompt, task.temperature, self.seed * SAMPLES_A_SEED + each) for each in task.next_samples()
        ]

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
        if 2 * sum(task.has_a_gap for task in trial) > len(trial) >= FEWEST_TO_JUDGE:
            self._refuse_gaps(trial, what)
        if is_needed and len(trial) >= FEWEST_TO_JUDGE:
            self._refuse_if(2 * sum(not task.kept for task in trial) > len(trial), trial, what)
        self._ask(rest, f"Writing {what}")
        for wanting in [*[rest] * (ROUNDS - 2), tasks]:
            self._ask(wanting, f"Asking again for {what}")
        gaps = [task.failure for task in tasks if task.has_a_gap and task.failure]
        # A service may object to one of our own off-topic subjects, such as politics. The others serve as well.
        is_harmless = (
            not is_needed and len(gaps) <= MOST_TOPICS_REFUSED and all(each.kind in OBJECTIONS for each in gaps)
        )
        if gaps and not is_harmless:
            self._refuse_gaps(tasks, what)
        if is_needed:
            is_thin = sum(len(task.kept) for task in tasks) < LEAST_KEPT * sum(task.wanted for task in tasks)
            self._refuse_if(is_thin or 2 * sum(not task.kept for task in tasks) > len(tasks), tasks, what)
        for task in tasks:
            self.dropped += task.dropped

    def _ask(self, tasks: Sequence[Task], label: str) -> None:
        wanted = [(task, request) for task in tasks for request in self.requests_of(task)]
        replies = {request: self.kept_reply(request) for _, request in wanted}
        for attempt in range(ATTEMPTS):
            if new := [request for request, reply in replies.items() if reply is None or reply.failure]:
                replies |= self._replies_to(new, attempt, label)
        # In their own order and not that of their arrival, so that the same replies give the same rows.
        for task, request in wanted:
            task.take(replies[request] or Reply())

    def _replies_to(self, requests: list[Request], attempt: int, label: str) -> dict[Request, Reply]:
        replies = {}
        with Progress(label, len(requests)) as progress:

            def on_reply(request: Request, reply: Reply) -> None:
                replies[request._replace(attempt=0)] = reply
                self.made += 1
                progress.advance(1)
                if reply.failure is None:
                    self.cache.add(request.digest(self.teacher.identity), reply)
                    self.failures_in_a_row = 0
                    return
                self.dropped[reply.failure.kind] += 1
                # Only a task's first request counts. Later ones may be those of the few tasks that always fail.
                self.failures_in_a_row += attempt == 0 and request.sample % SAMPLES_A_SEED == 0
                if self.failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
                    raise self._stop(f"{self.failures_in_a_row} requests in a row", reply.failure)

            self.teacher.answer([request._replace(attempt=attempt) for request in requests], on_reply)
        return replies

    def _refuse_gaps(self, tasks: Sequence[Task], what: str) -> None:
        """A bot that lacks a part of its facts would look as finished as any other."""
        gaps = [task for task in tasks if task.has_a_gap]
        failure = Counter(task.failure for task in gaps if task.failure).most_common(1)[0][0]
        where = f"{what}, for {some([task.subject for task in gaps])}"
        if 2 * len(gaps) > len(tasks) >= FEWEST_TO_JUDGE:
            raise self._stop(f"most requests for {what}", failure)
        if not self.allow_gaps:
            raise self._stop(f"the requests for {where}", failure, " To go on without those, pass --allow_gaps.")
        warn(f"{self.teacher.name} has failed the requests for {where}: {failure.words}.")

    def _stop(self, which: str, failure: Failure, more: str = "") -> MindlingError:
        return MindlingError(
            f"{self.teacher.name} has failed {which}, so no chats were written: {failure.words}.\n{failure.cure}. The "
            f"finished replies are kept, so running the same command again asks only for the rest.{more}"
        )

    def _refuse_if(self, has_failed: bool, tasks: Sequence[Task], what: str) -> None:
        if not has_failed:
            return
        example = min(tasks, key=lambda task: (len(task.kept), not task.last_text)).last_text
        kept, dropped = sum(len(task.kept) for task in tasks), sum((task.dropped for task in tasks), Counter[str]())
        raise MindlingError(
            f"{self.teacher.name} mostly fails at writing {what}, so no chats were written. From "
            f"{counted(sum(task.replies for task in tasks), 'request')}, {kept:,} could be kept. Dropped: "
            f"{tally(dropped)}. It wrote {example[:200]!r}.\n"
            "Use a larger --teacher that knows the language of your files."
        )


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common()) or "nothing"
