"""The letters that a typesetter uses, turned into those that people type."""

import re
import unicodedata

# What a letter becomes whose font or encoding does not say which one it is.
UNKNOWN_LETTER = re.compile(r"[\ufffd\ue000-\uf8ff\x00-\x08\x0e-\x1f]")
# Scripts that put no spaces between words, with their punctuation.
UNSPACED = "\u0e00-\u0e7f\u2e80-\u9fff\uff00-\uff60"

# Radicals, compatibility ideographs, ligatures such as `fi`, and the joined forms of Arabic letters. Normalising the
# whole text would also turn 10³ into 103, and Chinese punctuation into English.
LOOK_ALIKES = re.compile("[\u2e80-\u2fdf\uf900-\ufdff\ufe70-\ufefc]")
# Fonts draw these radicals like whole characters, but Unicode's normalisation leaves them as they are.
RADICALS = "⺒⺠⻁⻄⻅⻆⻉⻋⻑⻒⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻱⻲"
CHARACTERS = "巳民虎西见角贝车長镸长门青韦页风飞食马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀"
TYPED = str.maketrans(RADICALS, CHARACTERS) | {
    0x00A0: " ",  # A space at which no line may break.
    0x202F: " ",  # A narrow one.
    0x2010: "-",  # A typesetter's hyphen.
    0x2011: "-",  # One at which no line may break.
    0x00AD: "",  # A place where a word may be hyphenated.
    0x200B: "",  # A place where a line may break.
    0x2060: "",  # One where it may not.
    0xFEFF: "",
}
DOOR_RADICAL = "\u2f3e"

SUPERSCRIPTS = dict(zip("0123456789+-−=()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿ", strict=True))
SUBSCRIPTS = dict(zip("0123456789+-−=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎", strict=True))
# Raised only for their looks, as in 1st.
ORDINAL_ENDINGS = ("st", "nd", "rd", "th", "er", "re", "ème", "TM")


def with_plain_letters(text: str) -> str:
    # One radical stands for the simplified and the traditional character, and is normalised to the traditional one.
    if DOOR_RADICAL in text and not re.search("[們這為個與說]", text):
        text = text.replace(DOOR_RADICAL, "户")
    return LOOK_ALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text.translate(TYPED))


def raised(text: str) -> str:
    """A superscript, in a form that cannot run into the number before it."""
    return text if text.strip() in ORDINAL_ENDINGS else _off_the_line(text, SUPERSCRIPTS, "^")


def lowered(text: str) -> str:
    return _off_the_line(text, SUBSCRIPTS, "_")


def _off_the_line(text: str, letters: dict[str, str], sign: str) -> str:
    inner = text.strip()
    if inner and set(inner) <= letters.keys():
        return text.replace(inner, "".join(letters[letter] for letter in inner))
    if re.fullmatch(r"[®™©*∗†‡§°′,.]*|\[.*\]", inner):
        return text
    return text.replace(inner, f"{sign}{inner}" if inner.isalnum() or len(inner) == 1 else f"{sign}({inner})")
