"""The flags of every command that reads data."""

import codecs
import math
from dataclasses import dataclass
from typing import Literal

from mindling.errors import MindlingError
from mindling.train.options.bounds import Bounded, Share
from mindling.train.options.columns import Columns


@dataclass(frozen=True, kw_only=True)
class DataOptions(Bounded):
    """Which files are read, and how."""

    data_path: tuple[str, ...] = ()
    """Files, folders, globs, Hub data sets (USER/NAME), or hf:// and ms:// paths."""
    columns: tuple[str, ...] = ()
    """ROLE=KEY for keys with unusual names, such as prompt=ask response=reply. Write a nested key as outer.inner."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8, such as gb18030 or cp1252."""
    text_key: str = "text"
    """The key that holds a pretraining row's text."""
    text_unit: Literal["auto", "line", "paragraph", "file"] = "auto"
    """What counts as one document in a plain text file. auto decides file by file."""
    max_skipped: Share = 0.05
    """The share of the rows, or of the bytes, that may be skipped as unusable. With more, the data is refused."""
    strict: bool = False
    """Stop at a bad row or an unusable file, instead of naming it and going on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parsed_columns()
        try:
            b"\0\0\0\0".decode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise MindlingError(f"--encoding {self.encoding} is unknown. Try gb18030, big5 or cp1252.") from None

    def parsed_columns(self) -> Columns:
        return Columns.parse(self.columns, self.text_key)


@dataclass(frozen=True, kw_only=True)
class MixtureOptions(DataOptions):
    """Which files are read, and how much of each is trained."""

    data_weights: tuple[float, ...] = ()
    """One number for each --data_path entry: its share of the trained tokens. By default, shares follow sizes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < weight < math.inf for weight in self.data_weights):
            raise MindlingError("--data_weights must all be above 0. To train without a source, leave its path out.")

    def check_weights(self) -> None:
        """Not done when the options are made, since the paths and the weights may come from different places."""
        if self.data_weights and len(self.data_weights) != len(self.data_path):
            raise MindlingError(
                f"--data_weights needs one number for each --data_path entry: it has {len(self.data_weights)} for "
                f"{len(self.data_path)}. A folder is one entry, and so is a glob if it is in quotes."
            )
