import json
import math
import signal
import sys
from copy import deepcopy

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from consumers import lively_model, memorize, with_template
from runs import Process, assert_same_run, column, events, flags, plotted, rows, run_ranks, saved_steps, weights
from support import corpus, mindling, tiny_model, write_jsonl

from mindling.model.folder import load_model, save_model
from mindling.model.record import read_stages
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.batching.rollouts import RolloutBatch
from mindling.train.options.settings import saved_settings
from mindling.train.rollout.source import advantages_of
from mindling.train.rollout.user_code import Tools, UserCode
from mindling.train.update import WeightUpdater

QUICK = {"max_steps": 30, "learning_rate": 0.02, "batch_size": 32, "max_new_tokens": 3}
FUNCTIONS = '''
import json, os, pathlib
import torch

def low_ids(completion_ids, **kwargs):
    return [sum(token < 200 for token in ids) / len(ids) for ids in completion_ids]

async def topic(completions, topic):
    return torch.tensor([float(each == "a") for each in topic])

def noting(prompts, completions, completion_ids, answer, trainer_state, **kwargs):
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        for row in zip(prompts, completions, answer, kwargs["topic"]):
            print(json.dumps(row), file=file)
    return [None] * len(prompts)

def constant(completions, **kwargs):
    return [0.1] * len(completions)

def fragile(completion_ids, trainer_state, **kwargs):
    if trainer_state.global_step >= int(os.environ.get("FAIL_AT", 99)) and os.environ.get("RANK", "1") == "1":
        return eval(os.environ["FAIL_WITH"])
    return low_ids(completion_ids)

def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b
'''


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.fixture
def grpo(tmp_path, base_model, functions):
    prompts = [{"prompt": text, "topic": "ab"[index % 2]} for index, text in enumerate(corpus(120, longest=4))]
    usual = {"model": base_model, "data_path": write_jsonl(tmp_path / "prompts.jsonl", prompts), "val_fraction": 0.25}
    usual |= {"batch_size": 6, "accumulation_steps": 2, "num_generations": 4, "max_seq_len": 48, "max_new_tokens": 6}
    usual |= {"log_interval": 1, "num_threads": 1, "learning_rate": 3e-3, "max_steps": 8, "dtype": "float32"}

    def words(name="run", reward=("low_ids",), **options):
        reward = [f"{functions}:{each}" if f"def {each}(" in FUNCTIONS else each for each in reward]
        return ["grpo", *flags(**usual | {"out_dir": tmp_path / name, "reward": reward} | options)]

    return words


@pytest.fixture
def updates(monkeypatch):
    """Each update's micro-batches, its result, the weights before it, and its gradient."""
    seen, accumulate = [], WeightUpdater.accumulate_gradient

    def noting(self, micro_batches, count):
        model = self.objective.model
        sums = accumulate(self, micro_batches, count)
        means = dict(zip(self.objective.figures, (sums / count).tolist(), strict=True))
        gradient = {name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad}
        seen.append((micro_batches, means, deepcopy(model.state_dict()), gradient))
        return sums

    monkeypatch.setattr(WeightUpdater, "accumulate_gradient", noting)
    return seen


