"""The keys that training does not use. Metadata is passed over, labels are named, and sentences must not be lost."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from mindling.train.options.columns import plain_name

MOST_KEYS, KEYS_SHOWN, LONGEST_LABEL = 200, 12, 200
METADATA_NAME = re.compile(
    r"(.*_)?(ids?|uuid|uid|idx|index|url|uri|link|date|time|timestamp|created|updated|hash|md5|sha\d*)|.*_at"
    r"|no\.?|#|unnamed:_\d+|__index_level_\d+__|lang|language|licen[sc]e|source|split|version|written_by"
    r"|编号|序号|日期|时间|链接|网址"
)
METADATA_VALUE = re.compile(
    r"https?://\S+|\d{4}[-/年]\d\d?[-/月]\d\d?日?([T ][\d:.+Z-]+)?|[0-9a-f]{8}-?([0-9a-f]{4}-?){3}[0-9a-f]{12,}"
)
LABEL_NAME = re.compile(
    r"(.*[._])?((sub_?)?categor(y|ies)|topics?|subject|tags?|keywords|type|licen[sc]e|authors?|file_?(name|path)?|path)"
    r"|(.*[._])?source|分类|类别|标签|主题|来源|作者"
)
METADATA_OBJECTS = ("meta", "metadata", "extra_info")
# Scripts that put no spaces between words: Thai, Japanese and Chinese.
UNSPACED, CHARACTERS_IN_A_WORD = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]"), 3
WORD = re.compile(r"[^\W\d_]\S*")


class UnusedKeys(Counter[str]):
    """In how many rows each key is unused."""

    def add(self, other: Mapping[str, int]) -> None:
        for key, rows in other.items():
            if key in self or len(self) < MOST_KEYS:  # The keys may themselves be data.
                self[key] += rows

    def lines(self, counted: bool = False) -> Iterator[str]:
        for key, rows in list(self.items())[:KEYS_SHOWN]:
            yield f"Not used   the key {key[:80]!r}" + (f" (rows: {rows:,})" if counted else "")
        if (more := len(self) - KEYS_SHOWN) > 0:
            yield f"Not used   {more} more key{'s' * (more > 1)}; `mindling inspect --json` lists them"


def holds_sentences(key: str, value: Any) -> bool:
    """Two words that end as a sentence does, or any six, unless their key says that they are a category or such."""
    if not isinstance(value, str) or plain_name(key.partition(".")[0]) in METADATA_OBJECTS:
        return False
    spaced, characters = UNSPACED.subn(" ", value[:1000])
    words = len(WORD.findall(spaced)) + characters / CHARACTERS_IN_A_WORD
    if value.rstrip().endswith(tuple(".?!。？！")):
        return words > 1
    return words >= 6 and (len(value) > LONGEST_LABEL or not LABEL_NAME.fullmatch(plain_name(key)))


def is_metadata(key: str, value: Any) -> bool:
    """An id, an address or a date. A sentence never is, whatever its key is called."""
    if not isinstance(value, str):
        return _has_metadata_name(key)
    is_short = len(value) <= 100 and value.isascii() and value.count(" ") <= 2
    is_tag = is_short and _has_metadata_name(key) and not (" " in value and value.endswith((".", "?", "!")))
    return is_tag or bool(METADATA_VALUE.fullmatch(value))


@lru_cache(4096)
def _has_metadata_name(key: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.rpartition(".")[2])
    return not name or bool(METADATA_NAME.fullmatch(plain_name(name)))
