"""The tokenizer: byte-level BPE, so that any text survives encoding and decoding."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import read_json, write_json
from mindling.locate import TOKENIZER_FILES, locate

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# Single tokens, yet not special ones: they are part of a reply, and decoding must show them.
CHAT_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
SMALLEST_VOCABULARY = 3 + 256 + len(CHAT_TAGS)
# llama.cpp only knows a fixed list of split patterns. This is the one it calls `qwen2`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# `tokenizers` needs hundreds of bytes for each character of one text, so a long one goes in parts.
PART_CHARACTERS = 20_000
WORD_END = re.compile(r"(?<=[A-Za-z\u4e00-\u9fa5])(?=[ ，。])")
# A byte-level vocabulary writes each byte as a letter: itself if it can be seen, and otherwise one from U+0100 on.
VISIBLE_BYTES = (*range(33, 127), *range(161, 173), *range(174, 256))
HIDDEN_BYTES = tuple(byte for byte in range(256) if byte not in VISIBLE_BYTES)
BYTE_OF_LETTER = {chr(byte): byte for byte in VISIBLE_BYTES} | {
    chr(256 + place): byte for place, byte in enumerate(HIDDEN_BYTES)
}


@dataclass
class Tokenizer:
    backend: tokenizers.Tokenizer
    start_token: str | None = START
    end_token: str = END
    pad_token: str | None = PAD
    chat_template: str | None = None
    more_stop_ids: frozenset[int] = frozenset()
    """Those that the model's folder names."""

    def __post_init__(self) -> None:
        # A marker typed in a text stays text. Only our own code puts special ids into a sequence.
        self.backend.encode_special_tokens = True
        self.backend.no_padding()
        self.backend.no_truncation()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The backend forgets its settings when it is pickled, as for a worker process."""
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, quiet: bool = False) -> Self:
        check_vocab_size(vocab_size)
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - len(CHAT_TAGS),
            special_tokens=[PAD, START, END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            min_frequency=2,
            show_progress=False,
        )
        # Merging is quadratic in a word's length, and some texts are one endless word.
        backend.train_from_iterator((text[i : i + 2000] for text in texts for i in range(0, len(text), 2000)), trainer)
        backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in CHAT_TAGS])
        if (size := backend.get_vocab_size()) < vocab_size and not quiet:
            say(f"The text is too small for a vocabulary of {vocab_size:,}, so the tokenizer has {size:,} tokens.")
        return cls(backend)

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """Load a folder, a run, a tokenizer.json or a Hub id."""
        path = locate(name, "--tokenizer", TOKENIZER_FILES)
        file = path / "tokenizer.json" if path.is_dir() else path
        try:
            backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # `tokenizers` raises plain exceptions.
            raise MindlingError(
                f"Could not read the tokenizer {file}: {error}. Give a folder with a tokenizer.json, "
                "or train one with `mindling tokenizer`."
            ) from error
        settings: dict[str, Any] = {}
        for sibling in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(file.with_name(sibling)) if file.with_name(sibling).is_file() else {}

        def token(role: str, *usual: str) -> str | None:
            named = settings.get(role)
            candidates = [named["content"] if isinstance(named, dict) else named] if role in settings else usual
            return next((text for text in candidates if text and backend.token_to_id(text) is not None), None)

        end = token("eos_token", END, "</s>", PAD)
        if end is None:
            raise MindlingError(f"The tokenizer {file} has no end token. Name an eos_token in tokenizer_config.json.")
        template = _read_template(file.with_name("chat_template.jinja"), settings)
        return cls(backend, token("bos_token", START, "<s>"), end, token("pad_token", PAD), template)

    def save(self, folder: Path, for_chat: bool = False) -> None:
        """`transformers` is told to add the start token, except for a chat model, whose template writes it."""
        folder.mkdir(parents=True, exist_ok=True)
        backend, template = tokenizers.Tokenizer.from_str(self.backend.to_str()), self.chat_template or ""
        adds_a_token = backend.num_special_tokens_to_add(is_pair=False) > 0
        if not for_chat and self.start_token and not adds_a_token:
            start = {"id": "start", "ids": [self.start_id], "tokens": [self.start_token]}
            backend.post_processor = processors.TemplateProcessing("start $A", "start $A $B:1", [start])
        elif for_chat and adds_a_token and START in template and "bos_token" not in template:
            backend.post_processor = None
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        settings = {
            # The one class name that transformers 4 and 5 both open without altering tokenizer.json.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.start_token,
            "eos_token": self.end_token,
            "pad_token": self.pad_token,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_json(folder / "tokenizer_config.json", settings)
        if self.chat_template is not None:
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8", newline="\n")

    @property
    def vocab_size(self) -> int:
        return int(self.backend.get_vocab_size())

    @property
    def has_start_token(self) -> bool:
        return self.start_token is not None

    @property
    def start_id(self) -> int:
        return self._id(self.start_token or self.end_token)

    @property
    def end_id(self) -> int:
        return self._id(self.end_token)

    @property
    def pad_id(self) -> int:
        return self._id(self.pad_token or self.end_token)

    @property
    def stop_ids(self) -> set[int]:
        """The end of a document and the end of a turn, which differ in some models from elsewhere."""
        return {
            index for index in (self.end_id, self.backend.token_to_id(END)) if index is not None
        } | self.more_stop_ids

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids, however their files are spelled."""
        parts = json.loads(self.backend.to_str())
        identity = [self.backend.get_vocab(), parts["model"].get("merges"), parts["normalizer"], parts["pre_tokenizer"]]
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for. Special tokens stand for none."""
        byte_level = "ByteLevel" in str(self.backend.decoder)
        sizes = np.zeros(self.vocab_size, dtype=np.int64)
        for text, index in self.backend.get_vocab(with_added_tokens=False).items():
            sizes[index] = len(text if byte_level else re.sub(r"▁|^<0x..>$", " ", text).encode())
        for index, added in self.backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        return sizes

    @cached_property
    def halves(self) -> NDArray[np.int32]:
        """(vocabulary, 2): the two ids that each token was merged from, or -1 for one that is no merge."""
        ids, halves = self.backend.get_vocab(), np.full((self.vocab_size, 2), -1, dtype=np.int32)
        for left, right in json.loads(self.backend.to_str())["model"].get("merges", ()):
            halves[ids[left + right]] = ids[left], ids[right]
        return halves

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with no start or end token."""
        parts = [(index, part) for index, text in enumerate(texts) for part in _parts(text)]
        encodings = self.backend.encode_batch_fast([part for _, part in parts], add_special_tokens=False)
        ids: list[list[int]] = [[] for _ in texts]
        for (index, _), encoding in zip(parts, encodings, strict=True):
            ids[index] += encoding.ids
        return ids

    def decode(self, ids: Sequence[int], *, show_special: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=not show_special))

    def bytes_of(self, index: int) -> bytes:
        """The text that one token stands for, which may be only a part of a character."""
        token: str = self.backend.id_to_token(index) or ""  # Some models have more outputs than there are tokens.
        if index in self._added_ids:
            return token.encode()
        if isinstance(self.backend.decoder, decoders.ByteLevel):
            return bytes(BYTE_OF_LETTER[letter] for letter in token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def spell(self, index: int) -> str:
        """One token for a person to read. A part of a character is written as its bytes, such as `\\xe7`."""
        return self.bytes_of(index).decode(errors="backslashreplace")

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.backend.get_added_tokens_decoder())

    def _id(self, token: str) -> int:
        if (index := self.backend.token_to_id(token)) is None:
            raise MindlingError(f"The tokenizer has no {token} token. Use one that has, or train one.")
        return index


class TextStream:
    """Ids to text, one at a time. A token may end in the middle of a character, and its text is then held back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.stream, self.held = tokenizer, decoders.DecodeStream(skip_special_tokens=True), list[int]()

    def step(self, index: int) -> str:
        text = self.stream.step(self.tokenizer.backend, index) or ""
        self.held = [] if text else [*self.held, index]
        return text

    def end(self) -> str:
        """The whole characters of what is still held back."""
        held, self.held = self.held, []
        return self.tokenizer.decode(held).rstrip("\ufffd")


def check_vocab_size(vocab_size: int) -> None:
    if vocab_size < SMALLEST_VOCABULARY:
        raise MindlingError(f"--vocab_size must be at least {SMALLEST_VOCABULARY}: every byte and tag needs a token.")


def _parts(text: str) -> Iterator[str]:
    """Cut only where the split pattern would, so the ids are those of the whole text."""
    start = 0
    while boundary := WORD_END.search(text, start + PART_CHARACTERS):
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]


def _read_template(file: Path, settings: dict[str, Any]) -> str | None:
    if file.is_file():
        return file.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return None if template is None else str(template)
