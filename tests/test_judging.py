"""`mindling eval` and `mindling compare`."""

import json
import shutil

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from parrot import ANSWERS, reply, user
from runs import rows
from support import corpus, mindling, tiny_model, write_jsonl

from mindling.judge.statistics import STATISTICS, answer_terms, difference, estimate
from mindling.model.folder import save_model
from mindling.tokenizer.bpe import Tokenizer


def chats(path, pairs):
    return write_jsonl(path, [{"messages": [user(question), reply(answer)]} for question, answer in pairs])


def evaluated(model, *words):
    return mindling("eval", "--model", model, "--json", "--data_path", *words).json()


def test_each_file_is_reported_by_itself_and_all_together(tmp_path, parrot, text_file):
    paths = [text_file, chats(tmp_path / "chats.jsonl", ANSWERS.items())]
    together, alone = evaluated(parrot, *paths), [evaluated(parrot, path) for path in paths]
    assert [(each["file"], each["loss"]) for each in together["files"]] == [
        (str(p), a["loss"]) for p, a in zip(paths, alone, strict=True)
    ]
    assert together["loss"] == pytest.approx(sum(each["loss"] * each["tokens"] for each in alone) / together["tokens"])
    assert alone[1]["loss"] < 0.1 < 4 < alone[0]["loss"]


def test_answers_are_judged_as_sacrebleu_judges_them(tmp_path, parrot):
    wanted = ANSWERS | {"小猫？": "小猫喜欢房子"}
    path = chats(tmp_path / "chats.jsonl", wanted.items())
    found = evaluated(parrot, path, "--answers")
    assert (found["exact_match"], found["stopped"]) == (pytest.approx(2 / 3), 1)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(list(ANSWERS.values()), [list(wanted.values())]).score)
    # Wilson's intervals for 2 of 3 and 3 of 3.
    assert [*found["intervals"]["exact_match"], *found["intervals"]["stopped"]] == pytest.approx(
        [0.2077, 0.9385, 0.4385, 1], abs=1e-4
    )
    assert evaluated(parrot, path, "--answers", "--max_new_tokens", 2)["stopped"] == 0
    assert (
        "exact match 66.7% (20.8% to 93.9%)"
        in mindling("eval", "--model", parrot, "--data_path", path, "--answers").out
    )


def test_repetition_counts_words_and_chinese_characters():
    found = [
        answer_terms(text, "a", True)["repetition"][0]
        for text in ("one two three four", "a b a b a b", "好的好的好的", "")
    ]
    assert found == [0, 0.5, 0.5, 0]


