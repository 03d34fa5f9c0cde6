"""Every stage through CUDA's branches: on the machine's card, or else on the simulated one."""

import pytest
from cards import environment_with_a_card, has_real_card
from runs import assert_same_run, column, events, launch
from support import mindling

from mindling.model.generator import Generator
from mindling.train.options.settings import saved_settings

pytestmark = pytest.mark.gpu


def learned(run):
    return column(run, "val_loss")[-1][1] < column(run, "val_loss")[0][1]


def test_the_launch_script_trains_in_fp16_on_the_card_that_it_finds(tmp_path, command):
    said = launch(None, command(tmp_path, max_steps=6)[1:], env=environment_with_a_card())
    assert saved_settings(tmp_path)["dtype"] == "float16" and "CPU, threads" not in said
    assert column(tmp_path, "loss_scale") and learned(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        # A high rate for the embedding would turn fp16's noise in a tiny gradient into a large step.
        {"embedding_lr_factor": 0.5, "architecture": "standard", "max_seq_len": 32},
        pytest.param({"stage": "sft", "lora_rank": 2}, marks=pytest.mark.slow),
        pytest.param({"stage": "dpo"}, marks=pytest.mark.slow),
    ],
    ids=["pretrain", "lora", "dpo"],
)
def test_graphs_and_compiling_give_the_plain_result(tmp_path, command, card, options):
    options = options | {"max_steps": 8, "save_interval": 4}
    card.run(command(tmp_path / "plain", **options))
    for name, compile in (("graphs", None), ("compiled graphs", True)):
        said = card.run(command(tmp_path / name, cuda_graphs=True, compile=compile, **options)).err
        assert "Recorded CUDA graphs" in said and ("Compiled in" in said) == bool(compile)
        assert "Training without" not in said
        assert_same_run(tmp_path / name, tmp_path / "plain", tolerance=0.03)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lion", "adafactor"])
def test_an_overflow_and_a_rollback_work_under_graphs(tmp_path, command, card, optimizer):
    words = command(tmp_path, cuda_graphs=True, optimizer=optimizer, loss_scale=256, max_steps=20, save_interval=4)
    assert "Recorded CUDA graphs" in card.run(words, overflow_at=[3], nan_at=[11], device="cuda").err
    assert events(tmp_path) == ["overflow", "rollback"]
    assert learned(tmp_path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adafactor"])
def test_a_killed_run_resumes_on_the_card(tmp_path, command, card, optimizer):
    options = {"optimizer": optimizer, "max_steps": 8, "save_interval": 3, "loss_scale": 256, "resume": True}
    card.run(command(tmp_path / "whole", **options))
    card.run(command(tmp_path / "killed", **options), code=-9, kill_at=5)
    card.run(command(tmp_path / "killed", **options))
    assert events(tmp_path / "killed") == ["resume"]
    # A real card adds numbers up in no fixed order.
    assert_same_run(tmp_path / "killed", tmp_path / "whole", tolerance=0.01 if has_real_card() else 0)


def test_dropout_and_splitting_resume_and_act_under_graphs(tmp_path, command, card):
    options = {"max_steps": 8, "save_interval": 3, "loss_scale": 256, "cuda_graphs": True}
    options |= {"token_splitting": 0.2, "token_renaming": 0.4}
    card.run(command(tmp_path / "undropped", **options))
    options |= {"dropout": 0.3, "resume": True}
    assert "Recorded CUDA graphs" in card.run(command(tmp_path / "whole", **options)).err
    card.run(command(tmp_path / "killed", **options), code=-9, kill_at=5)
    card.run(command(tmp_path / "killed", **options))
    assert column(tmp_path / "whole", "loss")[0] != column(tmp_path / "undropped", "loss")[0]
    assert_same_run(tmp_path / "killed", tmp_path / "whole", tolerance=0.01 if has_real_card() else 0)


def generated(*words):
    result = mindling("generate", "--prompt", "the cat sees", "--temperature", 0, "--max_new_tokens", 8, *words)
    return result.out, result.err


@pytest.mark.parametrize("graphs", [[], ["--cuda_graphs"]], ids=["plain", "graphs"])
def test_generating_on_the_card_gives_the_text_of_the_cpu(parrot, card, graphs):
    text, notes = card.call(generated, "--model", parrot, "--device", "cuda", *graphs)
    assert text.strip() and text == generated("--model", parrot)[0]
    assert "without CUDA graphs" not in notes


def test_sft_experts_distillation_and_grpo_train_in_fp16(tmp_path, command, card):
    card.run(command(tmp_path / "experts", num_experts=4, max_steps=12))
    tuning = {"max_steps": 6, "learning_rate": 1e-3, "val_fraction": 0.05}
    card.run(command(tmp_path / "chat", "sft", model=tmp_path / "experts", **tuning))
    _, *words = command(tmp_path / "student", max_steps=12, teacher=tmp_path / "experts")
    card.run(["distill", *words])
    _, *words = command(tmp_path / "policy", "sft", model=tmp_path / "chat", max_steps=4, max_new_tokens=8)
    card.run(["grpo", *words, "--reward", "length", "repetition", "--kl_beta", 0.1])
    assert all(learned(tmp_path / run) for run in ("experts", "chat", "student"))
    assert "rollback" not in events(tmp_path / "policy") and len(column(tmp_path / "policy", "reward")) == 4


def recordings_of(words):
    record, sizes = Generator._record, []
    Generator._record = lambda self, key: sizes.append(key) or record(self, key)
    mindling(*words, "--device", "cuda")
    return sizes


def test_grpo_records_each_graph_once_and_they_see_the_new_weights(tmp_path, command, card):
    recorded = {}
    for name, graphs in (("plain", None), ("graphs", True)):
        options = {
            "max_steps": 4,
            "max_new_tokens": 6,
            "learning_rate": 0.03,
            "dtype": "float32",
            "cuda_graphs": graphs,
        }
        _, *words = command(tmp_path / name, "sft", **options)
        recorded[name] = card.call(recordings_of, ["grpo", *words, "--reward", "length", "repetition"])
    assert 0 < len(recorded["graphs"]) == len(set(recorded["graphs"]))
    assert column(tmp_path / "graphs", "tokens") == column(tmp_path / "plain", "tokens")
    norms = [dict(column(tmp_path / name, "grad_norm")) for name in recorded]
    assert norms[0][3] > 0 and norms[1] == pytest.approx(norms[0], rel=0.01)