@pytest.mark.parametrize(("loss_type", "beta"), [("dapo", 0), ("dapo", 0.3), ("grpo", 0.3), ("cispo", 0.3)])
def test_advantages_loss_and_gradient_are_trls(grpo, updates, tmp_path, tokenizer, loss_type, beta):
    """TRL is handed the replies of a real run, and makes its own advantages, old and reference probabilities."""
    model = lively_model()
    model.embed_tokens.weight.data *= 0.3
    save_model(tmp_path / "start", model, with_template(tokenizer))
    (tmp_path / "start/generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(100, 160)]}))
    ours = {"loss_type": loss_type, "temperature": 0.7, "epsilon_high": 1.1 if loss_type == "cispo" else 0.28}
    ours |= {"num_iterations": 2}
    mindling(*grpo(model=tmp_path / "start", kl_beta=beta, max_steps=4, warmup_steps=0, learning_rate=0.01, **ours))
    rollouts = [each for batch in updates[2][0] for each in batch.rollouts]
    prompts = [each.ids[: each.written.index(True)] for each in rollouts]
    replies = [each.ids[each.written.index(True) :] for each in rollouts]
    assert len(set(map(len, replies))) > 2 and updates[3][1]["clipped"] > 0.05

    trainer = trl.GRPOTrainer(
        str(tmp_path / "start"),
        reward_funcs=UserCode().function("--reward", f"{tmp_path / 'mine.py'}:low_ids"),
        args=trl.GRPOConfig(
            tmp_path / "trl",
            **ours,
            beta=beta,
            num_generations=4,
            per_device_train_batch_size=12,
            use_bias_correction_kl=False,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a"] * 12}),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "start"),
    )
    trainer._tokenize_prompts = lambda _: (prompts, None, {})
    trainer._generate_single_turn = lambda *_, **__: (replies, None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train().model.load_state_dict(updates[2][2])
    inputs = trainer._generate_and_score_completions([{"prompt": "a"}] * 12)
    assert [each.advantage for each in rollouts] == pytest.approx(inputs["advantages"].tolist(), abs=1e-5)
    for _, means, state, gradient in updates[2:]:  # With fresh replies, and with the same ones after an update.
        trainer.model.model.load_state_dict(state)
        trainer.model.zero_grad()
        (loss := trainer._compute_loss(trainer.model, inputs)).backward()
        assert means["loss"] == pytest.approx(loss.item(), abs=1e-5)
        theirs = {name: weight.grad for name, weight in trainer.model.model.named_parameters()}
        torch.testing.assert_close(gradient, theirs, atol=1e-5, rtol=1e-3)


@pytest.fixture(autouse=True)
def nothing_left_behind(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # A reward's file adds its folder.
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # TRL keeps its own.


def test_it_learns_and_logs_each_reward_with_its_weight(grpo, tmp_path):
    said = mindling(*grpo(reward=["low_ids", "topic", "repetition"], reward_weights=[2, 0.5, 0], **QUICK)).err
    logged = rows(tmp_path / "run", "reward")
    assert logged[0]["reward_low_ids"] < 0.6 and logged[-1]["reward_low_ids"] > 0.8
    assert all(row["reward"] == pytest.approx(2 * row["reward_low_ids"] + row["reward_topic"] / 2) for row in logged)
    assert "step 25: held-out reward" in said and "Not used" not in said
    assert "Held-out reward" in plotted(tmp_path / "run")


def test_equal_rewards_change_nothing_and_the_run_says_why(grpo, tmp_path, base_model):
    assert not advantages_of(np.full((2, 3), 0.1)).any()
    said = mindling(*grpo(reward=["constant"], max_steps=3, dtype="float16", val_fraction=0.05)).err
    assert said.count("In 100% of the groups all replies earn the same reward") == 1
    assert column(tmp_path / "run", "equal_groups") == [(1, 1), (2, 1), (3, 1)] and not events(tmp_path / "run")
    torch.testing.assert_close(
        load_model(tmp_path / "run").model.state_dict(), load_model(base_model).model.state_dict()
    )


@pytest.mark.parametrize("options", [{"dtype": "float16", "lora_rank": 2}, {"num_iterations": 2}])
def test_a_killed_run_resumes_exactly(grpo, tmp_path, options):
    options = options | {"kl_beta": 0.1, "save_interval": 3, "eval_interval": 4, "val_fraction": 0.05}
    mindling(*grpo("whole", **options))
    Process(grpo(**options), kill_at=4).wait(-signal.SIGKILL)
    assert "--reward was ['low_ids']" in mindling(*grpo(reward=["length"], resume=True, **options), code=2).err
    mindling("grpo", "--out_dir", tmp_path / "run", "--resume")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert all(column(tmp_path / "run", key) == column(tmp_path / "whole", key) != [] for key in ("val_reward", "kl"))


def test_two_processes_match_one_when_a_group_spans_them_and_the_epoch_ends_unevenly(grpo, tmp_path, tokenizer):
    save_model(tmp_path / "experts", tiny_model(qk_norm=True, num_experts=2), tokenizer)
    data = write_jsonl(tmp_path / "few.jsonl", [{"prompt": text} for text in corpus(7, longest=4)])
    options = {"model": tmp_path / "experts", "data_path": data, "val_path": data, "num_iterations": 2, "eps": 1e-4}
    mindling(*grpo("one", **options))
    run_ranks(grpo("two", **options, accumulation_steps=1))
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-5)
    assert column(tmp_path / "two", "val_reward") == column(tmp_path / "one", "val_reward")


def test_a_large_group_takes_more_micro_batches_and_pieces_change_nothing(grpo, updates, monkeypatch):
    assert (
        "--accumulation_steps 7\n      An update has to hold 40 rows."
        in mindling(*grpo(num_generations=40, max_steps=1)).err
    )
    assert [len(batch.ids) for batch in updates[0][0]] == [6] * 6 + [4]
    pieces = RolloutBatch.pieces
    monkeypatch.setattr(RolloutBatch, "pieces", lambda self, count: pieces(self, 4))
    mindling(*grpo("pieces", num_generations=40, max_steps=1))
    torch.testing.assert_close(updates[1][1:], updates[0][1:])


def test_an_epoch_asks_each_prompt_once_and_never_a_held_out_one(grpo, tmp_path):
    mindling(*grpo(reward=["noting"], max_steps=None, num_generations=2, max_new_tokens=1, eval_interval=99))
    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    asked = [prompt[0]["content"] for prompt, *_ in seen]
    held_out, trained, at_the_end = asked[:30], asked[30:210:2], asked[210:]
    assert sorted(held_out + trained) == sorted(corpus(120, longest=4))
    assert at_the_end == held_out * 2  # For the last weights, and for their average.
    assert all(topic == "ab"[int(prompt[0]["content"].split()[-1][:-1]) % 2] for prompt, _, _, topic in seen)


@pytest.mark.parametrize(
    ("step", "failure", "cause"),
    [
        (3, "1 / 0", "raised ZeroDivisionError"),
        (0, "None", "returned None"),
        (4, "[float('nan')] * len(completion_ids)", "returned [nan"),
        (3, "['1'] * len(completion_ids)", "returned ['1'"),
        (8, "[1.0]", "returned [1.0]"),
    ],
)
def test_a_faulty_reward_stops_the_run_with_a_checkpoint(grpo, tmp_path, monkeypatch, step, failure, cause):
    words = grpo(reward=["fragile"], eval_interval=4)
    with monkeypatch.context() as failing:
        failing.setenv("FAIL_AT", str(step))
        failing.setenv("FAIL_WITH", failure)
        said = mindling(*words, code=2).err
    assert f"reward function fragile {cause}" in said and saved_steps(tmp_path / "run")[-1] == step
    mindling(*words, "--resume")
    mindling(*grpo("whole", eval_interval=4))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_reward_that_fails_on_one_process_stops_both(grpo, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "2")
    monkeypatch.setenv("FAIL_WITH", "1 / 0")
    first, _ = run_ranks(grpo(reward=["fragile"], accumulation_steps=1), code=2)
    assert "fragile raised ZeroDivisionError" in first.err and saved_steps(tmp_path / "run")[-1] == 2


def test_the_guard_follows_the_held_out_reward(grpo, tmp_path):
    """With its last norm turned round, the model says what it liked least. The loss shows nothing of that."""
    said = Process(grpo(**QUICK, eval_interval=5, save_interval=5), blow_up_at=25).wait().err
    assert "rollback: the held-out reward fell from" in said and events(tmp_path / "run") == ["rollback"]
    assert min(reward for step, reward in column(tmp_path / "run", "val_reward") if step >= 20) > 0.8


def test_weights_that_are_not_finite_are_rolled_back(grpo, tmp_path):
    Process(grpo(save_interval=2), nan_weights_after=5).wait()
    assert events(tmp_path / "run") == ["rollback"] and math.isfinite(column(tmp_path / "run", "reward")[-1][1])


def test_the_result_has_the_highest_held_out_reward(grpo, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "0")
    monkeypatch.setenv("FAIL_WITH", "[-abs(trainer_state.global_step - 4) / 100] * len(completion_ids)")
    said = mindling(*grpo(reward=["fragile"], eval_interval=2)).err
    assert read_stages(tmp_path / "run/model")[-1]["steps"] == 4 and "at step 4 of 8, which did best on 30" in said


def test_tool_results_are_read_but_not_trained(grpo, updates, functions, tmp_path, tokenizer):
    tools = Tools([f"{functions}:add"], UserCode()).descriptions
    assert json.loads(tools[0])["function"]["parameters"]["required"] == ["a"]
    calls = ('{"name": "add", "arguments": {"a": 6}}', '{"name": "cat", "arguments": {}}')
    results = [Message("tool", "7"), Message("tool", '{"error": "there is no tool named cat"}')]
    chat = (Message("user", "cat?"), Message("assistant", "", tool_calls=calls), *results, Message("assistant", "7"))
    (turns,) = ChatFormat.of(tokenizer).encode([Chat(chat, tools)])
    ids = [token for turn in turns for token in turn.ids][:-1]
    trained = [index in turn.trained for turn in turns for index in range(len(turn.ids))][:-1]
    save_model(tmp_path / "caller", memorize(tiny_model(hidden_size=64), [ids], 150, 5e-3), tokenizer)
    data = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "cat?", "answer": 7, "topic": "a"}])
    options = {"model": tmp_path / "caller", "data_path": data, "tools": f"{functions}:add", "temperature": 0.01}
    options |= {"max_steps": 1, "max_seq_len": 1024, "max_new_tokens": 200, "reward": ["exact_answer", "noting"]}

    mindling(*grpo(**options))
    rollout = updates[0][0][0].rollouts[0]
    assert (rollout.ids, rollout.written, rollout.figures["reward"]) == (ids, trained, 1)
    _, completion, answer, _ = json.loads((tmp_path / "seen.jsonl").read_text().splitlines()[0])
    assert [turn["role"] for turn in completion] == ["assistant", "tool", "tool", "assistant"] and answer == 7
    assert completion[0]["tool_calls"][0]["function"] == json.loads(calls[0])
    mindling(*grpo("one turn", **options, max_turns=1))
    rollout = updates[1][0][0].rollouts[0]
    assert (rollout.ids, rollout.figures["reward"]) == (ids[: trained.index(False, trained.index(True))], 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": ["exact"]}, "nor one of exact_answer"),
        ({"reward": ["absent.py:f"]}, "names no Python file"),
        ({"reward": ["exact_answer"]}, "the row has no answer"),
        ({"reward": ["tool_call"]}, "Pass --tools"),
        ({"reward": ["thinking_format"], "no_thinking": True}, "under --no_thinking"),
        ({"reward": ["length", "length"]}, "the same name"),
        ({"reward_weights": [1, 2]}, "one number for each --reward"),
        ({"num_generations": 1}, "at least 2"),
        ({"max_seq_len": 8}, "Raise --max_seq_len"),
    ],
)
def test_mistakes_are_refused_before_the_run(grpo, tmp_path, options, cause):
    assert cause in mindling(*grpo(**options), code=2).err and not (tmp_path / "run").exists()


