"""Taking a row apart by roles. What no role takes is left over, and can then be named."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from mindling.train.data.rows.examples import BadRowError, json_type, require_text
from mindling.train.data.rows.markers import turns_in
from mindling.train.options.columns import Columns, plain_name

# An id, an address or a file's name, which stands for a passage without being one.
NAME_OF_A_TEXT = re.compile(r"[!-~]*|.{,100}\.(pdf|docx?|txt|md|html?)")


class Taken(NamedTuple):
    key: str
    value: Any


class Fields:
    """One object in a row. A null counts as absent, since Parquet gives every row the keys of all rows."""

    def __init__(self, value: dict[str, Any], columns: Columns, path: str = "", opened: "list[Fields] | None" = None):
        self.whole, self.columns, self.path = value, columns, path
        self.left = {key: item for key, item in value.items() if item is not None}
        if columns.named["ignore"]:
            self.left = {key: item for key, item in self.left.items() if not columns.ignores(path + key)}
        self.spelling, self.by_role = columns.layout(tuple(self.left))
        self.children: dict[str, Self] = {}
        self.opened: list[Fields] = [] if opened is None else opened
        """All the objects of this row that have been looked into."""
        self.opened.append(self)
        self.options: dict[str, str] = {}
        """An exam's options by their letters, once they have been taken."""

    @classmethod
    def of_row(cls, row: Any, columns: Columns) -> Self:
        """A bare list is a conversation, and a bare string a text."""
        if isinstance(row, list):
            row = {"messages": row}
        elif isinstance(row, str):
            row = {columns.text_key: row}
        if not isinstance(row, dict):
            raise BadRowError(f"the row is {json_type(row)}, not an object")
        return cls(row, columns)

    def inside(self, key: str, value: Any, name: str) -> Self:
        """The object `value`, which was found under `key`."""
        if not isinstance(value, dict):
            raise BadRowError(f"{name} is {json_type(value)}, not an object")
        return type(self)(value, self.columns, f"{self.path}{key}.", self.opened)

    def named_keys(self, role: str) -> list[str]:
        return [key for key in self.columns.named[role] if self._find(key)]

    def keys_of(self, role: str) -> list[str]:
        """The keys that play a role here: those of `--columns`, or else the first usual one that is filled."""
        if role not in self.by_role and not self.columns.named[role]:
            return []
        named, usual = self.named_keys(role), [key for key in self.by_role.get(role, ()) if self._suits(role, key)]
        if role in self.columns.switched_off:
            self.pop_all(*usual)
            return named
        if role == "input":
            return usual + named
        return named or [key for key in usual if self.left[key] not in ("", [])][:1] or usual[:1]

    def peek(self, role: str) -> Any:
        found = self._find(keys[0]) if (keys := self.keys_of(role)) else None
        return found[0].left[found[1]] if found else None

    def put(self, role: str, value: Any) -> None:
        if found := self._find(self.keys_of(role)[0]):
            found[0].left[found[1]] = value

    def take(self, role: str) -> Taken | None:
        """Several keys for one role become one text, a line for each."""
        if not (keys := self.keys_of(role)):
            return None
        found = [taken for key in keys if (taken := self.pop(key))]
        if len(found) > 1:
            return Taken(found[0].key, "\n".join(filter(None, (as_text(value, repr(key)) for key, value in found))))
        return found[0] if found else None

    def take_text(self, role: str) -> str:
        taken = self.take(role)
        return as_text(taken.value, repr(taken.key)) if taken else ""

    def has(self, *keys: str) -> bool:
        return any(self._spelled(key) is not None for key in keys)

    def pop(self, *keys: str) -> Taken | None:
        """The first of these keys that is there."""
        for key in keys:
            if found := self._find(key):
                owner, spelled = found
                return Taken(owner.path.removeprefix(self.path) + spelled, owner.left.pop(spelled))
        return None

    def pop_all(self, *keys: str) -> list[Any]:
        return [taken.value for key in keys if (taken := self.pop(key))]

    def leftovers(self) -> Iterator[tuple[str, Any]]:
        """Every value in the row that nothing has taken and the user has not dismissed, under its dotted key."""
        for fields in self.opened if "*" not in self.columns.named["ignore"] else ():
            for key, value in fields.left.items():
                yield from (leaf for leaf in leaves(fields.path + key, value) if not self.columns.ignores(leaf[0]))

    def keys_taken(self) -> str:
        return ", ".join(
            repr(key) for key, value in self.whole.items() if value not in (None, "", []) and key not in self.left
        )

    def keys_found(self) -> str:
        return "keys found: " + (", ".join(repr(key[:40]) for key in list(self.whole)[:20]) or "none")

    def _suits(self, role: str, key: str) -> bool:
        """A usual name may mean something else, as in `"turns": 3` or `"tools": "a hammer"`. It is then left over."""
        if (value := self.left.get(key)) is None:
            return False
        if role in ("chosen", "rejected"):
            return not isinstance(value, bool)
        if role == "passage":
            texts = value if isinstance(value, list) else [value]
            return all(isinstance(text, str) for text in texts) and not NAME_OF_A_TEXT.fullmatch(" ".join(texts))
        if role == "messages" and isinstance(value, dict):  # One exchange, and not an app's record of a chat.
            return not any(isinstance(item, list) for item in value.values())
        if role not in ("messages", "history", "tools") or isinstance(value, list | dict) or key == "messages":
            return True
        return isinstance(value, str) and bool(value.lstrip()[:1] in "[{" or turns_in(value))

    def _spelled(self, key: str) -> str | None:
        spelled = key if key in self.left else self.spelling.get(plain_name(key))
        return spelled if spelled in self.left else None

    def _find(self, key: str) -> tuple[Self, str] | None:
        """The object that holds a dotted key, and the key's spelling there."""
        if (spelled := self._spelled(key)) is not None:
            return self, spelled
        outer, dot, inner = key.partition(".")
        if dot and (spelled := self._spelled(outer)) is not None and isinstance(self.left[spelled], dict | list):
            value = self.left.pop(spelled)
            if isinstance(value, dict):
                self.children[plain_name(outer)] = self.inside(spelled, value, repr(spelled))
            else:  # To choose from a list by position is to dismiss the rest, so this does not count as opened.
                by_position = {str(index): item for index, item in enumerate(value)}
                self.children[plain_name(outer)] = type(self)(by_position, self.columns, f"{self.path}{spelled}.")
        child = self.children.get(plain_name(outer)) if dot else None
        return child._find(inner) if child else None


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The elements of a list share its key. A list of numbers, which may be very long, counts as its first."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from leaves(f"{key}.{inner}" if key else inner, item)
    elif isinstance(value, list):
        for item in value[:1] if value and isinstance(value[0], int | float) else value:
            yield from leaves(key, item)
    elif value is not None and value != "":
        yield key, value


