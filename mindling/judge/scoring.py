"""Measuring one model on one file, row by row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from mindling.console import Progress, say
from mindling.errors import MindlingError
from mindling.judge.answers import Answer, worst_of
from mindling.judge.statistics import STATISTICS, Estimate, Terms, answer_terms, estimate, measured, written
from mindling.model.completion import Completion, Prompter, PromptTooLongError, complete
from mindling.model.folder import LoadedModel
from mindling.model.gpt import GPT
from mindling.model.replies import Reply, ReplyReader
from mindling.model.sampling import Sampling
from mindling.text import counted
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import group_by_length, input_length
from mindling.train.data.rows.documents import pieces_of
from mindling.train.data.rows.examples import Tokens
from mindling.train.data.rows.formats import DataFile
from mindling.train.data.rows.minimal_pairs import MINIMAL_PAIRS, MinimalPair
from mindling.train.data.rows.preferences import Pair
from mindling.train.data.rows.prompts import before_last_reply
from mindling.train.data.rows.reader import PART_BYTES
from mindling.train.objectives.base import sum_by_row
from mindling.train.objectives.next_token import token_losses

ANSWERS_SHOWN = 3


@dataclass
class Scores:
    terms: dict[str, Terms] = field(default_factory=dict)
    """For each metric, a line for every good row of the file."""
    is_cut: list[bool] = field(default_factory=list)
    """Whether each row lost something to the length limit."""
    answers: list[Answer] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Of several files of one kind, as if they were one."""
        terms = {name: np.concatenate([each.terms[name] for each in parts]) for name in parts[0].terms}
        return cls(terms, [is_cut for each in parts for is_cut in each.is_cut])


