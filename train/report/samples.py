"""What a model in training writes at each evaluation."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mindling.errors import MindlingError
from mindling.model.completion import Prompter, PromptTooLongError, complete
from mindling.model.generation import generate
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.batching.batches import Batch

# The seed is the same at every evaluation, so that a sample changes only because the model has.
SAMPLE = Sampling(max_new_tokens=40, temperature=0.5, seed=0)
CHOSEN_SAMPLE = Sampling(max_new_tokens=80, temperature=0.5, seed=0)


class Sample(NamedTuple):
    prompt: str
    reply: str

    def __str__(self) -> str:
        return f"{self.prompt[:80]!r} -> {self.reply!r}" if self.prompt else repr(self.reply)


def text_from_nothing(model: GPT, tokenizer: Tokenizer, held_out: list[Batch]) -> Sample:
    """A model that has read one long book has hardly seen the start token, so it begins as most held-out rows do."""
    firsts = Counter(int(tokens.ids[0]) for batch in held_out for tokens, *_ in batch.examples)
    first = max(firsts, key=firsts.__getitem__, default=tokenizer.start_id)
    return Sample("", tokenizer.decode(list(generate(model, [first], SAMPLE, tokenizer.stop_ids))))


def reply_to_a_question(model: GPT, tokenizer: Tokenizer, held_out: list[Batch]) -> Sample:
    """The question is the shortest of the held-out ones, or if there are none, of a few training rows."""
    prompts = [tokens.ids[: tokens.trained.argmax()] for batch in held_out for tokens, *_ in batch.examples]
    greeting = ChatFormat.of(tokenizer).prompt_ids([{"role": "user", "content": "Hello!"}])
    prompt = min(prompts, key=len).tolist() if prompts else greeting
    question = tokenizer.decode(prompt).rpartition("user\n")[2].rpartition("assistant\n")[0].strip()
    return Sample(question, tokenizer.decode(list(generate(model, prompt, SAMPLE, tokenizer.stop_ids))))


class ChosenSamples:
    """Those of `--sample_prompts`: replies from a chat model, and continuations from any other."""

    def __init__(self, model: GPT, tokenizer: Tokenizer, prompts: Sequence[str], as_chat: bool) -> None:
        self.model, self.prompts = model, [text.encode(errors="replace").decode() for text in prompts]
        self.prompter = Prompter(tokenizer, model.config.max_position_embeddings)
        self.asked = [Chat((Message("user", text),)) if as_chat else text for text in self.prompts]
        for prompt in self.asked:  # One that is too long is refused before the run, and not at each evaluation.
            try:
                self.prompter.prepare(prompt, CHOSEN_SAMPLE)
            except PromptTooLongError as error:
                raise MindlingError(f"One of --sample_prompts is too long. {error}") from None

    def __call__(self) -> list[Sample]:
        completions = [self.prompter.prepare(prompt, CHOSEN_SAMPLE)[0] for prompt in self.asked]
        list(complete(self.model, completions))
        return [Sample(text, each.reply.raw) for text, each in zip(self.prompts, completions, strict=True)]
