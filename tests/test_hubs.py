"""The real clients of ModelScope and of the Hub, against servers on loopback."""

import json
import shutil

import pytest
import torch
import transformers
from hub_server import DROP, GATED, Repository, loopback_hub
from modelscope_server import HALF, loopback_modelscope
from runs import assert_same_run
from support import contents, mindling

from mindling.model.folder import load_model


def repository_of(folder):
    return Repository(files={str(name): data for name, data in contents(folder).items()})


@pytest.fixture
def modelscope(tmp_path, base_model, text_file):
    with loopback_modelscope(tmp_path) as server:
        images = {f"images/{number}.png": b"x" for number in range(450)}  # So that the data is on the third page.
        data = {"data/train.jsonl": text_file.read_bytes(), "data/test.jsonl": b'{"text": "a"}'}
        server.repositories |= {"lab/data": Repository(files=images | data), "lab/model": repository_of(base_model)}
        yield server


def rows_in(said):
    return json.loads(next(line for line in said.splitlines() if line.startswith("{")))["rows"]


@pytest.mark.parametrize(
    "path", ["ms://lab/data", "ms://datasets/lab/data/data/train.jsonl", "ms://lab/data/**/t*.jsonl"]
)
def test_data_and_a_tokenizer_from_modelscope(modelscope, path):
    assert rows_in(modelscope.run("inspect", "--data_path", path, "--tokenizer", "ms://lab/model", "--json")) == 400
    fetched = " ".join(path for _, path in modelscope.requests)
    assert "PageNumber=3" in fetched and not any(word in fetched for word in (".png", "test.jsonl", "safetensors"))


def test_a_run_from_modelscope_survives_a_dropped_download_and_resumes_with_no_network(
    modelscope, command, tmp_path, base_model
):
    shape = dict.fromkeys(["tokenizer", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"])
    settings = {"max_steps": 4, "save_interval": 2, **shape}
    mindling(*command(tmp_path / "local", model=base_model, **settings))
    modelscope.faults["FilePath=data"] = HALF
    modelscope.run(
        *command(tmp_path / "run", model="ms://lab/model", data_path="ms://lab/data/data/train.jsonl", **settings)
    )
    assert not modelscope.faults
    for later in ("model", "checkpoints/step-000004"):
        shutil.rmtree(tmp_path / "run" / later)
    modelscope.faults["/"] = DROP
    modelscope.run("pretrain", "--out_dir", tmp_path / "run", "--resume")
    assert_same_run(tmp_path / "run", tmp_path / "local")
    modelscope.run("generate", "--model", "ms://lab/model", "--max_new_tokens", 1)


@pytest.mark.parametrize(("fault", "words"), [(403, "Apply for access first"), (DROP, "network")])
def test_a_refusal_or_a_dropped_connection_is_explained(modelscope, fault, words):
    modelscope.faults["/lab/"] = fault
    for command in (["inspect", "--data_path", "ms://lab/data"], ["generate", "--model", "ms://lab/model"]):
        assert words in modelscope.run(*command, code=2).rpartition("Error: ModelScope did not provide")[2]


def test_push_to_modelscope(modelscope, base_model, tmp_path):
    push = ["push", "--model", base_model, "--repo_id", "ms://ada/tiny"]
    assert "MODELSCOPE_API_TOKEN" in modelscope.run(*push, code=2, token="wrong")
    assert f"{modelscope.url}/models/ada/tiny" in modelscope.run(*push)
    pushed, ids = modelscope.repositories["ada/tiny"], torch.arange(9)[None]
    assert pushed.private and modelscope.created["License"] == "other"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(pushed.write_to(tmp_path / "pushed"))
    torch.testing.assert_close(theirs(ids).logits, load_model(base_model).model(ids), atol=1e-5, rtol=0)
    assert b"--model ms://ada/tiny" in pushed.files["README.md"]

    pushed.files |= {"chat_template.jinja": b"of an earlier model", "notes.txt": b"the user's"}
    modelscope.run(*push)
    assert {"chat_template.jinja", "notes.txt"} & set(pushed.files) == {"notes.txt"}
    pushed.private = False
    assert "is public" in modelscope.run(*push, code=2)


@pytest.mark.parametrize("fault", [403, DROP])
def test_a_failed_push_to_modelscope_says_how_to_retry(modelscope, base_model, fault):
    modelscope.faults["/commit/"] = fault
    said = modelscope.run("push", "--model", base_model, "--repo_id", "ms://ada/tiny", code=2)
    assert "ModelScope did not take" in said and "To retry" in said


@pytest.mark.parametrize("path", ["hf://lab/data/a.jsonl", "hf://lab/data", "hf://lab/data/*.jsonl"])
def test_a_cached_file_of_the_hub_needs_no_network(tmp_path, inspector, text_file, path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its attempts.
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/data"] = Repository(files={"a.jsonl": text_file.read_bytes()})
        assert inspector.report(path)["rows"] == 400
        hub.faults["/"] = DROP
        assert inspector.report(path)["rows"] == 400
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert inspector.report(path)["rows"] == 400
        assert "in the cache" in inspector.refusal("hf://lab/data/other.jsonl")


def test_a_partly_cached_data_set_is_refused_with_no_network(tmp_path, inspector, text_file, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("MINDLING_CACHE", str(tmp_path / "ours"))
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/data"] = Repository(files=dict.fromkeys(["a.jsonl", "b.jsonl"], text_file.read_bytes()))
        inspector.report("hf://lab/data/a.jsonl")
        hub.faults["/"] = DROP
        said = inspector.refusal("hf://lab/data")
        assert "1 of its 2 files never reached the cache, such as b.jsonl" in said
        assert inspector.report(said.rpartition("--data_path ")[2].strip())["rows"] == 400
        assert inspector.report("hf://lab/data/a*.jsonl")["rows"] == 400
        shutil.rmtree(tmp_path / "ours")
        assert "may not all be in the cache" in inspector.refusal("hf://lab/data")


def test_a_run_on_a_whole_data_set_resumes_with_no_network_and_no_list_of_its_files(
    tmp_path, command, text_file, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("MINDLING_CACHE", str(tmp_path / "ours"))
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/data"] = Repository(files={"a.jsonl": text_file.read_bytes()})
        mindling(*command(tmp_path / "run", data_path="hf://lab/data", max_steps=1))
        hub.faults["/"] = DROP
        shutil.rmtree(tmp_path / "ours", ignore_errors=True)
        assert "Finished: 2" in mindling("pretrain", "--out_dir", tmp_path / "run", "--resume", "--max_steps", 2).err


@pytest.mark.parametrize("words", [["inspect", "--data_path", "hf://lab/gated"], ["generate", "--model", "lab/gated"]])
def test_a_gated_repository_gives_the_hubs_reason(tmp_path, base_model, words):
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/gated"] = repository_of(base_model)
        hub.faults["/resolve/"] = GATED
        assert "awaiting a review" in mindling(*words, code=2).err
