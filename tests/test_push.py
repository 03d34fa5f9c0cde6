import json
import re
import shlex
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from consumers import lively_model, memorize, with_template
from hub_server import DROP, TOKEN, Repository, loopback_hub
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import mindling, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from mindling.errors import MindlingError
from mindling.exchange.hub import check_login
from mindling.model.folder import load_model, save_model, write_stages
from mindling.tokenizer.chat import ChatFormat

PRETRAIN = {
    "stage": "pretrain",
    "steps": 1200,
    "tokens": 3456789,
    "data": ["stories.jsonl"],
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "max_seq_len": 512,
    "lora_rank": 0,
    "base": None,
    "held_out": {"val_loss": 2.345, "val_perplexity": 10.433, "val_bits_per_byte": 1.111},
}
DPO = PRETRAIN | {"stage": "dpo", "lora_rank": 8, "held_out": {"val_loss": 0.5, "val_reward_accuracy": 0.75}}
UPLOADED = {
    "README.md",
    "chat_template.jinja",
    "config.json",
    "curves.png",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "training_record.json",
}


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with loopback_hub(tmp_path) as server:
        yield server


@pytest.fixture
def run(tmp_path, tokenizer):
    run = tmp_path / "my run"
    save_model(run / "model", lively_model(), with_template(tokenizer), [PRETRAIN, DPO])
    shutil.copytree(run / "model", run / "checkpoints" / "step-000010")
    for private in ("config.toml", "metrics.jsonl", "model/.env", "checkpoints/step-000010/optimizer.safetensors"):
        (run / private).write_text(f"{tmp_path} {TOKEN}")
    (run / "curves.png").write_bytes(b"\x89PNG curves")
    return run


def push(model, *flags, code=0):
    return mindling("push", "--model", model, "--repo_id", "ada/tiny", *flags, code=code)


def card(hub):
    return hub.repositories["ada/tiny"].files["README.md"].decode()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_what_the_server_received_opens_in_transformers(hub, run, tmp_path, tokenizer):
    assert push(run).out == f"{hub.url}/ada/tiny\n"
    received = hub.repositories["ada/tiny"].write_to(tmp_path / "received")
    messages = [{"role": "user", "content": "小猫 sees the dog"}]
    ids = AutoTokenizer.from_pretrained(received).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == ChatFormat.of(tokenizer).prompt_ids(messages)
    theirs, ours = AutoModelForCausalLM.from_pretrained(received), load_model(run).model
    torch.testing.assert_close(theirs(torch.tensor([ids])).logits, ours(torch.tensor([ids])), atol=1e-4, rtol=0)
    assert torch.equal(load_model("ada/tiny").model.output_weight, ours.output_weight)


@pytest.mark.parametrize("part", [".", "model", "checkpoints/step-000010"])
def test_no_training_state_path_or_token_is_uploaded(hub, run, tmp_path, part):
    careless = PRETRAIN | {"data": [str(tmp_path / "a.jsonl"), r"C:\Users\ada\b.txt"], "base": str(run), "key": TOKEN}
    write_stages(load_model(run / part).folder, [careless])
    push(run / part)
    files = hub.repositories["ada/tiny"].files
    assert set(files) == UPLOADED
    assert json.loads(files["training_record.json"])["stages"] == [PRETRAIN | {"data": ["a.jsonl", "b.txt"]}]
    for secret in (tmp_path.name, TOKEN, "Users"):
        assert not [name for name, content in files.items() if secret.encode() in content]


def test_card_reports_the_record(hub, run):
    write_stages(run / "model", [PRETRAIN | {"base": "lab/base"}, DPO])
    push(run)
    parameters = AutoModelForCausalLM.from_pretrained(run / "model").num_parameters()
    for fact in (f"{parameters:,}", "3,456,789", "1,200", "stories.jsonl", "loss 2.345", "reward accuracy 0.750"):
        assert fact in card(hub)
    assert "LoRA rank 8" in card(hub) and "(curves.png)" in card(hub)
    assert ModelCard(card(hub)).data.base_model == "lab/base"


