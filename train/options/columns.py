"""Which key of a row plays which role: one table of usual names, and what `--columns` adds to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

from mindling.console import shell_command
from mindling.errors import MindlingError

# Where a row has several names of one role, the first wins. Only those of `input` are all used.
USUAL_NAMES = {
    "text": "text 文本 正文",
    "system": "system system_prompt system_message meta_instruction 系统 系统提示 系统提示词",
    "passage": "passage story article paragraph body document background 文章 材料 段落 原文 短文 背景",
    "prompt": "instruction prompt question query problem user human 问题 问 提问 指令 提示词 用户 题目 题干 問題 "
    "instructions prompts questions queries patterns q",
    "input": "input inputs context 输入 上下文",
    "options": "options choices 选项",
    "reasoning": "reasoning_content reasoning thinking thought cot complex_cot think inner_thoughts "
    "思考 思考过程 推理过程",
    "response": "output completion response solution reply assistant target targets moss 回答 回复 答 输出 助手",
    "history": "history chat_history 历史 历史对话",
    "messages": "conversations messages conversation dialog dialogue chat turns 对话",
    "chosen": "chosen chosen_response response_chosen chosen_messages preferred_output 较好回答",
    "rejected": "rejected rejected_response response_rejected rejected_messages non_preferred_output 较差回答",
    "answer": "answer final_answer ground_truth correct_answer answerkey 答案 正确答案 标准答案 参考答案 "
    "answers responses outputs completions a",
    "tools": "tools functions",
    "label": "label kto_tag",
    "ignore": "",
}
# This takes no key, but the number by which an exam's answers name the first option.
FIRST_OPTION = "first_option"
# These head a table's column, but in JSON they may as well hold all the rows, as in {"questions": [...]}.
HEADERS_ONLY = "instructions prompts questions queries patterns q answers responses outputs completions a"
# These are the text only in a row that holds no other prose, since they also name one half of an exchange.
LOOSE_TEXT_NAMES = ("content", "raw_content", "document", "article", "body", "story", "code", "内容", "文章")
ROLES_IN_A_MESSAGE = ("system", "prompt", "input", "reasoning", "response")
MOST_LAYOUTS = 1000
Layout = tuple[dict[str, str], dict[str, list[str]]]


@lru_cache(4096)
def plain_name(key: str) -> str:
    """`System Prompt:` and `system_prompt` are one name."""
    return re.sub(r"[\s-]+", "_", key.strip().rstrip(":：").strip().lower())


@dataclass(frozen=True)
class Columns:
    given: tuple[tuple[str, str], ...] = ()
    """Each role and key of `--columns`. An empty key switches the role's usual names off."""
    text_key: str = "text"
    is_first_option_unclear: bool = False
    """Whether a file's answers may count from 0 as well as from 1."""
    keys_beside_passage: frozenset[str] = frozenset()
    """In a file whose questions have passages, the keys of such rows."""

    @classmethod
    def parse(cls, words: Sequence[str], text_key: str = "text") -> Self:
        for word in words:
            if word.lower().startswith(f"{FIRST_OPTION}="):
                if word.partition("=")[2] not in ("0", "1"):
                    raise MindlingError(f"--columns takes {FIRST_OPTION}=0 or {FIRST_OPTION}=1, not {word!r}.")
            elif "=" not in word or word.partition("=")[0].lower() not in USUAL_NAMES:
                raise MindlingError(f"--columns takes ROLE=KEY, not {word!r}. The roles are {', '.join(USUAL_NAMES)}.")
        return cls(tuple((role.lower(), key) for role, _, key in (word.partition("=") for word in words)), text_key)

    def flag(self, *more: str) -> str:
        """The whole `--columns` with more words, to be pasted. They replace what their roles had been given."""
        replaced = {word.partition("=")[0] for word in more} - {"ignore", "input"}
        return shell_command(
            ["--columns", *(f"{role}={key}" for role, key in self.given if role not in replaced), *more]
        )

    @cached_property
    def first_option(self) -> int | None:
        return next((int(number) for role, number in reversed(self.given) if role == FIRST_OPTION), None)

    @cached_property
    def keys_given(self) -> list[tuple[str, str]]:
        return [(role, key) for role, key in self.given if role != FIRST_OPTION]

    @cached_property
    def counts_columns(self) -> bool:
        """Whether columns are named by their numbers, as those of a table with no header are."""
        return any(key.isdigit() for _, key in self.keys_given)

    def names(self, key: str) -> bool:
        return plain_name(key) in self.taken

    def ignores(self, key: str) -> bool:
        """Whether the user has dismissed this dotted key, or an object around it."""
        return any(f"{plain_name(key)}.".startswith(f"{plain_name(name)}.") for name in self.named["ignore"])

    @cached_property
    def named(self) -> dict[str, list[str]]:
        """The keys that the user gave each role. `messages.KEY` is looked up in each message, as plain `KEY`."""
        lists = {*USUAL_NAMES["messages"].split(), *(plain_name(key) for role, key in self.given if role == "messages")}
        named: dict[str, list[str]] = {role: [] for role in USUAL_NAMES}
        for role, key in self.keys_given:
            outer, _, inner = key.rpartition(".")
            in_message = role in ROLES_IN_A_MESSAGE and plain_name(outer) in lists and not inner.isdigit()
            named[role] += [inner if in_message else key] if key else []
        return named

    @cached_property
    def taken(self) -> set[str]:
        return {plain_name(key) for keys in self.named.values() for key in keys}

    @cached_property
    def speakers(self) -> dict[str, str]:
        """In a message, what `--columns` gives may also be a speaker's name."""
        roles = {"system": "system", "prompt": "user", "response": "assistant"}
        return {plain_name(name): speaker for role, speaker in roles.items() for name in self.named[role]}

    @cached_property
    def usual(self) -> dict[str, list[str]]:
        """A key that the user has given to one role no longer plays another."""
        table = {role: names.split() for role, names in USUAL_NAMES.items()}
        table["text"] = table["text"] if self.text_key == "text" else [self.text_key]
        return {role: [name for name in names if name not in self.taken] for role, names in table.items()}

    @cached_property
    def _layouts(self) -> dict[tuple[str, ...], Layout]:
        return {}

    def layout(self, keys: tuple[str, ...]) -> Layout:
        """The spelling of each name among `keys`, and those of them that are each role's usual ones, best first.

        A file's rows mostly have the same keys, so this is worked out once.
        """
        if found := self._layouts.get(keys):
            return found
        # Of `Text` and `text`, the one that is spelled as in the table wins.
        spelling = {plain_name(key): key for key in keys} | {key: key for key in keys if key == plain_name(key)}
        by_role = {
            role: [
                name if name in keys else spelling[plain_name(name)] for name in names if plain_name(name) in spelling
            ]
            for role, names in self.usual.items()
        }
        # Beside an input and an output, `user` says who asked, and not what.
        if by_role["input"] and not spelling.keys() & {"assistant", "助手"}:
            by_role["prompt"] = [key for key in by_role["prompt"] if plain_name(key) not in ("user", "human", "用户")]
        # `A` is the answer to a `Q`, but beside a `B` it is an option.
        if "b" in spelling or "q" not in spelling:
            by_role["answer"] = [key for key in by_role["answer"] if plain_name(key) != "a"]
        found = spelling, {role: spelled for role, spelled in by_role.items() if spelled}
        if len(self._layouts) < MOST_LAYOUTS:
            self._layouts[keys] = found
        return found

    @cached_property
    def switched_off(self) -> set[str]:
        return {role for role, key in self.given if not key}

    @cached_property
    def paths(self) -> list[list[str]]:
        """The dotted keys, in their parts."""
        used = (key for role, keys in self.named.items() if role != "ignore" for key in keys)
        return [plain_name(key).split(".") for key in used if "." in key]

    @cached_property
    def headers(self) -> set[str]:
        """Every name that means something at the top of a row."""
        names = [name for table in (self.usual, self.named) for names in table.values() for name in names]
        return {*map(plain_name, names), *LOOSE_TEXT_NAMES, *(path[0] for path in self.paths)}

    @cached_property
    def known(self) -> set[str]:
        return self.headers - (set(HEADERS_ONLY.split()) - self.taken)

    @cached_property
    def chooses_text(self) -> bool:
        return bool(self.named["text"]) or self.text_key != "text"

    @cached_property
    def asks_for_chats(self) -> bool:
        return any(self.named[role] for role in ("messages", "prompt", "response"))
