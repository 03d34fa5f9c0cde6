"""The folder that the chats are written to. Nothing in it that the user has made or edited is overwritten."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write, entries, read_json, remove, set_aside, write_json
from mindling.synthesize.sources import Fact

TRAINING, VALIDATION = "train.jsonl", "validation.jsonl"
# Hidden, so that it is not read as data. The summary is written last.
OWN = ".teacher"
REPLIES, SUMMARY = f"{OWN}/replies.jsonl", f"{OWN}/summary.json"


def check_folder(folder: Path, data_path: Sequence[str]) -> None:
    for name in data_path:
        if folder.resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise MindlingError(f"--out_dir lies inside {name}, and would be read as data. Put it elsewhere.")
        if Path(name).expanduser().resolve().is_relative_to(folder.resolve()):
            raise MindlingError(f"{name} lies inside --out_dir, which is only for what is written. Give another.")
    if folder.is_file() or (folder.is_dir() and not (folder / OWN).is_dir() and entries(folder) - {".lock"}):
        raise MindlingError(f"{folder} holds files that `mindling synthesize` did not write. Give another --out_dir.")


def write_rows(folder: Path, training: list[Fact], held_out: list[Fact], teacher: str, summary: dict[str, Any]) -> None:
    written = read_json(folder / SUMMARY)["digests"] if (folder / SUMMARY).is_file() else {}
    digests = {}
    for name, rows in {TRAINING: training, VALIDATION: held_out}.items():
        # A fact's wordings must lie apart, or they would come in one batch. This order survives an added file.
        lines = (json.dumps(_row(each, teacher), ensure_ascii=False).encode(errors="backslashreplace") for each in rows)
        content = b"".join(line + b"\n" for line in sorted(lines, key=xxhash.xxh3_64_intdigest))
        digests[name], path = xxhash.xxh3_64_hexdigest(content), folder / name
        if path.exists() and xxhash.xxh3_64_hexdigest(path.read_bytes()) not in (written.get(name), digests[name]):
            say(f"{path} has been edited, and is now {set_aside(path, folder / OWN / 'edited' / name)}.")
        if not rows:
            remove(path)
            continue
        with atomic_write(path) as aside:
            aside.write_bytes(content)
    with atomic_write(folder / SUMMARY) as aside:
        write_json(aside, summary | {"digests": digests})


def _row(fact: Fact, teacher: str) -> dict[str, Any]:
    turns = {"system": fact.system, "user": fact.question, "assistant": fact.answer}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    return {"messages": messages, "source": fact.source} | ({"written_by": teacher} if fact.is_teachers else {})
