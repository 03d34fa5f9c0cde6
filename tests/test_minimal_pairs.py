"""`mindling eval` on pairs of sentences with no prompt."""

import json
import os
import random
import subprocess
import sys

import pytest
from consumers import lively_model, unavailable
from support import CHINESE, ENGLISH, ROOT, mindling, write_jsonl

from mindling.model.folder import save_model


def sentences(words, separator, count):
    """The two sides differ in length too, where a sum and a mean would disagree."""
    rng = random.Random(0)
    return [[separator.join(rng.choices(words, k=rng.randint(3, 4))) + "." for _ in "ab"] for _ in range(count)]


def blimp_row(good, bad):
    labels = {"field": "morphology", "UID": "agreement", "simple_LM_method": True, "pairID": "0"}
    return {"sentence_good": good, "sentence_bad": bad, "one_prefix_prefix": "A start of six words or more", **labels}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    save_model(folder := tmp_path_factory.mktemp("lively"), lively_model(tokenizer.vocab_size), tokenizer)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    english = [*sentences(ENGLISH, " ", 59), ["the same cat.", "the same cat."]]
    return {
        "blimp": write_jsonl(folder / "blimp.jsonl", [blimp_row(*pair) for pair in english]),
        "zhoblimp": write_jsonl(folder / "zhoblimp.jsonl", [blimp_row(*pair) for pair in sentences(CHINESE, "", 60)]),
    }


def measure(model, *words):
    return mindling("eval", "--model", model, "--json", "--data_path", *words).json()


@pytest.mark.slow
def test_the_scores_are_those_of_lm_eval(tmp_path, model, files):
    folder = os.environ.get("MINDLING_LM_EVAL") or unavailable("`source .ci/provide-tools` provides lm-eval")
    words = [ROOT / "tests" / "with_lm_eval.py", model, tmp_path / "out", *(f"{n}={f}" for n, f in files.items())]
    settings = {"PYTHONPATH": folder, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, *words], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads((tmp_path / "out").read_text()), measure(model, *files.values())
    for own, other in zip(ours["files"], theirs.values(), strict=True):
        assert 0.2 < own["pair_accuracy"] == pytest.approx(other["accuracy"])
        assert own["loss"] * own["tokens"] == pytest.approx(-sum(good for good, _ in other["logprobs"]), rel=1e-5)
    assert ours["pair_accuracy"] == pytest.approx(sum(each["accuracy"] for each in theirs.values()) / 2)


def test_other_spellings_give_the_same_score_and_swapped_sides_the_opposite(tmp_path, model):
    pairs = sentences(ENGLISH, " ", 41)
    expected = measure(model, write_jsonl(tmp_path / "a.jsonl", [blimp_row(*pair) for pair in pairs]))["pair_accuracy"]
    plain = write_jsonl(tmp_path / "b.jsonl", [{"chosen": good, "rejected": bad} for good, bad in pairs])
    (table := tmp_path / "c.csv").write_text("\n".join(["right,wrong", *map(",".join, pairs)]))
    assert measure(model, plain)["pair_accuracy"] == expected
    assert measure(model, table, "--columns", "chosen=right", "rejected=wrong")["pair_accuracy"] == expected
    swapped = measure(model, table, "--columns", "chosen=wrong", "rejected=right")
    assert swapped["pair_accuracy"] == pytest.approx(1 - expected)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "cat?", "chosen": "a dog", "rejected": "old"},
        {"chosen": "\n\nHuman: cat?\n\nAssistant: a dog", "rejected": "\n\nHuman: cat?\n\nAssistant: old", "n": 1},
    ],
)
def test_a_pair_with_a_prompt_stays_a_preference(tmp_path, model, row):
    found = measure(model, write_jsonl(tmp_path / "pairs.jsonl", [row]))
    assert "preference_accuracy" in found and "pair_accuracy" not in found


def test_a_prompt_under_an_unknown_key_is_not_dropped(tmp_path, model):
    file = write_jsonl(tmp_path / "pairs.jsonl", [{"wish": "What sees the cat?", "chosen": "a dog", "rejected": "old"}])
    assert "no prompt" in mindling("eval", "--model", model, "--data_path", file, code=2).err


def test_a_pair_that_does_not_fit_is_left_out_and_not_cut(tmp_path, model):
    rows = [blimp_row("the cat", "cat the"), blimp_row("the cat " * 20 + "runs", "the cat " * 20 + "run")]
    assert measure(model, write_jsonl(tmp_path / "pairs.jsonl", rows), "--max_seq_len", 16)["rows"] == 1


def test_a_folder_of_as_many_files_as_blimp_has_gives_a_score_for_each(tmp_path, model):
    for number, pair in enumerate(sentences(ENGLISH, " ", 67)):
        write_jsonl(tmp_path / f"point_{number}.jsonl", [blimp_row(*pair)])
    found = measure(model, tmp_path)
    assert len(found["files"]) == 67
    assert found["pair_accuracy"] == pytest.approx(sum(each["pair_accuracy"] for each in found["files"]) / 67)


def test_compare_has_all_the_files_together(model, base_model, files):
    words = ["--model", model, base_model, "--data_path", *files.values(), "--max_new_tokens", 1, "--json"]
    together = mindling("compare", *words).json()["files"][-1]["figures"]["pair_accuracy"][0]
    assert (together["rows"], together["value"]) == (120, measure(model, *files.values())["pair_accuracy"])