def test_pairs_are_scored_as_transformers_would_and_as_dpo_reports_them(command, tmp_path, base_model):
    texts = corpus(30, longest=5)
    path = write_jsonl(
        tmp_path / "pairs.jsonl",
        [{"prompt": "cat", "chosen": a, "rejected": b} for a, b in zip(texts, texts[::-1], strict=True)][:15],
    )
    mindling(*command(run := tmp_path / "run", "dpo", val_path=path, max_steps=3, max_seq_len=96, learning_rate=1e-3))
    theirs, words = (
        kind.from_pretrained(run / "model") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )

    def loss(text):
        start = len(words.apply_chat_template([user("cat")], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor([words.apply_chat_template([user("cat"), reply(text)], return_dict=False)[:-1]])
        return theirs(ids, labels=torch.where(torch.arange(ids.shape[1]) < start, -100, ids)).loss.item()

    found = evaluated(run, path, "--reference", base_model)
    assert (
        0
        < found["preference_accuracy"]
        == pytest.approx(np.mean([loss(texts[i]) < loss(texts[-1 - i]) for i in range(15)]))
    )
    assert found["reward_accuracy"] == pytest.approx(rows(run, "val_reward_accuracy")[-1]["val_reward_accuracy"])


@pytest.mark.parametrize("name", ["loss", "exact_match"])
def test_intervals_cover_the_truth_about_19_times_in_20(name):
    rng, covered, paired = np.random.default_rng(0), [], []
    for _ in range(400):
        counts = rng.integers(1, 100, 40) if name == "loss" else np.ones(40)
        hardness = rng.normal(3, 0.5, 40) if name == "loss" else rng.random(40)
        means = [hardness + rng.normal(0, 0.05, 40) if name == "loss" else rng.random(40) < hardness for _ in "ab"]
        first, second = (np.column_stack([each * counts, counts]) for each in means)
        low, high = estimate(STATISTICS[name], first).interval
        covered.append(low <= (3 if name == "loss" else 0.5) <= high)
        low, high = difference(STATISTICS[name], first, second).interval
        paired.append(low <= 0 <= high)
    assert (np.mean(covered), np.mean(paired)) == pytest.approx((0.95, 0.95), abs=0.03)


def test_pairing_shows_a_small_gain_and_no_gain_is_not_called_one(command, tmp_path, text_file):
    mindling(
        *command(run := tmp_path / "run", max_steps=41, save_interval=20, final_lr_fraction=0.02, keep_checkpoints=9)
    )
    models = [run / "checkpoints/step-000040", run, run / "checkpoints/step-000040", run / "checkpoints/step-000020"]
    result = mindling("compare", "--model", *models, "--data_path", text_file, "--json").json()
    cells = result["files"][0]["figures"]["loss"]
    assert [cell["verdict"] for cell in cells] == [None, "better", "no clear difference", "worse"]
    assert cells[0]["interval"][0] < cells[1]["value"] == pytest.approx(evaluated(run, text_file)["loss"])
    assert len(result["replies"]) == 5


def test_different_tokenizers_are_compared_by_bits_per_byte(tmp_path, base_model, text_file):
    save_model(tmp_path, tiny_model(280), Tokenizer.train(corpus(50), 280))
    result = mindling("compare", "--model", base_model, tmp_path, "--data_path", text_file, "--json").json()
    (name, cells), *others = result["files"][0]["figures"].items()
    assert (name, others) == ("bits_per_byte", [])
    assert [cell["value"] for cell in cells] == pytest.approx(
        [evaluated(each, text_file)[name] for each in (base_model, tmp_path)]
    )


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.jsonl"])
def test_replies_to_prompts_and_a_report_replaces_only_a_report(tmp_path, parrot, base_model, name):
    lines = (
        ["cat?", "小猫？"]
        if name.endswith("txt")
        else [json.dumps({"question": "cat?"}), json.dumps([user("小猫？"), reply("a")])]
    )
    (prompts := tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    words = ["compare", "--model", base_model, parrot, "--prompts", prompts, "--max_new_tokens", 20, "--out"]
    for _ in range(2):
        out = mindling(*words, tmp_path / "report.html").out
        assert (
            out.index("> cat?")
            < out.index(f"[2] {ANSWERS['cat?']}")
            < out.index("> 小猫？")
            < out.index("[2] 小猫喜欢河边")
        )
    assert "not a report" in mindling(*words, prompts, code=2).err


@pytest.mark.parametrize("stage", ["pretrain", "sft"])
def test_sample_prompts_are_shown_and_kept_once_for_each_evaluation(command, tmp_path, stage):
    settings = {"sample_prompts": ["the cat", "小猫"], "max_steps": 4, "eval_interval": 2, "save_interval": 2}
    assert "step 2: sample: '小猫' -> " in mindling(*command(tmp_path, stage, **settings)).err
    kept = (tmp_path / "samples.jsonl").read_text(encoding="utf-8")
    found = list(map(json.loads, kept.split("\n")[:-1]))
    assert [(row["step"], row["prompt"]) for row in found] == [
        (n, text) for n in (2, 4) for text in ("the cat", "小猫")
    ]
    flags = [
        "--model",
        tmp_path,
        "--prompt",
        "小猫",
        "--seed",
        0,
        "--temperature",
        0.5,
        "--max_new_tokens",
        80 if stage == "sft" else 20,
    ]
    assert found[-1]["reply"].startswith(mindling("chat" if stage == "sft" else "generate", *flags).out[:5])
    for later in ("model", "checkpoints/step-000004"):
        shutil.rmtree(tmp_path / later)
    mindling(stage, "--out_dir", tmp_path, "--resume")
    assert (tmp_path / "samples.jsonl").read_text(encoding="utf-8") == kept


def test_a_sample_prompt_that_cannot_fit_is_refused_first(command, tmp_path):
    assert "--sample_prompts is too long" in mindling(*command(tmp_path, sample_prompts="cat " * 99), code=2).err


def test_a_pair_is_asked_where_its_answers_differ(tmp_path, parrot):
    sides = {
        side: [user("小猫？"), reply(text), user("b"), reply("c")]
        for side, text in (("chosen", "小猫 喜欢河边"), ("rejected", "a"))
    }
    assert evaluated(parrot, write_jsonl(tmp_path / "pairs.jsonl", [sides]), "--answers")["exact_match"] == 1


@pytest.mark.parametrize(
    "pairs",
    [
        [("", "a")],
        [("no", "yes")],
        [("小猫喜欢河边", "小猫")],
        [("the old cat", "an old  cat"), ("a", "a b"), ("dog", "")],
    ],
)
def test_chrf_is_sacrebleus(pairs):
    sums = np.sum([answer_terms(reply, wanted, True)["chrf"] for reply, wanted in pairs], axis=0)
    replies, wanted = zip(*pairs, strict=True)
    assert STATISTICS["chrf"].value(sums) == pytest.approx(sacrebleu.corpus_chrf(replies, [wanted]).score)
