"""One thread runs the generator for all clients, so requests that arrive together share its steps."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self, TypeVar

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.model.completion import Completion, Prompter
from mindling.model.folder import LoadedModel
from mindling.model.generator import Generator, Logprobs, Request, rows_that_fit
from mindling.model.replies import Reply

Prepared = TypeVar("Prepared")


class BusyError(MindlingError):
    """The queue is full."""


class GenerationError(MindlingError):
    """The model has failed, through no fault of the request."""


class Event(NamedTuple):
    choice: int
    added: Reply
    finish_reason: str | None
    logprobs: list[Logprobs]


class Job:
    """The replies to one client's request."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.completions, self.loop = completions, asyncio.get_running_loop()
        self.queue: asyncio.Queue[Event | GenerationError | None] = asyncio.Queue()

    def tell(self, event: Event | GenerationError) -> None:
        with suppress(RuntimeError):  # The server is closing.
            self.loop.call_soon_threadsafe(self.queue.put_nowait, event)

    def cancel(self) -> None:
        for completion in self.completions:
            completion.request.cancel()
        self.queue.put_nowait(None)

    async def events(self) -> AsyncIterator[Event]:
        unfinished = len(self.completions)
        try:
            while unfinished and (event := await self.queue.get()) is not None:
                if isinstance(event, GenerationError):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            self.cancel()


class Engine:
    def __init__(self, loaded: LoadedModel, context: int, max_batch: int, max_queue: int, cuda_graphs: bool = False):
        self.can_chat, self.prompter = loaded.chat_format is not None, Prompter(loaded.tokenizer, context)
        self.rows = rows_that_fit(loaded.model, context, max_batch)
        self.generator = Generator(loaded.model, self.rows, context, cuda_graphs)
        self.most_requests = self.rows + max_queue
        self.accepted: list[Request] = []
        self.preparer, self.preparing = ThreadPoolExecutor(1, "prepare"), 0
        self.inbox: SimpleQueue[Job | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="generate", daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.preparer.shutdown(cancel_futures=True)
        self.inbox.put(None)
        self.thread.join()

    async def prepare(self, work: Callable[[], Prepared]) -> Prepared:
        """Parsing and tokenizing cost memory, so requests take turns at it, and count as waiting meanwhile."""
        self._refuse_if_full(1)
        self.preparing += 1
        try:
            return await asyncio.wrap_future(self.preparer.submit(work))
        finally:
            self.preparing -= 1

    def submit(self, completions: Sequence[Completion]) -> Job:
        """Call this in the server's event loop."""
        self._refuse_if_full(len(completions))
        self.accepted += [completion.request for completion in completions]
        self.inbox.put(job := Job(completions))
        return job

    def _refuse_if_full(self, count: int) -> None:
        if count > self.most_requests:
            raise MindlingError(f"This asks for {count} replies, and the limit is {self.most_requests}. Ask for fewer.")
        self.accepted = [request for request in self.accepted if not request.finish]
        if len(self.accepted) + self.preparing + count > self.most_requests:
            raise BusyError(
                f"The server is busy: it has reached its limit of {self.most_requests} replies. Try again shortly."
            )

    def _work(self) -> None:
        owners: dict[Request, tuple[Job, int]] = {}
        while self._take_in(owners):
            try:
                for request in self.generator.step():
                    job, choice = owners[request]
                    completion = job.completions[choice]
                    logprobs = request.logprobs[completion.tokens_read :]
                    added = completion.read()
                    job.tell(Event(choice, added, completion.finish_reason, logprobs))
            except Exception as error:  # Whatever it is, no client may be left waiting, and the next may fare better.
                warn(f"Generating failed: {error}")
                for request, (job, _) in owners.items():
                    request.cancel()
                    job.tell(GenerationError(str(error)))
            owners = {request: owners[request] for request in (*self.generator.active, *self.generator.waiting)}

    def _take_in(self, owners: dict[Request, tuple[Job, int]]) -> bool:
        """Wait only if there is nothing to do. False when the server closes."""
        with suppress(Empty):
            while job := self.inbox.get(block=not self.generator.is_busy):
                for choice, completion in enumerate(job.completions):
                    owners[self.generator.add(completion.request)] = job, choice
            return False
        return True
