"""What the row formats of all stages share: one mapping from keys to roles, and one idea of whose row it is."""

from copy import copy
from typing import Any, ClassVar, Generic, Self

from mindling.train.data.rows.examples import BadRowError, Record
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.unused import is_metadata
from mindling.train.options.columns import LOOSE_TEXT_NAMES, Columns, plain_name

KINDS = {"pretrain": "text for pretraining", "sft": "a chat", "dpo": "a preference pair"}
OTHER_STAGE = "; use train/"
TITLES = ("title", "标题")


class ByColumns(Generic[Record]):
    stage: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]
    """The roles that make a row of this kind."""
    columns = Columns()
    """A reader sets these, from `--columns`."""

    def with_columns(self, columns: Columns) -> Self:
        other = copy(self)
        vars(other)["columns"] = columns
        return other

    def parse(self, row: Any) -> Record:
        return self.parse_fields(Fields.of_row(row, self.columns))

    def parse_plain(self, row: Any) -> Record | None:
        """A short cut for the commonest row, in which no key can be left over. None for any other."""
        return None

    def parse_fields(self, fields: Fields) -> Record:
        """Take from `fields` what the record needs."""
        raise NotImplementedError

    def texts(self, record: Record) -> list[str]:
        raise NotImplementedError

    def prompt_texts(self, record: Record) -> list[str]:
        """What the model reads before its first reply, if the record has one."""
        return []

    def wrong_kind(self, fields: Fields) -> BadRowError:
        """All stages judge a row's kind alike, so the one that is named here never sends the row on."""
        if (stage := stage_for(fields)) in (None, self.stage):
            needed = " and ".join(map(repr, self.needs))
            if "response" in self.needs and stage is None and (asked := fields.keys_of("prompt")):
                needed = f"an answer to its {asked[0]!r}, and that is missing or empty"
            return BadRowError(f"the row is not {KINDS[self.stage]}: it needs {needed} ({fields.keys_found()})")
        return BadRowError(
            f"the row is {KINDS[stage]}, not {KINDS[self.stage]}{OTHER_STAGE}{stage}.py, or --stage {stage}"
        )


def stage_for(fields: Fields) -> str | None:
    if fields.keys_of("chosen") or fields.keys_of("rejected"):
        return "dpo"
    if fields.keys_of("messages") or is_tree(fields) or is_exchange(fields):
        return "sft"
    return "pretrain" if text_keys(fields) else None


def is_exchange(fields: Fields) -> bool:
    return bool((fields.keys_of("prompt") or fields.keys_of("input")) and reply_role(fields))


def is_tree(fields: Fields) -> bool:
    """Whether the row is a message with its replies inside it, as OpenAssistant's are."""
    return fields.has("replies") and fields.has("role", "from")


def reply_role(fields: Fields) -> str | None:
    """A short final answer is the reply only where there is no fuller one."""
    return next((role for role in ("response", "answer") if fields.keys_of(role)), None)


def text_keys(fields: Fields) -> list[str]:
    if (keys := fields.keys_of("text")) or fields.columns.text_key != "text":
        return keys
    loose = [key for key in fields.left if plain_name(key) in LOOSE_TEXT_NAMES][:1]
    others = [(key, value) for key, value in fields.left.items() if key not in loose and plain_name(key) not in TITLES]
    return [] if any(is_prose(value) and not is_metadata(key, value) for key, value in others) else loose


def is_prose(value: Any) -> bool:
    """More than a tag or a name."""
    return isinstance(value, str) and len(value) > 4 and (" " in value or not value.isascii())