@dataclass(frozen=True)
class Scorer:
    loaded: LoadedModel
    max_seq_len: int
    batch_size: int = 16
    answering: Sampling | None = None
    """With this, replies are generated too."""
    reference: GPT | None = None
    cuda_graphs: bool = False
    piece_bytes: int | None = None
    """Cut long documents into pieces that count as rows, so that even one book has an interval."""

    def score(self, file: DataFile) -> Scores:
        scores, found, blocks = Scores(), defaultdict[str, list[Terms]](list), file.reader.blocks
        with Progress(f"Measuring {file.name}", blocks.total_bytes) as progress:
            for records, size in self._parts(file):
                terms = self._likelihoods(file, records, scores)
                progress.advance(size / 2)
                if self.answering and file.stage in ("sft", "dpo"):
                    chats = [as_chat(record) for record in records]
                    terms |= self._answers(chats, self.answering, scores)
                progress.advance(size / 2)
                for name, part in terms.items():
                    found[name].append(part)
        scores.terms = {name: np.concatenate(parts) for name, parts in found.items()}
        if not found or (left_out := int(np.isnan(scores.terms["loss"][:, 0]).sum())) == len(scores.is_cut):
            raise MindlingError(
                f"No row of {file.name} has anything to measure within {self.max_seq_len} tokens. Raise --max_seq_len."
            )
        if cut := sum(scores.is_cut):
            say(
                f"{file.name} has {counted(cut, 'row')} longer than --max_seq_len: {left_out:,} left out, and the "
                "rest cut short. To measure them whole, raise --max_seq_len."
            )
        if unanswered := int(np.isnan(scores.terms.get("stopped", np.zeros((0, 1)))[:, 0]).sum()):
            say(f"{file.name}: {unanswered:,} questions do not fit the model's context, and were not asked.")
        return scores

    def _parts(self, file: DataFile) -> Iterator[tuple[list[Any], int]]:
        reader, bad_rows = file.reader, 0
        for ids in reader.blocks.cut(reader.blocks.in_order(), PART_BYTES // 4):
            rows = reader.read(ids)
            reader.report(rows.problems)
            reader.report_unused(rows.unused, rows.left_out)
            records, bad_rows = rows.records, bad_rows + len(rows.problems)
            if self.piece_bytes and file.stage == "pretrain":
                records = [piece for record in records for piece in pieces_of(record, self.piece_bytes)]
            if records:
                yield records, rows.size_bytes
        if bad_rows:
            say(f"{file.name}: {counted(bad_rows, 'bad row')} left out.")

    def _likelihoods(self, file: DataFile, records: list[Any], scores: Scores) -> dict[str, Terms]:
        """The loss of a pair is that of its chosen answer, or of its good sentence."""
        tokenizer = self.loaded.tokenizer
        sides = 2 if file.stage in ("dpo", MINIMAL_PAIRS) else 1
        encoded = [file.reader.format.encode([record], tokenizer, self.max_seq_len) for record in records]
        scores.is_cut += [bool(each.truncated or each.dropped) for each in encoded]
        owners = [row for row, each in enumerate(encoded) for _ in each.examples]
        sequences = [tokens for each in encoded for example in each.examples for tokens in example]

        def by_row(values: Sequence[float] | Terms) -> Terms:
            sums = np.zeros((len(records), sides))
            np.add.at(sums, owners, np.reshape(values, (-1, sides)))
            return np.where([[bool(each.examples)] for each in encoded], sums, np.nan)

        losses = by_row(self._losses(self.loaded.model, sequences))
        counts = by_row([tokens.trained.sum() for tokens in sequences])
        sizes = by_row([tokenizer.token_bytes[tokens.ids[tokens.trained]].sum() for tokens in sequences])
        by_token = np.column_stack([losses[:, 0], counts[:, 0]])
        terms = {
            "loss": by_token,
            "perplexity": by_token,
            "bits_per_byte": np.column_stack([losses[:, 0], sizes[:, 0]]),
        }
        if file.stage == MINIMAL_PAIRS:
            terms["pair_accuracy"] = _good_is_likelier(records, losses)
        elif file.stage == "dpo":
            # For each token, or the shorter answer would nearly always win.
            terms["preference_accuracy"] = _first_is_lower(losses / counts)
            if self.reference is not None:
                terms["reward_accuracy"] = _first_is_lower(losses - by_row(self._losses(self.reference, sequences)))
        return terms

    @torch.no_grad()
    def _losses(self, model: GPT, sequences: list[Tokens]) -> Terms:
        losses, lengths = np.zeros(len(sequences)), [input_length((tokens,)) for tokens in sequences]
        for group in group_by_length(lengths, self.batch_size, self.max_seq_len):
            batch = Batch.of([(sequences[index],) for index in group], self.max_seq_len).to(model.device)
            losses[group] = sum_by_row(token_losses(model, batch), batch).tolist()
        if not np.isfinite(losses).all():
            raise MindlingError(
                "The model's loss is not finite, so its weights are damaged. Use an earlier checkpoint."
            )
        return losses

    def _answers(self, chats: list[Chat], sampling: Sampling, scores: Scores) -> dict[str, Terms]:
        """Each chat is answered up to its last reply, which is the right one."""
        questions = [before_last_reply(chat) for chat in chats]
        blank = {name: [np.nan] * len(terms) for name, terms in answer_terms("a", "a", True).items()}
        rows = []
        completions = ask(self.loaded, questions, sampling, self.cuda_graphs)
        for chat, question, done in zip(chats, questions, completions, strict=True):
            if done is None:
                rows.append(blank)
                continue
            wanted = _as_read(body_of(chat.messages[len(question.messages)]), self.loaded.tokenizer).text
            rows.append(answer_terms(done.reply.text, wanted, done.finish_reason != "length"))
            scores.answers.append(Answer(last_words(question), wanted, done.reply.text))
        return {name: np.array([row[name] for row in rows], dtype=np.float64) for name in blank}


def as_json(scores: list[Scores]) -> dict[str, Any]:
    found, tokens = _estimates(scores)
    counts = {"tokens": tokens, "rows": found["loss"].rows}
    intervals = {name: each.interval for name, each in found.items()}
    return {name: each.value for name, each in found.items()} | counts | {"intervals": intervals}


def as_lines(title: str, scores: list[Scores]) -> Iterator[str]:
    found, tokens = _estimates(scores)
    yield f"{title}: {counted(found['loss'].rows, 'row')}, {counted(tokens, 'token')}"
    yield from (f"  {STATISTICS[name].label} {written(name, each)}" for name, each in found.items())
    for answer in worst_of(scores[0].answers, ANSWERS_SHOWN) if len(scores) == 1 else ():
        yield f"  > {answer.question[:200]!r}"
        yield f"      right  {answer.wanted[:200]!r}\n      model  {answer.reply[:200]!r}"


def _estimates(scores: list[Scores]) -> tuple[dict[str, Estimate], int]:
    """Over the rows of all these files together, with the number of tokens that were measured."""
    parts = {name: [each.terms[name] for each in scores if name in each.terms] for name in STATISTICS}
    found = {name: estimate(STATISTICS[name], np.concatenate(terms)) for name, terms in parts.items() if terms}
    tokens = sum(int(np.nansum(terms[:, 1])) for terms in parts["loss"])
    return {name: each for name, each in found.items() if each}, tokens


def ask(
    loaded: LoadedModel, prompts: Sequence[Chat | str], sampling: Sampling, cuda_graphs: bool = False
) -> list[Completion | None]:
    """None for a prompt that does not fit the context."""
    prompter = Prompter(loaded.tokenizer, loaded.model.config.max_position_embeddings)
    prepared: list[Completion | None] = []
    for prompt in prompts:
        try:
            prepared += prompter.prepare(prompt, sampling)
        except PromptTooLongError:
            prepared.append(None)
    with Progress("Answering", len(prompts)) as progress:
        for _ in complete(loaded.model, [each for each in prepared if each], cuda_graphs=cuda_graphs):
            progress.advance(1)
    return prepared


def as_chat(record: Chat | Pair) -> Chat:
    """Of a pair, the chosen side as far as its first own reply."""
    if isinstance(record, Chat):
        return record
    first = next(index for index, message in enumerate(record.chosen.messages) if message.trained)
    return replace(record.chosen, messages=record.chosen.messages[: first + 1])


def last_words(chat: Chat) -> str:
    return chat.messages[-1].content if chat.messages else ""


def usual_length(stages: list[dict[str, Any]]) -> int:
    return int((stages or [{}])[-1].get("max_seq_len", 512))


def _as_read(body: str, tokenizer: Tokenizer) -> Reply:
    """The right reply loses its thoughts, and has its calls spelled, just as a generated one does."""
    return ReplyReader(tokenizer, "").read_text(body, final=True)


def _good_is_likelier(pairs: list[MinimalPair], summed_losses: Terms) -> Terms:
    terms = _first_is_lower(summed_losses)
    # A few of BLiMP's pairs have the same sentence twice, and its standard score counts those as right.
    terms[np.array([pair.good == pair.bad for pair in pairs]) & measured(terms), 0] = 1
    return terms


def _first_is_lower(values: Terms) -> Terms:
    return np.where(
        np.isnan(values[:, :1]), np.nan, np.column_stack([values[:, 0] < values[:, 1], np.ones(len(values))])
    )
