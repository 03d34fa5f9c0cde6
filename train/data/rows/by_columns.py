"""What the row formats of all stages share: which stage a row is for, and why one is refused."""

import re
from copy import copy
from typing import Any, ClassVar, Generic, Self

from mindling.train.data.rows.cures import dismissing, naming
from mindling.train.data.rows.examples import BadRowError, Record
from mindling.train.data.rows.fields import Fields, leaves
from mindling.train.data.rows.markers import names_a_role
from mindling.train.data.rows.unused import UnusedKeys, holds_sentences, is_metadata
from mindling.train.options.columns import LOOSE_TEXT_NAMES, Columns, plain_name

KINDS = {"pretrain": "text for pretraining", "sft": "a chat", "dpo": "a preference pair"}
OTHER_STAGE = "; use train/"
TITLES = ("title", "headline", "标题")
SPEAKER_HINT = re.compile(
    r"(?i)\b(roles?|from|is_?(user|bot|self|send))$|speaker|sender|talker|participant|角色|说话|发言|发送"
)
OPTIONS_HINT = re.compile(r"(?i)\b((options?|choices?|distractors?|candidates?|endings?|选项)|ans(wer)?_?[a-e\d])\d?\b")
EXPORT_CURE = 'To turn such an export into chats, see "Exports from chat apps" in docs/chat.md'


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

    def read(self, row: Any, unused: UnusedKeys) -> Record:
        """Parse a row, and account for the keys that it leaves: labels are counted, and sentences are refused."""
        fields = Fields.of_row(row, self.columns)
        record = self.parse_fields(fields)
        if not (left := [(key, value) for key, value in fields.leftovers() if not is_metadata(key, value)]):
            return record
        # A copy of something that was used, such as the prompt, is no loss.
        used = "\n".join(["", *self.texts(record), ""])
        lost = [key for key, value in left if self.must_use(key, value) and value.strip() not in used]
        if lost:
            raise self._unused_sentences(fields, list(dict.fromkeys(lost)))
        unused.add({key: 1 for key, value in left if not (isinstance(value, str) and f"\n{value.strip()}\n" in used)})
        return record

    def must_use(self, key: str, value: Any) -> bool:
        """Sentences, and what may be an exam's options in an unknown layout, however short."""
        return holds_sentences(key, value) or (isinstance(value, str) and bool(OPTIONS_HINT.search(key)))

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
        stage, kind, found = stage_for(fields), KINDS[self.stage], fields.keys_found()
        if stage in (None, "pretrain") and (cause := self._unknown_chat(fields)):
            return BadRowError(cause)
        if stage and stage != self.stage:
            cure = f"; {self.columns.flag(*words)} trains on it here" if (words := self._as_own(fields)) else ""
            if (stage, self.stage) == ("pretrain", "sft"):
                cure += "; `mindling synthesize`, or [synthesize] in a plan, writes chats from documents"
            return BadRowError(
                f"the row is {KINDS[stage]}, not {kind} ({found}){OTHER_STAGE}{stage}.py, or --stage {stage}{cure}"
            )
        needed = " and ".join(map(repr, self.needs))
        if self.stage != "pretrain" and fields.options and (labels := fields.keys_of("label")):
            flag = self.columns.flag(f"answer={labels[0]}")
            return BadRowError(f"the row has an exam's options, but no 'answer'; {flag} uses its label as the answer")
        if self.stage == "sft" and (asked := fields.keys_of("prompt")):
            needed = f"an answer to its {asked[0]!r}, and that is missing or empty"
        whole = Fields(fields.whole, self.columns)
        cures = []
        if as_own := naming(whole, list(self.needs)):
            cures.append(f"{as_own} makes it readable")
        if self.stage == "pretrain" and (as_chat := naming(whole, ["prompt", "response"])):
            cures.append(f"{as_chat} reads it as a chat")
        lists = [key for key, value in whole.left.items() if isinstance(value, list) and value[1:]]
        if self.stage != "dpo" and len(whole.left) == len(lists) == 1 and isinstance(whole.left[lists[0]][0], str):
            cures.append(f"{self.columns.flag(f'messages={lists[0]}')} reads it as the turns of a chat")
        cure = f"; if these are the right keys, {', and '.join(cures)}" if cures else ""
        return BadRowError(f"the row is not {kind}: it needs {needed} ({found}){cure}")

    def _unknown_chat(self, fields: Fields) -> str | None:
        others = {key: value for key, value in fields.left.items() if key not in fields.keys_of("prompt")}
        for key, value in others.items():
            if isinstance(value, list) and value and names_a_role(value[0]):
                return f"the row's messages are under an unusual key; {self.columns.flag(f'messages={key}')} reads them"
        if speaker := next((key for key, _ in leaves("", others) if SPEAKER_HINT.search(key)), None):
            return (
                f"the row names a speaker in {speaker.rpartition('.')[2]!r}, but is not a whole chat in a known "
                f"layout; it may come from a chat app's export ({fields.keys_found()}). {EXPORT_CURE}"
            )
        return None

    def _as_own(self, fields: Fields) -> list[str]:
        """The `--columns` with which SFT takes a pair's better answer, and pretraining a chat's words."""
        stages = self.stage, stage_for(fields)
        if stages == ("sft", "dpo"):
            is_chat = fields.keys_of("messages") or is_exchange(fields)
            return [f"response={key}" for key in fields.keys_of("chosen")] or ["rejected="] * bool(is_chat)
        if stages == ("pretrain", "sft"):
            return [f"{role}={key}" for role in ("messages", "prompt") for key in fields.keys_of(role)][:1]
        return []

    def _unused_sentences(self, fields: Fields, keys: list[str]) -> BadRowError:
        def giving(role: str, *own: str) -> str:
            return self.columns.flag(*(f"{role}={key}" for key in (*own, *keys)))

        whole = Fields(fields.whole, self.columns)
        if self.stage == "pretrain" and (own := text_keys(whole)):
            cures = [f"{giving('text', *own)} trains on it too"]
        elif keys[1:] and all(map(OPTIONS_HINT.search, keys)):
            cures = [f"{giving('options')} takes it for an exam's options"]
        else:
            cures = [f"{giving('input')} puts it after the question"]
            if not whole.keys_of("passage") and not any("." in key for key in keys):
                cures.append(f"{giving('passage')} before it")
        return BadRowError(
            f"there is text under {', '.join(map(repr, keys[:8]))} that training would leave out. If it matters, "
            f"{', and '.join(cures)}. If not, {self.columns.flag(*dismissing(keys))} ignores it"
        )


