"""Plain text: deciding what one document is, leaving out what is not prose, and joining lines into rows."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from mindling.errors import MindlingError
from mindling.train.data.convert import kinds
from mindling.train.data.convert.output import CHUNK_BYTES, Notes, Rows, as_row, bad_row
from mindling.train.data.convert.text import TextFile

SEPARATOR = re.compile(r"<\|endoftext\|>|^\ufeff?<doc(?: [^>]*)?>|</doc>\s*$")
SENTENCE_END = tuple(".!?\"'”’)。！？」』）…")
CHAPTER = re.compile(r"(?m)^\s*(第[\d零〇一二两三四五六七八九十百千]+[章回卷]|(?i:chapter (\d+|i|one))\b).{0,40}$")
# Beside many others, a file of a few lines is an article rather than a shard of a corpus.
MOST_LINES_OF_AN_ARTICLE = 100

FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n(?:\s*(?:#.*\n\s*)*[\w\"' -]+[:=](?s:.*?)\n)??(?:\1|\.\.\.) *(?:\n|$)")
DATA_ADDRESS = r"data:[\w.+-]+/[\w.+-]+[^,\s]*;base64,[\w+/=]{40,}"
INLINE_IMAGE = re.compile(
    rf"!\[[^\]]*\]\(<?{DATA_ADDRESS}[^)]*\)|^\[[^\]]*\]: *<?{DATA_ADDRESS}.*|<img [^>]*{DATA_ADDRESS}[^>]*>"
    rf"|{DATA_ADDRESS}|!\[\]\[image\d+\]"
)
CUE_TIMES = re.compile(r"(?m)^\s*[\d:]+[,.]\d+ *--> *[\d:]+[,.]\d+")
CUE_STYLE = re.compile(r"</?(?:[ibucv]|font|ruby|rt|lang)(?:[ .][^>]*)?>|<[\d:.]+>|\{\\[^}]*\}")

QUESTION, ANSWER = (
    re.compile(rf"(?i)[\s\ufeff#*]*(?:\d+[.、)][ *]*)?(?:(?:{names}) ?\d* ?\**[:：]\**|【(?:{names})】[:：]?) *")
    for names in ("q|question|问|问题|提问|問|問題", "a|answer|答|答案|回答")
)
# The date or the time, with a speaker before or after it. A log's level, such as INFO, is no speaker.
DATE, TIME = r"\d{1,4}[-/.年]\d\d?[-/.月]\d{1,4}日?,? ", r"(?:[上下]午)?\d\d?:\d\d(?::\d\d)?(?:\s?[AaPp][Mm])?"
SPEAKER = r"(?!(?i:debug|info|warn|error|fatal|critical|trace))[^\s:：\[\d-][^\n:：]{0,30}"
MESSAGE_HEADER = re.compile(
    rf"(?m)^\u200e?(?:{DATE}{TIME} - {SPEAKER}: |\[{DATE}{TIME}\] {SPEAKER}(?:: |$)|{TIME}\t{SPEAKER}\t"
    rf"|{DATE}{TIME} {SPEAKER}\n(?!\d{{4}})|{SPEAKER} \(?{DATE}{TIME}\)?[:：]?$)"
)


def choose_unit(file: TextFile, in_folder: bool = False, among_many: bool = False) -> tuple[str, str]:
    """`line`, `file` or `marker`, and what kind of text the file was taken for."""
    head, suffix = file.head.strip(), kinds.suffix_of(file.name)
    lines = head.split("\n")
    if suffix in kinds.MARKUP_SUFFIXES:
        return "file", "Markdown" if suffix in kinds.MARKDOWN_SUFFIXES else "marked-up text"
    if _is_subtitles(file):
        return "file", "subtitles"
    if re.match(r"<doc[ >]", head) or re.search(r"(?m)^<\|endoftext\|>|<\|endoftext\|> *$", head):
        return "marker", "plain text"
    if re.match(r"<\|im_start\|>\w+\n", head):
        return "file", "ChatML"
    if suffix not in kinds.TEXT_SUFFIXES or head.startswith("#!"):
        return "file", "source code or other text"
    if len(MESSAGE_HEADER.findall(head)) > max(1, len(lines) / 6):
        raise MindlingError(
            f"{file.name} is a chat app's export, with a time and a name for each message. To turn it into chats, see "
            '"Exports from chat apps" in docs/chat.md. To train on it as text, pass --text_unit file.'
        )
    if re.search(r"(?m)^#{1,6} \S.*\n\n|^```", head):
        return "file", "Markdown"
    if _is_wrapped(lines):
        return "file", "wrapped text"
    if _has_paragraphs(head, in_folder):
        return "file", "text in paragraphs"
    return "file" if among_many and len(lines) <= MOST_LINES_OF_AN_ARTICLE else "line", "plain text"


def _is_wrapped(lines: list[str]) -> bool:
    """Whether most lines break in mid-sentence, just where the next word would not have fitted."""
    breaks = [(line.rstrip(), after.split()[0]) for line, after in pairwise(lines) if line.strip() and after.strip()]
    if len(breaks) < 2:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    forced = sum(
        len(line) + (len(word) if word.isascii() else 2) >= 0.9 * width and not line.endswith(SENTENCE_END)
        for line, word in breaks
    )
    # Titles or names of one length also fill their lines, but no sentence ends inside them.
    sentences = sum(bool(re.search(r"[.!?,;] \w|[。！？，]\w", line)) for line, _ in breaks)
    narrowest = 40 if breaks[0][0].isascii() else 20
    return narrowest <= width <= 130 and forced > len(breaks) / 2 and sentences > len(breaks) / 8


def _has_paragraphs(head: str, in_folder: bool) -> bool:
    lines = [line for line in head.split("\n") if line.strip()]
    # A novel may have a paragraph on each line. It shows in its chapters, its indents or its dialogue.
    indented = sum(line.startswith(("  ", "\t", "\u3000")) for line in lines)
    spoken = sum(line.lstrip().startswith(("“", "「", '"', "‘")) for line in lines)
    if CHAPTER.search(head) or indented > len(lines) / 3 or max(1, len(lines) / 10) < spoken < len(lines):
        return True
    # Lines that all stand alone may be double-spaced rows.
    paragraphs = re.split(r"\n\s*\n", head)
    are_grouped = in_folder or sum("\n" in paragraph for paragraph in paragraphs) > len(paragraphs) / 5
    return are_grouped and len(paragraphs) > max(1 if in_folder else 2, 0.03 * (head.count("\n") + 1))


def prose_lines(file: TextFile, notes: Notes) -> Iterator[str]:
    """A line that is markup becomes an empty string, so that the others keep their numbers."""
    if _is_subtitles(file):
        yield from _spoken_lines(file.lines())
        return
    suffix = kinds.suffix_of(file.name)
    is_prose = suffix in kinds.MARKUP_SUFFIXES | kinds.TEXT_SUFFIXES  # In source code, all of it is the text.
    front_matter = is_prose and FRONT_MATTER.match(file.head)
    first_line = len(front_matter[0].splitlines()) if front_matter else 0
    for number, line in enumerate(file.lines()):
        if number < first_line:
            notes.remark("front matter is left out")
            line = ""
        elif is_prose and (";base64," in line or "![][" in line):
            notes.remark("inline images are left out")
            line = INLINE_IMAGE.sub("", line)
        yield line


def _is_subtitles(file: TextFile) -> bool:
    is_cue_first = CUE_TIMES.search("\n".join(file.head.strip().split("\n", 2)[:2]))
    return bool(kinds.suffix_of(file.name) in kinds.SUBTITLE_SUFFIXES or is_cue_first)


def _spoken_lines(lines: Iterable[str]) -> Iterator[str]:
    """In SRT and WebVTT a cue's words follow its times, up to a blank line. In ASS they end a `Dialogue:` line."""
    in_cue = False
    for line in lines:
        if line.startswith("Dialogue:") and line.count(",") >= 9:
            spoken = re.sub(r"\\[Nnh]", " ", line.split(",", 9)[9])
        else:
            spoken = line if in_cue and line.strip() else ""
            in_cue = bool(spoken or CUE_TIMES.match(line))
        yield CUE_STYLE.sub("", spoken)


