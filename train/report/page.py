"""Writing a page, such as a report: one file that loads nothing, and runs no script but its own."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Literal

from jinja2 import Environment, FileSystemLoader

from mindling.console import printable
from mindling.files import atomic_write

Kind = Literal["run", "plan", "comparison"]
MARK = b'<meta name="generator" content="Mindling">'


def write_html(template: Path, target: Path, kind: Kind, **values: object) -> None:
    """Whatever text is among the values stays text."""
    page = _templates(template.parent).get_template(template.name).render(kind=kind, **values)
    with atomic_write(target) as aside:
        aside.write_text(printable(page), encoding="utf-8", errors="backslashreplace")


def kind_of_page(page: Path) -> Kind | None:
    """None for a file that is not Mindling's. A page may replace only one of its own kind."""
    if not page.is_file():
        return None
    with page.open("rb") as file:
        head = file.read(1000)
    if MARK not in head:
        return None
    if b'<meta name="application-name" content="run">' in head:
        return "run"
    # By the title, since version 0.1 marked only the pages of runs.
    return "comparison" if re.search(rb"<title>\w+ side by side</title>", head) else "plan"


@cache
def _templates(folder: Path) -> Environment:
    loader = FileSystemLoader([folder, Path(__file__).parent])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["sha256"] = _sha256
    return environment


def _sha256(script: str) -> str:
    """A page names its script by this, and the browser then runs no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
