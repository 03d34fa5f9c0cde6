"""The Python calls for looking inside a model, and for judging and sharing it."""

import pytest
import torch
import transformers
from consumers import lively_model
from support import contents, mindling

from mindling import workbench
from mindling.errors import MindlingError
from mindling.model.folder import load_model, save_model
from mindling.model.inside import attention_maps, next_tokens, token_probabilities
from mindling.notebook import show_attention, show_probabilities, show_tokens

TEXT = "the cat sees 龘 near the"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    model = lively_model(tokenizer.vocab_size, qk_norm=True)
    save_model(folder := tmp_path_factory.mktemp("lively"), model, tokenizer, [{"stage": "pretrain"}])
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    """Its tokenizer adds the start token."""
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return ids[0], model(ids, output_attentions=True)


def test_the_probabilities_of_a_text_are_those_of_transformers(folder, theirs):
    ids, output = theirs
    expected, loaded = output.logits[0].softmax(dim=-1), load_model(folder)
    tokens = token_probabilities(loaded, TEXT)
    assert [token.id for token in tokens] == ids[1:].tolist()
    assert "".join(token.text for token in tokens) == TEXT.replace("龘", r"\xe9\xbe\x98")
    assert [token.probability for token in tokens] == pytest.approx(
        expected[range(len(tokens)), ids[1:]].tolist(), rel=1e-3
    )
    likeliest, top = next_tokens(loaded, TEXT, count=3), expected[-1].topk(3)
    assert [token.id for token in likeliest] == top.indices.tolist()
    assert [token.probability for token in likeliest] == pytest.approx(top.values.tolist(), rel=1e-3)


def test_the_attention_maps_are_those_of_transformers(folder, theirs):
    loaded = load_model(folder)
    maps = attention_maps(loaded, TEXT)
    torch.testing.assert_close(maps.weights, torch.cat(theirs[1].attentions), atol=1e-4, rtol=0)
    assert maps.tokens[0] == "<|im_start|>"
    for text in ("", "cat " * 150):  # One position, and so many that a CPU attends in two halves.
        sums = attention_maps(loaded, text).weights.sum(dim=-1)
        torch.testing.assert_close(sums, torch.ones_like(sums))
    with pytest.raises(MindlingError, match="Shorten it"):
        next_tokens(loaded, "cat " * 600)


def test_a_text_stays_text_in_the_pictures(folder):
    loaded, text = load_model(folder), "<think>"
    tokens = token_probabilities(loaded, text)
    for picture in (show_tokens(tokens), show_probabilities(tokens), show_attention(attention_maps(loaded, text))):
        assert "&lt;think&gt;" in picture.data and text not in picture.data


def test_each_call_gives_what_its_command_does(tmp_path, folder, text_file, command):
    words = ["--model", folder, "--data_path", text_file, "--max_seq_len", 32, "--json"]
    assert workbench.evaluate(folder, text_file, max_seq_len=32)["loss"] == mindling("eval", *words).json()["loss"]
    mindling("export", "--model", folder, "--out", tmp_path / "command", "--dtype", "bf16")
    assert contents(workbench.export(folder, str(tmp_path / "call"), dtype="bf16")) == contents(tmp_path / "command")
    mindling(*command(run := tmp_path / "run", max_steps=1))
    assert workbench.compare(run) == mindling("compare", "--model", run, "--json").json()
    assert "<!-- tokens -->" in workbench.plot(str(run), by="tokens", out=tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(("flags", "words"), [({"by": "time"}, "'seconds'"), ({"outt": "a.png"}, "Did you mean out")])
def test_a_wrong_keyword_is_explained(tmp_path, flags, words):
    with pytest.raises(MindlingError, match=words):
        workbench.plot(tmp_path, **flags)
