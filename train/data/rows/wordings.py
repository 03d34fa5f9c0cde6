"""A row with a list of questions stands for several chats, as each intent of a chatbot tutorial's file does."""

from typing import Any

from mindling.train.data.rows.examples import BadRowError, LeftOutError
from mindling.train.data.rows.fields import Fields
from mindling.train.options.columns import Columns, plain_name

# Under other usual names, such as `prompt`, a list may as well be the lines of one question.
LISTS_OF_QUESTIONS = ("patterns", "questions", "queries")


def one_row_for_each_wording(row: Any, columns: Columns) -> list[Any]:
    if not isinstance(row, dict) or not any(map(_is_a_list_of_texts, row.values())):
        return [row]
    fields = Fields(row, columns)
    asks = next(iter(fields.keys_of("prompt")), "")
    asks = fields.spelling.get(plain_name(asks), asks)
    if not _is_a_list_of_texts(row.get(asks)) or not (plain_name(asks) in LISTS_OF_QUESTIONS or columns.names(asks)):
        return [row]
    answers = next(iter(fields.keys_of("response") or fields.keys_of("answer")), "")
    answers = fields.spelling.get(plain_name(answers), answers)
    questions, replies = row[asks], row.get(answers)
    if not any(map(str.strip, questions)):
        raise LeftOutError(f"without any {asks}, as a fallback intent is")

    is_an_intent = plain_name(asks) == "patterns"
    if is_an_intent and not columns.names("context"):
        # There it names a state of the tutorial's program, and is no part of the question.
        row = {"context (a state)" if key == "context" else key: value for key, value in row.items()}
    if not (isinstance(replies, list) and _is_a_list_of_texts(replies) and replies[1:]):
        return [row | {asks: question} for question in questions if question.strip()]
    if is_an_intent:
        # One answer to all the wordings is what a small model can learn. The added key names what is not used.
        first = {answers: replies[0], f"{answers} (after the first)": True}
        return [row | first | {asks: question} for question in questions if question.strip()]
    if len(replies) != len(questions):
        raise BadRowError(
            f"{asks!r} and {answers!r} are lists of different lengths; if all are wordings of one question, "
            f"{columns.flag(f'response={answers}.0')} gives each the first answer"
        )
    return [row | {asks: question, answers: reply} for question, reply in zip(questions, replies, strict=True)]


def _is_a_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