@pytest.mark.parametrize(("stages", "expected"), [([PRETRAIN], " the old cat"), ([PRETRAIN, DPO], "小猫 runs")])
def test_usage_snippet_runs_as_written(hub, tmp_path, tokenizer, capsys, stages, expected):
    chat = ChatFormat.of(tokenizer).prompt_ids([{"role": "user", "content": "Hello!"}])
    sequences = [[1, *tokenizer.encode("Once the old cat"), 2], [*chat, *tokenizer.encode("小猫 runs"), 2]]
    save_model(tmp_path / "model", memorize(tiny_model(), sequences, 60), with_template(tokenizer), stages)
    push(tmp_path / "model")
    exec(re.search(r"```python\n(.*?)```", card(hub), re.DOTALL)[1], {})
    assert capsys.readouterr().out == expected + "\n"


def test_text_from_the_user_stays_text(hub, run):
    names = ["a|b", "<img src=x onerror=y>", "`` [link](x) ` **bold**", "x\n---\nlicense: mit\n# Title", "{{ 7*7 }}"]
    write_stages(run / "model", [PRETRAIN | {"data": names, "base": "x/y\nlicense: mit"}])
    push(run)
    parsed = ModelCard(card(hub))
    assert set(parsed.data.to_dict()) == {"library_name", "pipeline_tag", "tags"}
    blocks = MarkdownIt().enable("table").parse(parsed.text)
    (cell,) = [block for block in blocks if "onerror" in block.content]
    assert {piece.type for piece in cell.children} == {"code_inline", "text"}
    spans = [piece.content for piece in cell.children if piece.type == "code_inline"]
    assert spans == [name.replace("\n", " ") for name in names]


def test_private_unless_asked(hub, run):
    push(run)
    mindling("push", "--model", run, "--repo_id", "ada/open", "--public")
    assert {name: repo.private for name, repo in hub.repositories.items()} == {"ada/tiny": True, "ada/open": False}
    assert "stays private" in push(run, "--public").err


def test_existing_public_repository_needs_the_public_flag(hub, run):
    hub.repositories["ada/tiny"] = repository = Repository(private=False)
    assert "is public" in push(run, code=2).err
    assert not repository.files and not hub.large_files
    push(run, "--public")
    assert set(repository.files) == UPLOADED


def test_second_push_drops_stale_files_and_keeps_the_owners(hub, run, base_model):
    push(run)
    hub.repositories["ada/tiny"].files["LICENSE"] = b"mine"
    hub.faults["/repos/create"] = 403  # As for a token that covers this one repository.
    push(base_model)
    assert set(hub.repositories["ada/tiny"].files) == UPLOADED - {"curves.png", "chat_template.jinja"} | {"LICENSE"}


def test_half_precision_export_is_uploaded_as_it_is(hub, run, tmp_path):
    mindling("export", "--model", run, "--out", tmp_path / "half", "--dtype", "bf16")
    push(tmp_path / "half")
    assert hub.repositories["ada/tiny"].files["model.safetensors"] == (tmp_path / "half/model.safetensors").read_bytes()