def spread(value: Any, paths: list[list[str]]) -> list[Any]:
    """A dotted key that passes through a list makes a row of each element. Lists side by side go in step."""
    if isinstance(value, list) and value and any(not path[0].isdigit() for path in paths):
        return [each for item in value for each in spread(item, paths)]
    if not isinstance(value, dict) or not paths:
        return [value]
    parts = {
        key: spread(item, below)
        for key, item in value.items()
        if (below := [path[1:] for path in paths if path[1:] and path[0] == plain_name(key)])
    }
    count = max(map(len, parts.values()), default=1)
    if any(len(items) not in (1, count) for items in parts.values()):
        raise BadRowError(f"--columns reaches into lists of different lengths ({', '.join(map(repr, parts))})")
    return [value | {key: items[index % len(items)] for key, items in parts.items()} for index in range(count)]


def decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it, which is what pandas saves."""
    if isinstance(value, str) and re.match(r"""\s*[\[{]\s*[\[\]{}("'\d-]""", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas between an array's objects. JSON then turns tuples into lists.
            return json.loads(json.dumps(ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", value.strip()))))
    return value


def as_text(value: Any, name: str) -> str:
    """A list of texts has a line for each. A number or an object is written as JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    return require_text(value, name) if isinstance(value, str) else json_text(value, name)


def json_text(value: Any, name: str) -> str:
    try:
        return require_text(json.dumps(value, ensure_ascii=False), name)
    except (TypeError, ValueError, RecursionError):
        raise BadRowError(f"{name} cannot be written as JSON") from None
