"""Words: finding them in English and Chinese text, and putting numbers into them."""

import re

# Chinese has no spaces, so there each character counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|[^\w\s]")


def words_of(text: str) -> list[str]:
    return WORD.findall(text)


def repeated_share(text: str) -> float:
    """The share of a text's runs of three words that it has used before."""
    words = words_of(text.lower())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0


def counted(count: float, noun: str) -> str:
    """As in "1 row" and "2,000 rows"."""
    return f"{count:,.15g} {noun if count == 1 else noun + 's'}"


def to_two_digits(value: float) -> float:
    """Rounded to two significant digits, as 0.0076 and 1,200 are. It suits a number that is only an estimate."""
    return float(f"{value:.2g}")


def share_or_times(passes: float, what: str) -> str:
    """As in "14% of the text", "the text once" and "the text 2.5 times"."""
    if passes < 0.995:
        return f"{100 * passes:.2g}% of {what}"
    return f"{what} once" if passes < 1.05 else f"{what} {to_two_digits(passes):,g} times"


def duration(seconds: float) -> str:
    """Roughly, as in "3 hours"."""
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("second", 1))
    return counted(round(seconds / size), unit)