@pytest.fixture
def on_answers(grpo, tmp_path):
    def words(answers, *more, **options):
        data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "cat?", "answer": answer} for answer in answers])
        return [
            word for word in grpo(reward=more, data_path=data, max_steps=1, **options) if more or word != "--reward"
        ]

    return words


@pytest.mark.parametrize(
    ("answers", "reward"),
    [
        (["3 bags of 4 are 3*4=<<3*4=12>>12 plums.\n#### 12", "9-4=5 are left.\n#### 5"], "final_number"),
        ([12.0, "3/4", r"\frac{1}{3}", "24 m²", "25%", "3个", r"2\sqrt{3}"], "final_number"),
        (["R2", "B 52", "2024-05-04"], "exact_answer"),
        (["cat", 12], "exact_answer"),
    ],
)
def test_with_no_reward_given_one_that_suits_the_answers_is_named_and_kept(on_answers, tmp_path, answers, reward):
    assert f"{reward}, since the answers" in mindling(*on_answers(answers, max_new_tokens=12)).err
    assert saved_settings(tmp_path / "run")["reward"] == [reward]


@pytest.mark.parametrize(
    ("answers", "rewards", "cause"),
    [
        (["pike", "heron", 3], ["final_number"], "2 of the 3 rows checked, where the answer has no number"),
        (["the old dog runs near the small green house"], ["exact_answer"], "Raise --max_new_tokens"),
        (["the old dog runs. " * 9], [], "The answers are long texts"),
        ([None], [], "no answers to reward"),
    ],
)
def test_a_reward_that_the_answers_cannot_earn_is_refused(on_answers, tmp_path, answers, rewards, cause):
    assert cause in mindling(*on_answers(answers, *rewards), code=2).err and not (tmp_path / "run").exists()


def test_a_long_prompt_gets_room_for_its_reply(grpo, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "dog " * 600}])
    mindling(*grpo(data_path=data, max_seq_len=None, max_steps=1, batch_size=2))
    assert saved_settings(tmp_path / "run")["max_seq_len"] == 640
