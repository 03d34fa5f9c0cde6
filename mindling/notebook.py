"""For Jupyter and Colab: training with a live curve, and pictures of what is inside a model."""

import html
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from IPython.display import HTML, DisplayHandle, Image, Pretty

from mindling.errors import MindlingError
from mindling.model.inside import AttentionMaps, Token
from mindling.workbench import plot

SECONDS_BETWEEN_PICTURES = 10
LINES_WHILE_RUNNING = 6
LINES_AT_THE_END = 25


def train(stage: str, out_dir: str | Path, **flags: Any) -> Path:
    """Run a stage, or go on with it if `out_dir` holds it already, and show its curves as they grow.

    It has a process of its own, which reads the model's code afresh and gives all its memory back at the end.
    """
    run = Path(out_dir)
    words = [sys.executable, "-X", "utf8", "-m", "mindling", stage, "--out_dir", str(run), "--resume", *_words(flags)]
    picture, text = DisplayHandle(), DisplayHandle()
    picture.display(Pretty(""))
    text.display(Pretty("Starting…"))
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log.txt")

        def show(lines: int) -> None:
            if (run / "metrics.jsonl").is_file():
                picture.update(Image(plot(run, out=Path(scratch, "curves.png")).read_bytes()))
            text.update(Pretty(_last_lines(log, lines)))

        with log.open("wb") as output:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            while not _has_ended(process):
                show(LINES_WHILE_RUNNING)
        finally:
            process.terminate()  # If the cell was stopped, the run saves a checkpoint and ends.
            process.wait()
            show(LINES_AT_THE_END)
        if process.returncode:
            raise MindlingError(f"{stage} has stopped:\n{_last_lines(log, LINES_WHILE_RUNNING)}")
    return run


def show_tokens(tokens: Sequence[Token]) -> HTML:
    """A text, token by token. The less the model expected a token, the redder it is."""
    boxes = [
        f'<span title="id {token.id}" style="display: inline-block; margin: 2px; padding: 2px 4px; text-align: center; '
        f'border: 1px solid #888; background: rgb(230 80 60 / {0.6 * (1 - token.probability**0.25):.2f})">'
        f"{_label(token.text)}<br><small>{token.probability:.1%}</small></span>"
        for token in tokens
    ]
    return HTML("".join(boxes))


def show_probabilities(tokens: Sequence[Token]) -> HTML:
    """A bar for each token."""
    rows = [
        f"<tr><td>{_label(token.text)}</td><td>{token.probability:.1%}</td>"
        f'<td><div style="width: {300 * token.probability:.0f}px; height: 1em; background: #3b82f6"></div></td></tr>'
        for token in tokens
    ]
    return HTML(f"<table>{''.join(rows)}</table>")


def show_attention(maps: AttentionMaps, layer: int = -1, head: int = 0) -> HTML:
    """A row for each token, which is bluer under the tokens that it takes more from.

    This is a table and not a plot, because a browser has fonts for Chinese, and matplotlib does not.
    """
    header = "".join(f'<th style="writing-mode: vertical-lr">{_label(token)}</th>' for token in maps.tokens)
    rows = [f"<tr><th></th>{header}</tr>"]
    for token, weights in zip(maps.tokens, maps.weights[layer, head].tolist(), strict=True):
        cells = [f'<td title="{each:.1%}" style="background: rgb(37 99 235 / {each:.2f})"></td>' for each in weights]
        rows.append(f"<tr><th>{_label(token)}</th>{''.join(cells)}</tr>")
    return HTML(f"<table>{''.join(rows)}</table>")


def _label(token: str) -> str:
    """Spaces and line breaks are parts of tokens, so they are made visible. Jupyter would take $ for a formula."""
    visible = token.replace(" ", "␣").replace("\n", "↵")
    return f"<code>{html.escape(visible)}</code>"


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        elif value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{name}", *map(str, values)]
    return words


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(SECONDS_BETWEEN_PICTURES)
    except subprocess.TimeoutExpired:
        return False
    return True


def _last_lines(log: Path, count: int) -> str:
    return "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-count:])
