import json
import shutil

import pytest
import torch
from consumers import TEXTS, unavailable
from hub_server import Repository, loopback_hub
from support import ENGLISH, mindling, write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mindling.errors import MindlingError
from mindling.locate import locate
from mindling.model.folder import load_model, read_stages

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = torch.arange(3, 400, 7)[None]


def save_foreign(folder, tokenizer, family="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 16, "intermediate_size": 48, "vocab_size": 416, "initializer_range": 0.3, "rope_theta": 3e4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings))
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save(folder)
    return model


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def assert_same_logits(name, theirs):
    torch.testing.assert_close(load_model(name).model(IDS), theirs(IDS).logits, atol=1e-3, rtol=0)


def repository_of(folder):
    return Repository(files={file.name: file.read_bytes() for file in folder.iterdir()})


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_folder_saved_by_transformers(tmp_path, tokenizer, family, tied, shard_size):
    theirs = save_foreign(tmp_path, tokenizer, family, shard_size, tie_word_embeddings=tied)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    assert_same_logits(tmp_path, theirs)


def test_config_spelled_as_in_transformers_4(tmp_path, tokenizer):
    theirs = save_foreign(tmp_path, tokenizer, "qwen3")
    old = {"rope_theta": 30000, "rope_scaling": None, "sliding_window": 4096, "use_sliding_window": False}
    change_config(tmp_path, rope_parameters=None, **old)
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize("pickled", [False, True])
def test_hub_id_fetches_one_copy_of_the_weights(tmp_path, tokenizer, pickled):
    folder = tmp_path / "model"
    theirs = save_foreign(folder, tokenizer, shard_size="40KB", tie_word_embeddings=True)
    torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    for file in folder.glob("*safetensors*") if pickled else []:
        file.unlink()
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/model"] = repository_of(folder)
        hub.repositories["lab/model"].files["checkpoint-1/model.safetensors"] = b"another copy"
        assert_same_logits("lab/model", theirs)
        assert "Hub did not provide it" in mindling("generate", "--model", "lab/typo", code=2).err
    fetched = " ".join(path for _, path in hub.requests)
    assert ("pytorch_model.bin" in fetched) == pickled and "checkpoint-1" not in fetched


def test_hub_model_is_refused_before_its_weights_are_fetched(tmp_path, tokenizer):
    save_foreign(tmp_path / "model", tokenizer, attention_bias=True)
    with loopback_hub(tmp_path) as hub:
        hub.repositories["lab/model"] = repository_of(tmp_path / "model")
        assert "attention_bias" in mindling("generate", "--model", "lab/model", code=2).err
    assert not [path for _, path in hub.requests if "safetensors" in path]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rotary scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "rotary scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "experts"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "32"}, "wrong type of value for hidden_size"),
        ({"num_hidden_layers": 1}, "unexpected: layers.1"),
    ],
)
def test_setting_that_we_lack_is_refused_by_name(tmp_path, base_model, changes, name):
    change_config(shutil.copytree(base_model, tmp_path / "model"), **changes)
    assert name in mindling("generate", "--model", tmp_path, code=2).err


@pytest.mark.parametrize(("lost", "cause"), [("model-00002*", "model-00002"), ("*safetensors*", "has no weights")])
def test_incomplete_folder(tmp_path, tokenizer, lost, cause):
    save_foreign(tmp_path, tokenizer, shard_size="40KB")
    for file in tmp_path.glob(lost):
        file.unlink()
    assert cause in mindling("generate", "--model", tmp_path, code=2).err


@pytest.fixture(scope="module")
def smollm2():
    try:
        return locate(SMOLLM2)
    except MindlingError as error:
        unavailable(f"{SMOLLM2} could not be downloaded: {error}")


def test_smollm2_gives_the_logits_and_the_reply_of_transformers(smollm2):
    ours, tokenizer = load_model(SMOLLM2), AutoTokenizer.from_pretrained(smollm2)
    theirs = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert ours.tokenizer.encode(TEXTS[0]) == tokenizer.encode(TEXTS[0])
    question = "What is the capital of France?"
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        torch.testing.assert_close(ours.model(inputs["input_ids"]), theirs(**inputs).logits, atol=1e-3, rtol=0)
    output = theirs.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = mindling("chat", "--model", SMOLLM2, "--prompt", question, "--temperature", 0, "--max_new_tokens", 16).out
    assert reply.strip() == tokenizer.decode(output, skip_special_tokens=True) and "Paris" in reply


def test_short_lora_run_lowers_the_held_out_loss_of_smollm2(smollm2, tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": f"Arr, {word} ahoy!"}]}
        for word in ENGLISH
    ]
    train, held_out = write_jsonl(tmp_path / "train.jsonl", chats[2:]), write_jsonl(tmp_path / "val.jsonl", chats[:2])
    before = mindling("eval", "--model", SMOLLM2, "--data_path", held_out, "--json").json()["loss"]
    flags = "--lora_rank 4 --learning_rate 2e-3 --max_steps 4 --max_seq_len 64 --batch_size 1 --accumulation_steps 1"
    data = ["--data_path", train, "--val_path", held_out]
    mindling("sft", "--model", SMOLLM2, *data, "--out_dir", tmp_path / "run", *flags.split())
    (stage,) = read_stages(tmp_path / "run" / "model")
    shutil.rmtree(tmp_path / "run")  # It is large, and pytest keeps its last few temporary folders.
    assert stage["base"] == SMOLLM2 and stage["held_out"]["val_loss"] < 0.8 * before
