"""Fetching data from the Hub or from ModelScope into their caches, since training reads out of order."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import unquote

import huggingface_hub
import xxhash
from filelock import FileLock
from fsspec.utils import glob_translate

from mindling import hubs
from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write, read_json, write_json
from mindling.text import counted
from mindling.train.data.convert.cache import cache_folder
from mindling.train.data.convert.kinds import DATA_SUFFIXES, suffix_of

LARGE_DOWNLOAD_BYTES = 10**9
ADDRESS = re.compile(rf"(hf|ms)://(?:(dataset|model|space)s/)?({hubs.HUB_ID})(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


def as_hub_path(pattern: str) -> str | None:
    """`data/typo.jsonl` looks like a data set's id too, but a mistyped path should not reach the network."""
    if pattern.startswith(("hf://", hubs.MODELSCOPE)):
        return pattern
    is_file_name = suffix_of(pattern) in DATA_SUFFIXES - {""}
    if re.fullmatch(hubs.HUB_ID, pattern) and not (is_file_name or Path(pattern).parent.is_dir()):
        return f"hf://datasets/{pattern}"
    return None


class HubFiles:
    """The files that an hf:// or ms:// path names. With no network, the cache serves if it holds them all."""

    def __init__(self, pattern: str, is_resumed: bool = False) -> None:
        """A resumed run knows its data by content, and so needs no list of files to tell that it is whole."""
        if not (match := ADDRESS.fullmatch(pattern)):
            raise MindlingError(f"{pattern} is not of the form hf://datasets/USER/NAME/FILE or ms://USER/NAME/FILE.")
        scheme, kind, repo_id, revision, inside = match.groups()
        self.pattern, self.path, self.is_glob = pattern, (inside or "").rstrip("/"), glob.has_magic(inside or "")
        self.repository = (_Hub if scheme == "hf" else _ModelScope)(repo_id, kind, revision and unquote(revision))
        key = xxhash.xxh3_64_hexdigest(ascii((scheme, kind, repo_id, revision)).encode())
        self.listing_file = cache_folder() / "listings" / f"{key}.json"
        """The repository's files, as the server last listed them."""
        self.cache: Path | None = None
        """Where the files are, if the server could not be reached."""
        with self._explained():
            sizes = self._list(is_resumed)
        self.is_one_file = self.path in sizes
        self.is_glob &= not self.is_one_file
        top = "" if self.is_glob or self.is_one_file else self.path
        wanted = re.compile(
            glob_translate(self.path) if self.is_glob else re.escape(self.path) + ("(/.*)?" if self.path else ".*")
        )
        self.files: dict[PurePath, tuple[str, int]] = {
            PurePosixPath(name).relative_to(top): (name, sizes[name])
            for name in sorted(sizes)
            if wanted.fullmatch(name)
        }
        if not self.files:
            where = "in the cache, and the server cannot be reached" if self.cache else "in its repository"
            raise MindlingError(f"{pattern} matches no file {where}. Check the file's name.")

    def fetch(self, names: list[PurePath]) -> list[Path]:
        if self.cache:
            paths = [self.cache / self.files[name][0] for name in names]
            if missing := [path.name for path in paths if not path.is_file()]:
                raise MindlingError(
                    f"{self.pattern} cannot be reached, and {len(missing):,} of its {counted(len(paths), 'file')} "
                    f"never reached the cache, such as {missing[0]}. {self._offline_cure}"
                )
            return paths
        if (size := sum(self.files[name][1] for name in names)) > LARGE_DOWNLOAD_BYTES and len(names) > 1:
            say(f"{self.pattern} is {size / 1e9:.1f} GB. For a part of it, name one of its folders, or a glob.")
        with self._explained():
            return self.repository.download([self.files[name][0] for name in names]) if names else []

    @property
    def _offline_cure(self) -> str:
        return f"Run again with a network, or to use what is there, pass --data_path {self.cache}"

    def _list(self, is_resumed: bool) -> dict[str, int]:
        try:
            sizes = self.repository.sizes()
        except MindlingError:
            raise
        except Exception as error:
            if hubs.was_refused(error) or not (cache := self.repository.cached()):
                raise
            self.cache = cache
            cached = {file.relative_to(cache).as_posix(): 0 for file in cache.rglob("*") if file.is_file()}
            if self.path in cached or is_resumed:
                return cached
            if not self.listing_file.is_file():
                raise MindlingError(
                    f"{self.pattern} cannot be reached, and its files may not all be in the cache. {self._offline_cure}"
                ) from error
            return dict(read_json(self.listing_file))
        with FileLock(self.listing_file.with_suffix(".lock")), atomic_write(self.listing_file) as aside:
            write_json(aside, sizes)
        return sizes

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MindlingError:
            raise
        except Exception as error:  # The clients' errors share no base class with their HTTP libraries'.
            if self.pattern.startswith(hubs.MODELSCOPE):
                raise hubs.modelscope_failure(self.pattern, error) from error
            raise MindlingError(
                f"{self.pattern.removeprefix('hf://datasets/')} is not a local path, and the Hub did not provide it "
                f"({hubs.reason_of(error)}). The forms are USER/NAME and hf://datasets/USER/NAME/FILE. Check the name, "
                "the network, and `hf auth login` for private or gated data."
            ) from error


class _Hub:
    def __init__(self, repo_id: str, kind: str | None, revision: str | None) -> None:
        self.repo: dict[str, Any] = {"repo_id": repo_id, "repo_type": kind or "model", "revision": revision}

    def sizes(self) -> dict[str, int]:
        found = huggingface_hub.HfApi().list_repo_tree(**self.repo, recursive=True)
        return {each.path: each.size for each in found if hasattr(each, "size")}

    def download(self, names: list[str]) -> list[Path]:
        folder = huggingface_hub.snapshot_download(**self.repo, allow_patterns=list(map(glob.escape, names)))
        return [Path(folder, name) for name in names]

    def cached(self) -> Path | None:
        with suppress(FileNotFoundError):
            return Path(huggingface_hub.snapshot_download(**self.repo, allow_patterns=[], local_files_only=True))
        return None


class _ModelScope:
    def __init__(self, repo_id: str, kind: str | None, revision: str | None) -> None:
        self.api, self.repo, self.revision = hubs.modelscope(), (repo_id, kind or "dataset"), revision
        self.listed: dict[str, Any] = {}

    def sizes(self) -> dict[str, int]:
        found = self.api.list_repo_files(*self.repo, revision=self.revision)
        self.listed = {each.path: each for each in found if each.type != "tree"}
        return {name: each.size for name, each in self.listed.items()}

    def download(self, names: list[str]) -> list[Path]:
        fetch = partial(self.api.download_file, *self.repo, revision=self.revision)
        files = (self.listed[name] for name in names)
        return [Path(fetch(file.path, expected_sha256=file.sha256, file_size=file.size)) for file in files]

    def cached(self) -> Path | None:
        return hubs.cached_from_modelscope(*self.repo, self.revision)
