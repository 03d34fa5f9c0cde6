"""Which files of a folder are data, judging by their names, and which split each belongs to."""

import re
from collections.abc import Sequence
from pathlib import PurePath

PACKED_SUFFIXES = {".gz", ".zst", ".bz2", ".xz"}
ROW_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".xlsx"}
MARKUP_SUFFIXES = {".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex"}
TEXT_SUFFIXES = {".txt", ".text", ""}
# `datasets` writes these beside the data.
METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
BOILERPLATE = re.compile(r"(?i:licen[sc]e|copying|makefile|dockerfile|modelfile)|NOTICE|LICEN[SC]E[-_].*")
SPLIT_WORDS = {
    "train": {"train", "training", "训练集"},
    "validation": {"validation", "valid", "val", "dev", "eval", "验证集"},
    "test": {"test", "测试集"},
}
HIDDEN = "hidden"


def suffix_of(name: str | PurePath) -> str:
    """In lower case, and inside any compression. The number in `chapter.12` is no suffix."""
    path = PurePath(name)
    while path.suffix.lower() in PACKED_SUFFIXES:
        path = path.with_suffix("")
    return "" if path.suffix[1:].isdigit() else path.suffix.lower()


def reasons_to_skip(names: Sequence[PurePath], any_suffix: bool = False) -> dict[PurePath, str]:
    """`names` are relative to their folder. A glob has chosen the kinds of file itself, and so takes `any_suffix`."""
    suffixes = {name: suffix_of(name) for name in names}
    articles = sum(suffix in MARKUP_SUFFIXES and not _is_readme(name) for name, suffix in suffixes.items())
    holds_rows = sum(suffix in ROW_SUFFIXES for suffix in suffixes.values()) >= max(articles, 1)
    saved_sets = {name.parent for name in names if name.name == "dataset_info.json"}

    def reason(name: PurePath, suffix: str) -> str | None:
        if not any_suffix and any(part.startswith(".") for part in name.parts):
            return HIDDEN
        if name.name in METADATA_NAMES or (name.parent in saved_sets and re.match(r"state\.json|cache-", name.name)):
            return "kept by `datasets` beside the data"
        if name.name.startswith("~$"):
            return "Office's note that a file is open"
        if suffix not in ROW_SUFFIXES and BOILERPLATE.fullmatch(name.name.partition(".")[0]):
            return "a licence, or the like"
        if holds_rows and suffix not in ROW_SUFFIXES and _is_readme(name):
            return "a description of the data"
        if not any_suffix and suffix not in ROW_SUFFIXES | MARKUP_SUFFIXES | TEXT_SUFFIXES:
            return f"{suffix} is not a usual kind of data (if it is text, a glob such as '**/*{suffix}' reads it)"
        return None

    return {name: found for name, suffix in suffixes.items() if (found := reason(name, suffix))}


def _is_readme(name: PurePath) -> bool:
    return name.name.lower().startswith("readme")


def splits_of(names: Sequence[PurePath]) -> dict[PurePath, str]:
    """The files of a validation or test split. With no `train` beside it, only a plain name such as `test.csv` is."""
    found = {name: _split(name) for name in names}
    if not all(split or _is_readme(name) for name, split in found.items()):
        # Among other notes or code, `dev/setup.md` and `core_eval.py` are just names.
        found = {name: split for name, split in found.items() if suffix_of(name) in ROW_SUFFIXES | TEXT_SUFFIXES}
    if "train" not in found.values():
        plain = re.compile(r"[a-z\u4e00-\u9fff]+(-\d+-of-\d+)?")
        found = {
            name: split
            for name, split in found.items()
            if split and suffix_of(name) in ROW_SUFFIXES and plain.fullmatch(name.name.lower().partition(".")[0])
        }
    return {name: split for name, split in found.items() if split and split != "train"}


def _split(name: PurePath) -> str | None:
    """A folder's name counts before the file's. A title, such as `unit-test.md` or `The Test.txt`, does not count."""
    is_title = suffix_of(name) in MARKUP_SUFFIXES or (" " in name.name and suffix_of(name) not in ROW_SUFFIXES)
    own = set() if is_title else set(re.findall(r"[a-z]+|..集", name.name.lower()))
    for words in ({part.lower() for part in name.parts[:-1]}, own):
        if split := next((split for split, known in SPLIT_WORDS.items() if words & known), None):
            return split
    return None
