"""The `--columns` that a refusal offers. Each has the row's own keys in it, and works as it is printed."""

from collections.abc import Sequence
from typing import Any

from mindling.train.data.rows.fields import Fields, leaves
from mindling.train.data.rows.unused import holds_sentences, is_metadata
from mindling.train.options.columns import Columns, plain_name

MOST_KEYS_DISMISSED = 8


def naming(fields: Fields, roles: Sequence[str]) -> str | None:
    """Give the roles that no key plays to the longest values, in the row's order. None if there are too few."""
    filled = {role: keys[0] for role in roles if (keys := fields.keys_of(role)) and fields.peek(role)}
    has_role = {key for keys in fields.by_role.values() for key in keys} if roles != ["text"] else set()
    sizes = {key: size for key, size in _sizes(fields.whole).items() if not fields.columns.ignores(key)}
    free = [key for key in sizes if key not in filled.values() and not fields.columns.names(key)]
    # A key with a usual name is the last resort, since its name says that it is something else.
    likeliest = sorted(free, key=lambda key: (key.partition(".")[0] in has_role, -sizes[key]))
    open_roles = [role for role in roles if role not in filled]
    chosen = [key for key in free if key in likeliest[: len(open_roles)]]
    if not open_roles or len(chosen) < len(open_roles):
        return None
    words = [f"{role}={key}" for role, key in zip(open_roles, chosen, strict=True)]
    if roles == ["text"]:  # Beside a chosen text, other keys need not be dismissed.
        return fields.columns.flag(*words)
    rest = [key for key in free if key not in chosen and key not in has_role]
    return fields.columns.flag(*words, *dismissing(_with_sentences(fields.whole, rest)))


def reaching_into(fields: Fields, role: str, key: str, value: Any) -> str | None:
    """Take the longest text of an object, or of the first in a list of objects."""
    if isinstance(value, list) and value:
        return reaching_into(fields, role, f"{key}.0", value[0])
    if not (sizes := _sizes({key: value})):
        return None
    longest = max(sizes, key=sizes.__getitem__)
    rest = [] if ".0" in key else _with_sentences({key: value}, [each for each in sizes if each != longest])
    return fields.columns.flag(f"{role}={longest}", *dismissing(rest))


def naming_content(message: Fields) -> str | None:
    """For a message whose words are under an unusual key."""
    sizes = _sizes({key: value for key, value in message.left.items() if isinstance(value, str)})
    if not sizes:
        return None
    longest = max(sizes, key=sizes.__getitem__)
    rest = _with_sentences(message.left, [key for key in sizes if key != longest])
    return message.columns.flag(f"text={longest}", *dismissing([message.path + key for key in rest]))


def naming_answer(row: dict[str, Any], columns: Columns) -> str:
    """The first of a sentence's two cures, if the row has a key with no role. The shortest is likeliest an answer."""
    has_role = {key for keys in Fields(row, columns).by_role.values() for key in keys}
    sizes = _sizes({key: value for key, value in row.items() if key not in has_role and not columns.names(key)})
    if not sizes:
        return ""
    shortest = min(sizes, key=sizes.__getitem__)
    rest = _with_sentences(row, [key for key in sizes if key != shortest])
    return f"pass {columns.flag(f'answer={shortest}', *dismissing(rest))} if that key holds the answer, or "


def dismissing(keys: Sequence[str]) -> list[str]:
    return [f"ignore={key}" for key in (keys if len(keys) <= MOST_KEYS_DISMISSED else "*")]


def _sizes(row: dict[str, Any]) -> dict[str, int]:
    """How much text each dotted key holds. A number has none, and so is chosen last."""
    sizes: dict[str, int] = {}
    for key, value in leaves("", row):
        if plain_name(key) and not is_metadata(key, value):
            sizes[key] = sizes.get(key, 0) + (len(value) if isinstance(value, str) else 0)
    return sizes


def _with_sentences(row: dict[str, Any], keys: list[str]) -> list[str]:
    return list(dict.fromkeys(key for key, value in leaves("", row) if key in keys and holds_sentences(key, value)))