def test_dry_run_lists_the_files_and_prints_the_card_without_a_login(hub, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        files, _, printed = push(run, "--dry_run").out.partition("\n\n")
    assert {line.split()[0] for line in files.splitlines()} == UPLOADED
    assert not hub.requests
    push(run)
    assert card(hub) in printed


def test_an_uploaded_bot_keeps_its_sampling_and_names_its_teacher(hub, run, tmp_path):
    teachers = ["lab/wise", str(tmp_path / "models/local")]
    write_stages(
        run / "model", [PRETRAIN, PRETRAIN | {"stage": "sft", "fixed_answers": True, "written_by": teachers}, DPO]
    )
    push(run)
    assert load_model("ada/tiny").sampling.temperature == 0
    assert "model-written chats, by `lab/wise`, `local`." in card(hub)
    theirs = pipeline("text-generation", str(hub.repositories["ada/tiny"].write_to(tmp_path / "received")))
    replies = [theirs("the cat", max_new_tokens=20, **more) for more in ({}, {}, {"do_sample": False})]
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("where", ["in the record", "beside the model", "before DPO"])
def test_the_card_tells_of_a_poor_verdict(hub, run, where):
    verdict = {"is_poor": True, "finding": "It gets <b>0</b> of [8](x)."}
    if where == "beside the model":
        (run / "verdict.json").write_text(json.dumps(verdict))
    else:
        later = [DPO | {"verdict": {"is_poor": False, "finding": "Fine."}}] if where == "before DPO" else []
        write_stages(run / "model", [PRETRAIN | {"stage": "sft", "verdict": verdict}, *later])
    assert "poor" in push(run).err
    page = MarkdownIt().render(card(hub))
    assert page.index("found this model poor") < page.index("<h2>Use")
    assert "The model is poor. It gets &lt;b&gt;0&lt;/b&gt; of [8](x)." in page


def test_the_card_claims_only_the_context_that_was_pretrained(hub, run):
    write_stages(run / "model", [PRETRAIN | {"max_seq_len": 128}, DPO])
    push(run)
    assert "| Context | 128 in pretraining. It accepts 512," in card(hub)


@pytest.mark.parametrize("route", ["/repos/create", "/preupload/", "/large-files/", "/commit/"])
@pytest.mark.parametrize(("fault", "cause"), [(401, "hf auth login"), (403, "forbids"), (DROP, "Check the network")])
def test_failed_upload_leaves_the_run_whole_and_prints_the_retry(hub, run, monkeypatch, route, fault, cause):
    impatient = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", impatient)
    before, hub.faults = contents(run), {route: fault}
    message = push(run, "--public", code=2).err
    assert cause in message and TOKEN not in message
    assert contents(run) == before
    assert not any(repository.files for repository in hub.repositories.values())

    hub.faults = {}
    mindling(*shlex.split(re.search("mindling (push .*)", message)[1]))
    assert set(hub.repositories["ada/tiny"].files) == UPLOADED and not hub.repositories["ada/tiny"].private


def test_login_check_passes_and_creates_nothing(hub):
    check_login("ada/tiny")
    check_login("lab/tiny")
    assert {method for method, _ in hub.requests} == {"GET"}


@pytest.mark.parametrize(
    ("token", "role", "repo_id", "cause"),
    [
        ("", "write", "ada/tiny", "not logged in"),
        ("hf_expired", "write", "ada/tiny", "rejected your token"),
        (TOKEN, "read", "ada/tiny", "can only read"),
        (TOKEN, "write", "bob/tiny", "logged in as ada"),
        (TOKEN, "write", "ada/open", "is public"),
        (TOKEN, "write", "tiny", "USER/tiny"),
        (TOKEN, "write", 'ada/a"b', "not a Hub id"),
    ],
)
def test_login_check_names_the_cause(hub, monkeypatch, token, role, repo_id, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.role, hub.repositories["ada/open"] = role, Repository(private=False)
    with pytest.raises(MindlingError, match=cause):
        check_login(repo_id)


def pretrain_and_push(base_model, text_file, run, code=0):
    flags = "--max_steps 2 --max_seq_len 32 --batch_size 2 --accumulation_steps 1 --push_to_hub ada/tiny"
    return mindling(
        "pretrain", "--model", base_model, "--data_path", text_file, "--out_dir", run, *flags.split(), code=code
    )


def test_training_pushes_its_model_curves_and_record(hub, base_model, text_file, tmp_path):
    pretrain_and_push(base_model, text_file, tmp_path / "run")
    files, (stage,) = hub.repositories["ada/tiny"].files, load_model(tmp_path / "run").stages
    assert files["model.safetensors"] == (tmp_path / "run/model/model.safetensors").read_bytes()
    assert files["curves.png"] == (tmp_path / "run/curves.png").read_bytes()
    assert f"loss {stage['held_out']['val_loss']:.3f}" in card(hub) and text_file.name in card(hub)
    assert not [name for name, content in files.items() if str(tmp_path.parent).encode() in content]


def test_training_checks_the_login_before_it_starts(base_model, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "rejected your token" in pretrain_and_push(base_model, text_file, tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()


def test_training_survives_a_failed_upload(hub, base_model, text_file, tmp_path):
    hub.faults = {"/commit/": DROP}
    message = pretrain_and_push(base_model, text_file, tmp_path / "run", code=2).err
    hub.faults = {}
    mindling(*shlex.split(re.search("mindling (push .*)", message)[1]))
    assert "model.safetensors" in hub.repositories["ada/tiny"].files
