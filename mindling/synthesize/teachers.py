"""What a teacher is asked and what it gives, and the teacher that runs on this machine."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from mindling.errors import MindlingError
from mindling.model.completion import Completion, Prompter, PromptTooLongError, complete
from mindling.model.folder import LoadedModel, weights_fingerprint
from mindling.model.generation import USUAL_ROWS
from mindling.model.sampling import Sampling
from mindling.tokenizer.turns import Chat
from mindling.train.hardware.memory import is_out_of_memory

# A reply takes about 200 tokens. One that quotes a long list takes more, so each further attempt gets as many again.
LOCAL_TOKENS = 320


class Request(NamedTuple):
    chat: Chat
    temperature: float
    sample: int
    """Sets it apart from other requests with the same chat."""
    attempt: int = 0
    """How often it has failed. Its reply is kept under the same digest, whichever attempt brings it."""

    @property
    def messages(self) -> list[Any]:
        return [{"role": each.role, "content": each.content} for each in self.chat.messages]

    def digest(self, identity: object) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([identity, self.messages, self.temperature, self.sample]).encode())


class Failure(NamedTuple):
    kind: str
    """What it is counted as, in the plural."""
    words: str
    """The service's own, if it gave any."""
    cure: str
    is_the_services: bool = False
    """Otherwise the model wrote badly, as a small one often does."""


class Reply(NamedTuple):
    """Whole, or with no text at all. The part of a reply may be a thought, or half of an answer."""

    text: str = ""
    failure: Failure | None = None


EMPTY = Failure("empty replies", "the reply was empty", "Take a larger --teacher")


def cut_off(most_tokens: int) -> Failure:
    cure = f"Pass --max_new_tokens {4 * most_tokens}, or take a --teacher that does not think or ramble"
    return Failure("cut-off replies", f"the reply was cut off after {most_tokens:,} tokens", cure)


OnReply = Callable[[Request, Reply], None]


class Teacher(Protocol):
    name: str
    """For the model card, so with no local path."""
    identity: list[object]
    """All that its replies depend on, beside the request."""
    notice: str
    """Where the user's text goes."""
    most_tokens_if_it_thinks: int | None
    """Of one reply. None for a teacher that can be kept from thinking for certain."""

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None: ...


class LocalTeacher:
    def __init__(self, name: str, loaded: LoadedModel, max_new_tokens: int | None, cuda_graphs: bool) -> None:
        if not loaded.can_chat:
            raise MindlingError(f"--teacher {name} is a base model, which follows no instruction. Give a chat model.")
        self.loaded, self.max_new_tokens, self.cuda_graphs = loaded, max_new_tokens, cuda_graphs
        self.name = path.resolve().name if (path := Path(name).expanduser()).exists() else name
        self.identity: list[object] = [weights_fingerprint(loaded.model), max_new_tokens or LOCAL_TOKENS]
        self.notice = f"The teacher, {name}, runs on this machine, and your text goes nowhere else."
        self.most_tokens_if_it_thinks: int | None = None
        self.rows = USUAL_ROWS

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None:
        """If memory runs out, those that are left are asked fewer at a time."""
        waiting = dict.fromkeys(requests)
        with explained_out_of_memory(self.name):
            while waiting:
                try:
                    for request, reply in self._replies(list(waiting)):
                        del waiting[request]
                        on_reply(request, reply)
                except (RuntimeError, MemoryError) as error:
                    if self.rows == 1 or not is_out_of_memory(error):
                        raise
                    self.rows //= 2

    def _most_tokens(self, request: Request) -> int:
        return self.max_new_tokens or LOCAL_TOKENS * (1 + request.attempt)

    def _replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        prompter = Prompter(self.loaded.tokenizer, self.loaded.model.config.max_position_embeddings)
        owners: dict[Completion, Request] = {}
        for request in requests:
            seed = int(request.digest(request.attempt or None), 16)
            sampling = Sampling(max_new_tokens=self._most_tokens(request), temperature=request.temperature, seed=seed)
            try:
                owners[prompter.prepare(request.chat, sampling, thinking=False)[0]] = request
            except PromptTooLongError:
                words = f"the prompt does not fit its context of {prompter.context:,} tokens"
                yield request, Reply(failure=Failure("refused requests", words, "Take a larger --teacher"))
        for done in complete(self.loaded.model, list(owners), self.rows, self.cuda_graphs):
            if done.finish_reason == "length":
                yield owners[done], Reply(failure=cut_off(self._most_tokens(owners[done])))
            else:
                yield owners[done], Reply(done.reply.text) if done.reply.text.strip() else Reply(failure=EMPTY)


@contextmanager
def explained_out_of_memory(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MindlingError(
            f"The teacher, {name}, does not fit in memory. Take a smaller --teacher, pass --device cpu if it ran on a "
            "card, or run a quantized copy in a server such as Ollama and give its --teacher_url."
        ) from error
