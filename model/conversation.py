"""A conversation with a chat model: its history, and the part of it that fits the model's context."""

from collections.abc import Iterator, Sequence

from mindling.model.completion import Prompter
from mindling.model.generation import generate
from mindling.model.gpt import GPT
from mindling.model.replies import Reply
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.turns import Chat, Message, body_of


class Conversation:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, sampling: Sampling, system: str | None = None, tools: Sequence[str] = ()
    ) -> None:
        """Each of `tools` is the JSON that describes a function."""
        self.model, self.tokenizer, self.sampling, self.tools = model, tokenizer, sampling, tuple(tools)
        self.context = model.config.max_position_embeddings
        self.prompter = Prompter(tokenizer, self.context)
        self.format = self.prompter.format
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[dict[str, str]] = []
        self.thinking: bool | None = None
        self.cuda_graphs = False
        self.awaits_result = False
        """Whether the latest reply called one of the tools."""
        self.reply_tokens = 0
        """The length of the latest reply."""
        self.reply_limit = 0
        """How long it was allowed to be."""

    def reset(self) -> None:
        self.history.clear()
        self.awaits_result = False

    def reply(self, text: str) -> Iterator[str]:
        """Stream the reply to `text` as the model writes it, with any tags."""
        return (added.raw for added in self.respond(text) if added.raw)

    def respond(self, text: str, role: str = "user") -> Iterator[Reply]:
        """Stream the reply, sorted into its parts. One that is stopped early is remembered as far as it got."""
        asked = [*self.history, {"role": role, "content": text}]
        chat = Chat(tuple(Message(each["role"], each["content"]) for each in self.system + asked), self.tools)
        (completion,) = self.prompter.prepare(chat, self.sampling, thinking=self.thinking, truncate=True)
        request, reader, answer = completion.request, completion.reader, {"role": "assistant", "content": ""}
        self.history = [*asked[completion.dropped :], answer]
        self.reply_tokens, self.reply_limit = 0, request.sampling.max_new_tokens
        try:
            for token in generate(self.model, request.prompt, request.sampling, request.stop_ids, self.cuda_graphs):
                self.reply_tokens += 1
                added = reader.read([token])
                answer["content"] = reader.whole.raw
                yield added
            yield reader.read([], final=True)
        finally:
            self.awaits_result = bool(self.tools and reader.whole.calls)
            # A model with a thinking switch is not shown its earlier thoughts.
            answer["content"] = body_of(reader.whole.without_thoughts()) if self.format.switch else reader.whole.raw
