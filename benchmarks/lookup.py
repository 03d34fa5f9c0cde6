"""What a bot is worth on your FAQ: its right answers beside those of two lookups, which need no training."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import tyro
from transformers import AutoModel, AutoTokenizer

from benchmarks.corpus import hardware, print_table
from mindling.model.folder import load_model
from mindling.program import clear_errors
from mindling.train.answers.lookup import Lookup
from mindling.train.answers.marking import mark_model
from mindling.train.answers.questions import Question, is_right, questions_of
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import reader_of
from mindling.train.data.rows.held_out import read_whole
from mindling.train.options.data import DataOptions

TEXTS_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """A reply counts if it is the right answer, word for word. The files may have any layout that `sft` reads."""

    faq: str
    """The questions and answers to look in."""
    questions: str
    """Other wordings, each with its right answer. Those of real users say the most."""
    bots: tuple[str, ...] = ()
    """Tuned models to ask too."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """It knows English. For Chinese, take sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."""
    columns: tuple[str, ...] = ()
    """As for `sft`, such as prompt=Issue response=Solution."""


def read_questions(path: str, columns: tuple[str, ...]) -> list[Question]:
    options = DataOptions(columns=columns)
    return questions_of(read_whole(reader_of(open_inputs([path], options), Chats(), options)))


class Encoder:
    """Turns a text into a vector of length 1. Texts that mean much the same get vectors that are close."""

    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        sums = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            part = texts[start : start + TEXTS_AT_ONCE]
            batch = self.tokenizer(part, padding=True, truncation=True, return_tensors="pt")
            states = self.model(**batch).last_hidden_state  # (texts, tokens, hidden)
            sums.append((states * batch["attention_mask"][..., None]).sum(dim=1))
        return torch.nn.functional.normalize(torch.cat(sums))


def by_meaning(encode: Encoder, known: Sequence[Question], asked: Sequence[Question]) -> list[bool]:
    similarities = encode([each.text for each in asked]) @ encode([each.text for each in known]).T
    nearest = similarities.argmax(dim=1).tolist()
    return [is_right(known[at].answer, each.answers) for at, each in zip(nearest, asked, strict=True)]


def by_spelling(known: Sequence[Question], asked: Sequence[Question]) -> list[bool]:
    lookup = Lookup(known)
    return [is_right(lookup.answer(each.text), each.answers) for each in asked]


def by_bot(name: str, asked: Sequence[Question]) -> list[bool]:
    loaded = load_model(name, to_chat=True)
    return mark_model(loaded.model, loaded.tokenizer, asked)


def timed_row(name: str, answer: Callable[..., list[bool]], *inputs: object) -> list[str]:
    started = time.perf_counter()
    marks = answer(*inputs)
    seconds = time.perf_counter() - started
    share = sum(marks) / len(marks)
    margin = 1.96 * math.sqrt(share * (1 - share) / len(marks))
    return [name, f"{sum(marks)} of {len(marks)}", f"{share:.1%} ± {100 * margin:.1f}", f"{seconds:.1f}"]


def main(options: Options) -> None:
    known = read_questions(options.faq, options.columns)
    asked = read_questions(options.questions, options.columns)
    rows = [
        timed_row(f"A lookup by meaning, with {options.encoder}", by_meaning, Encoder(options.encoder), known, asked),
        timed_row("A lookup by spelling", by_spelling, known, asked),
        *(timed_row(bot, by_bot, bot, asked) for bot in options.bots),
    ]
    print(f"{len(known):,} known questions; {hardware()}\n")
    print_table(["Answers from", "Right", "Share, with its 95% interval", "Seconds"], rows)


if __name__ == "__main__":
    with clear_errors():
        main(tyro.cli(Options))
