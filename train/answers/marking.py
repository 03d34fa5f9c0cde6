"""Asking a model questions, and marking its likeliest replies."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from mindling.model.completion import Completion, Prompter, PromptTooLongError
from mindling.model.generation import USUAL_ROWS
from mindling.model.generator import Generator, rows_that_fit
from mindling.model.gpt import GPT
from mindling.model.replies import Reply, ReplyReader
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.answers.questions import Question, is_right


@dataclass
class Attempt:
    completion: Completion
    answers: list[Reply]
    """The right ones, sorted into words, thoughts and calls just as a generated reply is."""

    def has_gone_wrong(self, thoughts_count: bool) -> bool:
        reply = self.completion.reply
        answers = [each for each in self.answers if _begins(each.content, reply.content)]
        if thoughts_count:
            answers = [each for each in answers if _begins(each.reasoning, reply.reasoning)]
        return not answers

    @property
    def is_right(self) -> bool:
        """A reply that has the right words and then does not end is of no use."""
        has_ended = self.completion.request.finish == "stop"
        return has_ended and is_right(self.completion.reply.text, (each.text for each in self.answers))


def mark_model(
    model: GPT,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    seconds: float = math.inf,
    thoughts_count: bool = False,
) -> list[bool]:
    """Whether each reply is right, for as many of the first questions as the model answers in time.

    A reply is stopped at its first wrong word, so long answers take time only if the model knows them.
    """
    deadline = time.monotonic() + seconds
    prompter = Prompter(tokenizer, model.config.max_position_embeddings)
    attempts = [_prepare(prompter, question) for question in questions]
    by_request = {attempt.completion.request: attempt for attempt in attempts if attempt}
    if by_request:
        capacity = max(len(each.prompt) + each.sampling.max_new_tokens for each in by_request)
        generator = Generator(model, rows_that_fit(model, capacity, min(USUAL_ROWS, len(by_request))), capacity)
        for request in by_request:
            generator.add(request)
        while generator.is_busy and time.monotonic() < deadline:
            for request in generator.step():
                by_request[request].completion.read()
                if by_request[request].has_gone_wrong(thoughts_count):
                    request.cancel()
    answered = takewhile(lambda each: each is None or each.completion.request.finish, attempts)
    return [each is not None and each.is_right for each in answered]


def _prepare(prompter: Prompter, question: Question) -> Attempt | None:
    """None if the question is too long for the model."""
    tokenizer, answers = prompter.tokenizer, set(question.answers)
    longest = max(len(tokenizer.encode(answer)) for answer in answers)
    sampling = Sampling(temperature=0, max_new_tokens=longest * 3 // 2 + 8)
    # A model with a thinking switch is asked as it was taught.
    thinking = True if question.answer.startswith("<think>") else None
    try:
        (completion,) = prompter.prepare(question.chat, sampling, thinking=thinking)
    except PromptTooLongError:
        return None
    return Attempt(completion, [ReplyReader(tokenizer, "").read_text(answer, final=True) for answer in answers])


def _begins(text: str, beginning: str) -> bool:
    return "".join(text.split()).startswith("".join(beginning.split()))
