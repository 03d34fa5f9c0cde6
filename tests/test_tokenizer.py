import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, corpus, mindling, write_jsonl
from transformers import AutoTokenizer

from mindling.tokenizer.bpe import CHAT_TAGS, TextStream, Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.rows import vocabulary

FRAGMENTS = ["<|im_end|>", "<|endoftext|>", "<think>", "\r\n", "  ", "e\u0301", "\u2028", "\0", "🙂", "汉"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(FRAGMENTS)).map("".join))
def test_any_text_survives_and_gives_no_special_id(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {0, 1, 2} & set(ids)


def test_special_ids_and_chat_tags(tokenizer):
    assert (tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id) == (0, 1, 2)
    assert [len(tokenizer.encode(tag)) for tag in CHAT_TAGS] == [1] * 6


def test_streaming_never_breaks_a_character(tokenizer):
    text = "龘齉🙂 and 鱻"
    assert len(tokenizer.encode(text)) > len(text)
    assert "".join(map(TextStream(tokenizer).step, tokenizer.encode(text))) == text


def test_a_long_text_gets_the_ids_of_the_whole(tokenizer):
    text = "\n".join(corpus(1500))
    assert len(text) > 80_000
    assert tokenizer.encode(text) == tokenizer.backend.encode(text).ids


def test_the_command_writes_what_transformers_opens(tmp_path, text_file):
    result = mindling("tokenizer", "--data_path", text_file, "--out_dir", tmp_path / "t", "--vocab_size", 320)
    ours, theirs = Tokenizer.load(tmp_path / "t"), AutoTokenizer.from_pretrained(tmp_path / "t")
    text = "The cat 小猫 12345 e\u0301 🙂\n\n<think> x"
    assert theirs(text).input_ids == [ours.start_id, *ours.encode(text)]
    assert len(theirs) == ours.vocab_size == 320
    assert "the average token covers" in result.out
    assert "another --out_dir" in mindling("tokenizer", "--data_path", text_file, "--out_dir", tmp_path, code=2).err


def test_a_small_corpus_gives_a_smaller_vocabulary(tmp_path, text_file):
    result = mindling("tokenizer", "--data_path", text_file, "--out_dir", tmp_path / "t")
    assert f"has {Tokenizer.load(tmp_path / 't').vocab_size} tokens" in result.err


@pytest.mark.parametrize("word", ["aaaa", "zzzz"])
def test_the_sample_is_drawn_from_all_of_a_sorted_file(tmp_path, monkeypatch, word):
    monkeypatch.setattr(vocabulary, "SAMPLE_BYTES", 5000)
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": f"{'aaaa' if i < 4000 else 'zzzz'} {i}"} for i in range(5000)])
    mindling("tokenizer", "--data_path", data, "--out_dir", tmp_path / "t")
    assert len(Tokenizer.load(tmp_path / "t").encode(word)) == 1


def test_transformers_gives_each_kind_of_model_one_start_token(tmp_path, command, tokenizer):
    mindling(*command(tmp_path / "base", max_steps=1))
    mindling(*command(tmp_path / "chat", "sft", model=tmp_path / "base", lora_rank=2, max_steps=1))
    base = AutoTokenizer.from_pretrained(tmp_path / "base/model")
    assert base("the cat").input_ids == [tokenizer.start_id, *tokenizer.encode("the cat")]
    messages = [{"role": "user", "content": "the cat"}]
    expected = ChatFormat.of(tokenizer).prompt_ids(messages)
    for folder in ("model", "adapter"):
        chat = AutoTokenizer.from_pretrained(tmp_path / "chat" / folder)
        text = chat.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert (
            chat(text).input_ids == chat.apply_chat_template(messages, add_generation_prompt=True).input_ids == expected
        )
    assert Tokenizer.load(tmp_path / "base").fingerprint == Tokenizer.load(tmp_path / "chat").fingerprint


def test_exporting_a_stored_model_adds_the_start_token(tmp_path):
    mindling(
        "export", "--model", stored := ROOT / "tests/format_2_e1dcdfc/out/pretrain/model", "--out", tmp_path / "new"
    )
    before, after = (AutoTokenizer.from_pretrained(folder)("cat").input_ids for folder in (stored, tmp_path / "new"))
    assert after == [1, *before] and Tokenizer.load(stored).fingerprint == Tokenizer.load(tmp_path / "new").fingerprint
