"""Mindling deletes only what it made and no longer needs, and gives no wrong result in silence."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from runs import Process, assert_same_run, column, saved_steps
from support import contents, corpus, mindling, write_jsonl

from mindling.errors import MindlingError
from mindling.files import write_json
from mindling.model.folder import load_model
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.files import sources
from mindling.train.update import WeightUpdater

SHORT = {"max_steps": 9, "save_interval": 3}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("keeping")
    mindling(*command(folder / "finished", **SHORT))
    Process(command(folder / "stopped", **SHORT), kill_at=8).wait(code=-9)
    return folder


@pytest.fixture
def finished(runs, tmp_path):
    return shutil.copytree(runs / "finished", tmp_path / "finished")


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "stopped")


def resume(run, *flags, stage="pretrain", code=0):
    return mindling(stage, "--out_dir", run, "--resume", *flags, code=code).err


def same_weights(first, second):
    ours, theirs = (load_model(name).model.state_dict() for name in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_checkpoint_that_is_passed_over_is_set_aside(stopped, runs):
    with (stopped / "checkpoints/step-000006/training_state.json").open("a") as file:
        file.write("\n")
    before = contents(stopped / "checkpoints/step-000006")
    assert "set-aside" in resume(stopped)
    assert contents(stopped / "checkpoints/set-aside/step-000006") == before
    assert_same_run(stopped, runs / "finished")


def test_pruning_spares_a_file_of_the_users(stopped):
    (stopped / "checkpoints/step-000003/notes.txt").write_text("mine")
    (stopped / "checkpoints/step-000006/.DS_Store").write_text("litter")
    resume(stopped, "--keep_checkpoints", 1)
    assert [path.name for path in (stopped / "checkpoints/set-aside").iterdir()] == ["step-000003"]
    assert (stopped / "checkpoints/set-aside/step-000003/notes.txt").read_text() == "mine"


def test_extending_keeps_each_earlier_result_and_explains_the_rate(finished):
    (finished / "model/README.md").write_text("mine")
    first = contents(finished / "model")
    said = resume(finished, "--max_steps", 20)
    assert str(finished / "model-step-000009") in said.partition("step 10,")[0]
    assert f"goes on at {dict(column(finished, 'lr'))[10]:.1g}"[:-1] in said
    second = contents(finished / "model")
    resume(finished, "--max_steps", 22)
    assert (contents(finished / "model-step-000009"), contents(finished / "model-step-000020")) == (first, second)


def test_a_lowered_limit_does_not_leave_an_older_model_in_place(finished):
    Process(["pretrain", "--out_dir", finished, "--resume", "--max_steps", 30], kill_at=8).wait(code=-9)
    resume(finished, "--max_steps", 15)
    assert same_weights(finished, finished / "checkpoints/step-000015")
    assert column(finished, "val_loss")[-1][0] == 15
    assert "already finished" in resume(finished)


@pytest.mark.parametrize("resuming", [None, True])
@pytest.mark.parametrize(
    "theirs",
    [
        {"config.toml": "# Mine.\nbatch_size = 2\n"},
        {"config.toml": "lr = 1\n", "metrics.jsonl": '{"epoch": 1}\n'},
        {"checkpoints/epoch-1.pt": "x", "metrics.jsonl": '{"step": 1}\n'},
        {"checkpoints/step-000100/weights.pt": "x", "checkpoints/.step-tmp/x": "x"},
    ],
    ids=["a config", "a config and metrics", "checkpoints", "checkpoints named like ours"],
)
def test_a_folder_that_is_not_our_run_is_left_alone(tmp_path, command, theirs, resuming):
    for name, text in theirs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    assert "another --out_dir" in mindling(*command(tmp_path, resume=resuming), code=2).err
    assert contents(tmp_path) == before


def test_an_edited_config_is_followed_and_kept(stopped):
    edited = "# Longer.\n" + (stopped / "config.toml").read_text().replace("max_steps = 9", "max_steps = 11")
    (stopped / "config.toml").write_text(edited)
    resume(stopped)
    resume(stopped, "--max_steps", 12)
    assert [path.read_text() for path in stopped.glob("config-*")] == [edited]
    assert (stopped / "model-step-000011").is_dir()


def test_the_base_model_is_no_place_for_a_run(tmp_path, command, base_model):
    base = shutil.copytree(base_model, tmp_path / "base")
    assert "is --model itself" in mindling(*command(base, "sft", model=base), code=2).err
    assert contents(base) == contents(base_model)
    shutil.copytree(base_model, tmp_path / "run/model")
    assert "is --model itself" in mindling(*command(tmp_path / "run/model", "sft", model=tmp_path / "run"), code=2).err


@pytest.mark.parametrize("out_dir", [None, "runs/typo"])
def test_resuming_nothing_does_not_start_the_sample(tmp_path, monkeypatch, out_dir):
    monkeypatch.chdir(tmp_path)
    assert "to resume" in mindling("pretrain", "--resume", *(["--out_dir", out_dir] if out_dir else []), code=2).err
    assert not list(tmp_path.iterdir())


def test_lines_of_others_in_the_metrics_are_kept_and_harmless(stopped):
    theirs = ['{"note": "changed the fan"}', "[1, 2]", "# a remark", '{"step": "x"}', '{"step": 1, "loss": "n/a"}']
    theirs.append('{"step": 8, "note": "a line of mine, about a step that is run again"}')
    with (stopped / "metrics.jsonl").open("a") as file:
        file.writelines(f"{line}\n" for line in theirs)
    mindling("plot", stopped)
    resume(stopped)
    assert set(theirs) <= set((stopped / "metrics.jsonl").read_text().splitlines())


def test_a_damaged_checkpoint_is_never_taken_for_a_model(stopped, tmp_path):
    newest = stopped / "checkpoints/step-000006"
    (newest / "training_state.safetensors").unlink()  # To save space. The model is as whole as ever.
    assert same_weights(stopped, newest)
    file = newest / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "Passing over" in mindling("export", "--model", stopped, "--out", tmp_path / "out").err
    assert same_weights(tmp_path / "out", stopped / "checkpoints/step-000003")
    assert "damaged" in mindling("generate", "--model", newest, code=2).err


@pytest.fixture
def adapted(finished, tmp_path, command):
    mindling(*command(tmp_path / "lora", "sft", model=finished, lora_rank=2, learning_rate=0.01, **SHORT))
    return tmp_path / "lora"


def test_export_never_writes_over_what_it_reads(finished, adapted):
    before = contents(finished)
    for model, out in [(finished, finished / "model"), (adapted / "adapter", adapted / "starting-model")]:
        assert "being exported" in mindling("export", "--model", model, "--out", out, "--overwrite", code=2).err
        gguf = ["--format", "gguf", "--out", out / "model.safetensors", "--overwrite"]
        assert "being exported" in mindling("export", "--model", model, *gguf, code=2).err
    assert contents(finished) == before


def test_export_fills_a_folder_that_cannot_be_replaced(finished, tmp_path):
    """A mount point cannot be renamed, so it has to be the same folder afterwards."""
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    inode = (tmp_path / "disk").stat().st_ino
    for again in ([], ["--overwrite"]):
        mindling("export", "--model", finished, "--out", tmp_path / "disk", *again)
        assert (tmp_path / "disk").stat().st_ino == inode
        assert contents(tmp_path / "disk") == contents(finished / "model")


def test_a_lora_checkpoint_holds_the_adapter_alone_and_opens(adapted):
    last = adapted / "checkpoints/step-000009"
    assert {path.name for path in last.rglob("*.safetensors")} == {
        "adapter_model.safetensors",
        "training_state.safetensors",
    }
    assert same_weights(last, adapted)
    assert mindling("chat", "--model", last, "--prompt", "the cat", "--max_new_tokens", 2).out


@pytest.mark.parametrize("older_record", [False, True])
def test_an_adapter_gets_the_base_that_it_was_trained_on_or_none(finished, adapted, older_record):
    if older_record:
        record = json.loads((adapted / "adapter/training_record.json").read_text())
        del record["stages"][-1]["base_fingerprint"]
        (adapted / "adapter/training_record.json").write_text(json.dumps(record))
    # The first release kept no copy of the base.
    shutil.rmtree(adapted / "starting-model")
    settings = json.loads((adapted / "adapter/adapter_config.json").read_text())
    write_json(adapted / "adapter/adapter_config.json", settings | {"base_model_name_or_path": str(finished)})
    resume(finished, "--max_steps", 30)
    assert same_weights(adapted / "adapter", adapted)
    shutil.rmtree(finished / "model-step-000009")
    with pytest.raises(MindlingError, match="trained on other weights"):
        load_model(adapted / "adapter")


@pytest.mark.parametrize("fate", ["trained further", "deleted"])
def test_a_full_sft_run_resumes_without_its_base(finished, tmp_path, command, fate):
    whole, broken = (command(tmp_path / name, "sft", model=finished, **SHORT) for name in ("whole", "broken"))
    mindling(*whole)
    Process(broken, kill_at=5).wait(code=-9)
    resume(finished, "--max_steps", 12) if fate == "trained further" else shutil.rmtree(finished)
    resume(tmp_path / "broken", stage="sft")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert contents(tmp_path / "broken/model") == contents(tmp_path / "whole/model")


def test_dpo_without_a_copy_of_its_reference_finds_where_it_went(finished, tmp_path, command):
    whole, broken = (command(tmp_path / name, "dpo", model=finished, **SHORT) for name in ("whole", "broken"))
    mindling(*whole)
    Process(broken, kill_at=5).wait(code=-9)
    resume(finished, "--max_steps", 12)
    shutil.rmtree(tmp_path / "broken/starting-model", ignore_errors=True)
    (finished / "model-step-000009").rename(tmp_path / "away")
    shutil.rmtree(finished / "checkpoints")
    assert "needs the weights that it began with" in resume(tmp_path / "broken", stage="dpo", code=2)
    (tmp_path / "away").rename(finished / "model-step-000009")
    resume(tmp_path / "broken", stage="dpo")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("stage", "lora_rank"), [("sft", 2), ("dpo", 0)])
def test_a_run_outlives_the_checkpoint_that_it_started_from(stopped, tmp_path, command, stage, lora_rank):
    settings = {"model": stopped / "checkpoints/step-000003", "lora_rank": lora_rank, **SHORT}
    mindling(*command(whole := tmp_path / "whole", stage, **settings))
    Process(command(tmp_path / "broken", stage, **settings), kill_at=5).wait(code=-9)
    resume(stopped, "--keep_checkpoints", 1)
    assert not settings["model"].exists()
    resume(tmp_path / "broken", stage=stage)
    assert_same_run(tmp_path / "broken", whole)
    assert same_weights(whole / "checkpoints/step-000009", whole)


@pytest.fixture
def changing(tmp_path, command, monkeypatch):
    """Runs on a file of many pools, which `change` alters during the third update."""
    monkeypatch.setattr(BatchMaker, "pool_bytes", 2000)
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in [*corpus(200), " ".join(corpus(40, seed=1))]])
    data.write_bytes(data.read_bytes()[:-1])  # With no line break at its end, even the last line grows.
    mindling(*command(tmp_path / "whole", data_path=data, epochs=1))

    def run(change, code):
        update, done = WeightUpdater.update, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                WeightUpdater, "update", lambda *args: done.append(len(done) == 2 and change(data)) or update(*args)
            )
            return mindling(*command(tmp_path / "run", data_path=data, epochs=1), code=code).err

    return run


def append(path):
    with path.open("a") as file:
        file.write('\n{"text": "a new row"}\n')


def test_a_file_that_is_appended_to_changes_nothing(changing, tmp_path):
    assert "has grown" in changing(append, code=0)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("fate", ["edited", "shortened", "deleted"])
def test_a_file_that_changes_ends_the_run_saved(changing, tmp_path, fate):
    before = (tmp_path / "d.jsonl").read_bytes()
    changes = {
        "edited": lambda path: path.write_bytes(before.replace(b"cat", b"bat", 1)),
        "shortened": lambda path: path.write_bytes(before[:5000]),
        "deleted": lambda path: path.unlink(),
    }
    said = changing(changes[fate], code=2)
    assert saved_steps(tmp_path / "run")[-1] == column(tmp_path / "run", "loss")[-1][0] >= 3
    assert "d.jsonl" in said.splitlines()[-1]
    (tmp_path / "d.jsonl").write_bytes(before)
    append(tmp_path / "d.jsonl")
    assert "has grown" in resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_an_edit_between_the_samples_of_a_large_file_is_noticed(tmp_path, command, text_file, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 64)
    data = shutil.copy(text_file, tmp_path / "d.jsonl")
    mindling(*command(tmp_path / "run", data_path=data, max_steps=2))
    content = data.read_bytes()
    data.write_bytes(
        content[:100]
        + content[100:500].replace(b"0", b"1").replace(b"e", b"a").replace(b"taxt", b"text")
        + content[500:]
    )
    assert "d.jsonl has changed" in resume(tmp_path / "run", "--max_steps", 3, code=2)


@pytest.mark.parametrize("data_path", ["*.jsonl", ".", "**/*.jsonl"])
@pytest.mark.parametrize("out_dir", ["runs/base", "."])
def test_a_run_resumes_inside_its_data_folder_whatever_that_is_called(
    tmp_path, command, text_file, monkeypatch, data_path, out_dir
):
    (tmp_path / "[2025] project").mkdir()
    monkeypatch.chdir(tmp_path / "[2025] project")
    shutil.copy(text_file, "text.jsonl")
    mindling(*command(out_dir, data_path=data_path, max_steps=2))
    resume(out_dir, "--max_steps", 3)
    assert load_model(out_dir).stages[-1]["data"] == ["text.jsonl"]


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "3 seconds"),
        ("{% set n = namespace(s='a') %}{% for _ in range(31) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "256 MB"),
        ("{{ 'a' * 1000000 }}", "200,000 characters"),
    ],
)
def test_a_chat_template_has_limits(tokenizer, template, limit):
    with pytest.raises(MindlingError, match=limit):
        ChatFormat.of(replace(tokenizer, chat_template=template))
