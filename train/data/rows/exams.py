"""An exam's options go into its question, each after its letter, so that an answer such as `B` means something."""

import re
from contextlib import suppress
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, NamedTuple

from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.fields import Fields, as_text, decoded
from mindling.train.options.columns import FIRST_OPTION, Columns, plain_name

OPTION_KEY = re.compile(r"(?:(?:option|choice|opt?|选项)_?)?([a-j])(?:选项)?|(?:option|choice|选项)_?(\d)")
NUMBER = re.compile(r"\d{1,9}(\.0)?")
# `A. `, `(A) ` or `A、`
LABEL = r"[(（]?\b{}\s?[.．、:：)）]\s*"


class NumberedAnswer(NamedTuple):
    number: int
    options: int
    is_an_options_text: bool
    is_a_label: bool


def spell_out_options(fields: Fields) -> None:
    """Move the row's options into `fields.options`. An answer that is a position among them becomes its letter."""
    listed = _take_options(fields)
    for role in ("response", "answer") if fields.options else ():
        if NUMBER.fullmatch(str(answer := fields.peek(role))):
            fields.put(role, _answer(answer, fields, listed))


def numbered_answer(row: Fields) -> NumberedAnswer | None:
    """For an exam's row whose answer is a number. It takes nothing from `row`."""
    answer = next((found for role in ("response", "answer") if NUMBER.fullmatch(found := str(row.peek(role)))), None)
    if answer is None:
        return None
    with suppress(BadRowError):
        _take_options(copy := Fields(row.whole, row.columns))
        if options := copy.options:
            number = answer.removesuffix(".0")
            is_text = not {number, answer}.isdisjoint(options.values())
            return NumberedAnswer(int(number), len(options), is_text, number in options)
    return None


def _take_options(fields: Fields) -> Any:
    """Returns them as they were listed, if they have one key."""
    keys, listed = fields.keys_of("options"), None
    if len(keys) == 1:
        listed = fields.pop_all(*keys)[0]
        options = _labelled(keys[0], decoded(listed), fields.columns)
    else:
        options = dict(zip(ascii_uppercase, fields.pop_all(*keys), strict=False)) or _take_columns(fields)
    if options and "options" not in fields.columns.switched_off:
        fields.options = {label: as_text(option, "an option").strip() for label, option in options.items()}
    return listed


def with_options(question: str, options: dict[str, str]) -> str:
    """A question that lists its options itself stays as it is."""
    if all(re.search(LABEL.format(re.escape(label)) + re.escape(text), question) for label, text in options.items()):
        return question
    return "\n".join([question, *(f"{label}. {text}" for label, text in options.items())])


def _take_columns(fields: Fields) -> dict[str, Any]:
    """Options with a key each, such as `A` and `B`, or `option1` and `option2`."""
    keys = {label: key for key in fields.left if (label := _label_in(key)) and not fields.columns.names(key)}
    if len(keys) < 2 or not keys.keys() & {"B", "1"}:
        return {}
    return {label: fields.left.pop(keys[label]) for label in sorted(keys)}


@lru_cache(4096)
def _label_in(key: str) -> str | None:
    found = OPTION_KEY.fullmatch(plain_name(key))
    return (found[1] or found[2]).upper() if found else None


def _labelled(key: str, value: Any, columns: Columns) -> dict[str, Any]:
    if value in ("", [], {}):
        return {}
    if isinstance(value, str):
        parts = re.split(LABEL.format("([A-Ja-j])"), value.strip())
        if not parts[0] and "".join(parts[1::2]).upper() in ascii_uppercase:
            value = {label: text.rstrip(" ,;，；|\n") for label, text in zip(parts[1::2], parts[2::2], strict=True)}
        else:
            value = re.split(r"\s*[\n|]\s*", value.strip())
    elif isinstance(value, dict) and all(isinstance(value.get(name), list) for name in ("label", "text")):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))
    elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = {str(each.get("label", each.get("key"))): each.get("text", each.get("value")) for each in value}
    if isinstance(value, list) and len(value) <= len(ascii_uppercase):
        value = dict(zip(ascii_uppercase, value, strict=False))
        own = {label: re.match(LABEL.format(label), str(text)) for label, text in value.items()}
        if all(own.values()):
            value = {label: found.string[found.end() :] for label, found in own.items() if found}
    options = {label: text for label, text in value.items() if text is not None} if isinstance(value, dict) else {}
    if len(options) < 2 or any(len(label) > 2 or isinstance(text, dict | list) for label, text in options.items()):
        raise BadRowError(f"{key!r} is not a list of an exam's options; {columns.flag('options=')} leaves it out")
    return options


def _answer(answer: Any, fields: Fields, listed: Any) -> Any:
    """Unless its file shows how it counts, a number is an option's label or its text, or else a position from 0."""
    number, options, columns = str(answer).removesuffix(".0"), fields.options, fields.columns
    if columns.first_option is not None:
        if not 0 <= (position := int(number) - columns.first_option) < len(options):
            raise BadRowError(f"the answer names no option, if they count from {columns.first_option}")
        return list(options)[position]
    from_0, from_1 = (columns.flag(f"{FIRST_OPTION}={first}") for first in (0, 1))
    cure = f"pass {from_0} if 0 is the first option, or {from_1} if 1 is"
    if columns.is_first_option_unclear:
        raise BadRowError(f"the answers may count from 0 or from 1; {cure}")
    if number in options or (isinstance(answer, str) and isinstance(listed, list) and answer in listed):
        return answer
    by_text = [label for label, text in options.items() if text in (number, str(answer))]
    by_position = list(options)[int(number) :][:1] if isinstance(decoded(listed), list) else []
    if by_text and by_position in ([], by_text):
        return answer
    if by_position and not by_text:
        return by_position[0]
    if by_text:
        raise BadRowError(f"the answer may be an option's text or its position; give letters, or for positions {cure}")
    raise BadRowError("the answer is no option's text, nor a position from 0 in a list; give the answers as letters")