def text_rows(lines: Iterable[str], unit: str, text_key: str) -> Rows:
    """A row for each line, each paragraph, each stretch between markers, or the whole file."""

    def row(parts: list[str]) -> bytes:
        text = "".join(parts).replace("\r\n", "\n").strip("\ufeff\n")
        return as_row({text_key: text.strip() if unit == "marker" else text})

    parts: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(lines, start=1):
        for index, part in enumerate(SEPARATOR.split(line) if unit == "marker" and "<" in line else [line]):
            starts_document = index > 0 or unit == "line" or (unit == "paragraph" and not part.strip())
            # A text with no breaks still has to fit in rows.
            if parts and (starts_document or size > CHUNK_BYTES):
                yield row(parts), first
                parts, size = [], 0
            if parts or part.lstrip("\ufeff").strip():
                first = first if parts else number
                parts.append(part)
                size += len(part.encode())
    if parts:
        yield row(parts), first


def holds_exchanges(head: str) -> bool:
    """Whether the text is a list of `Q:` and `A:`, with at most a title above it."""
    lines = [line for line in head.split("\n") if line.strip()]
    return any(map(QUESTION.match, lines[:4])) and any(map(ANSWER.match, lines[1:50]))


def exchange_rows(lines: Iterable[str], notes: Notes) -> Rows:
    def row(parts: list[str]) -> bytes:
        if len(parts) != 2:
            return bad_row(f"the question is followed by {len(parts) - 1} answers, not by one")
        question, answer = parts
        # What stands alone before the next question, and is no sentence, is the heading of a section.
        if heading := re.search(r"\n\s*\n(#+ .*|[-=*_]{3,}|[^\n.!?。！？`]{1,40})\s*\n\s*\n$", answer):
            notes.remark(f"headings such as {heading[1]!r} are left out")
            answer = answer[: heading.start()]
        return as_row({"question": question.strip(), "answer": answer.strip()})

    parts: list[str] = []
    first = 0
    for number, line in enumerate(lines, start=1):
        if label := QUESTION.match(line):
            if parts:
                yield row(parts), first
            parts, first = [line[label.end() :]], number
        elif not parts:
            if ANSWER.match(line):
                yield bad_row("the answer has no question before it"), number
            elif line.strip():
                notes.remark("what stands above the first question is taken for a title")
        elif label := ANSWER.match(line):
            parts.append(line[label.end() :])
        else:
            parts[-1] += line
    if parts:
        yield row([*parts[:-1], parts[-1].rstrip()]), first