def stage_for(fields: Fields) -> str | None:
    if fields.keys_of("chosen") or fields.keys_of("rejected"):
        return "dpo"
    if fields.keys_of("messages") or is_tree(fields) or is_exchange(fields):
        return "sft"
    return "pretrain" if text_keys(fields) else None


def is_exchange(fields: Fields) -> bool:
    return bool((fields.keys_of("prompt") or fields.keys_of("input")) and fields.keys_of(reply_role(fields)))


def is_tree(fields: Fields) -> bool:
    """Whether the row is a message with its replies inside it, as OpenAssistant's are."""
    return fields.has("replies") and fields.has("role", "from")


def reply_role(fields: Fields) -> str:
    """A short final answer is the reply only where there is no fuller one."""
    return "response" if fields.keys_of("response") else "answer"


def text_keys(fields: Fields) -> list[str]:
    """The keys that make the row a document. One message of a chat is none."""
    if fields.columns.chooses_text:
        return fields.keys_of("text")
    if keys := fields.keys_of("text"):
        return [] if names_a_role(fields.left) else keys
    loose = [key for key in fields.left if plain_name(key) in LOOSE_TEXT_NAMES][:1]
    for key, value in fields.left.items():
        is_prose = isinstance(value, str) and len(value) > 4 and (" " in value or not value.isascii())
        is_other_text = is_prose and key not in loose and plain_name(key) not in TITLES and not is_metadata(key, value)
        if is_other_text or SPEAKER_HINT.search(key):
            return []
    return loose
