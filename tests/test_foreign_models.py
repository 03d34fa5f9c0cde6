import json
import shutil
from dataclasses import replace

import pytest
import torch
from consumers import SCALINGS, TEXTS, unavailable, with_template
from hub_server import Repository, loopback_hub
from peft import LoraConfig, PeftModel, get_peft_model
from support import ENGLISH, mindling, write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mindling.errors import MindlingError
from mindling.locate import locate
from mindling.model.folder import load_model, read_stages
from mindling.model.generation import generate, generate_batch, samples_of
from mindling.model.sampling import Sampling

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = torch.arange(3, 400, 7)[None]


def save_foreign(folder, tokenizer, family="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 16, "intermediate_size": 48, "vocab_size": 416, "initializer_range": 0.3, "rope_theta": 3e4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save(folder)
    return model


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def assert_same_logits(name, theirs):
    torch.testing.assert_close(load_model(name).model(IDS), theirs(IDS).logits, atol=1e-3, rtol=0)


def repository_of(folder):
    return Repository(files={file.name: file.read_bytes() for file in folder.iterdir()})


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_folder_saved_by_transformers(tmp_path, tokenizer, family, tied, shard_size):
    theirs = save_foreign(tmp_path, tokenizer, family, shard_size, tie_word_embeddings=tied)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize(("family", "scaling"), SCALINGS.values(), ids=SCALINGS)
def test_rotary_scaling_opens_and_is_exported_as_it_came(tmp_path, tokenizer, family, scaling):
    theirs = save_foreign(tmp_path / "in", tokenizer, family, rope_scaling=dict(scaling), rope_theta=100.0)
    assert_same_logits(tmp_path / "in", theirs)
    mindling("export", "--model", tmp_path / "in", "--out", tmp_path / "out")
    assert_same_logits(tmp_path / "in", AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    change_config(tmp_path / "in", rope_parameters=None, rope_theta=100.0, rope_scaling=scaling)  # As in version 4.
    assert_same_logits(tmp_path / "in", theirs)
    change_config(tmp_path / "in", rope_scaling=None)
    assert (load_model(tmp_path / "in").model(IDS) - theirs(IDS).logits).abs().max() > 0.1


@pytest.mark.parametrize("options", [{"optimizer": "muon"}, {"lora_rank": 2}, {"stage": "dpo", "lora_rank": 2}])
def test_qwen2_is_tuned_and_talked_to(tmp_path, tokenizer, command, options):
    before = save_foreign(tmp_path / "qwen", tokenizer, "qwen2")
    mindling(*command(run := tmp_path / "run", **{"stage": "sft"} | options, model=tmp_path / "qwen", max_steps=3))
    theirs = AutoModelForCausalLM.from_pretrained(run / "model")
    assert type(theirs) is type(before) and not torch.equal(theirs(IDS).logits, before(IDS).logits)
    assert_same_logits(run, theirs)
    if "lora_rank" in options:
        assert_same_logits(run, PeftModel.from_pretrained(before, run / "adapter"))
    requests = samples_of([5, 6, 7], Sampling(temperature=0, max_new_tokens=9), (), 2)
    expected = theirs.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=9, do_sample=False, eos_token_id=None)
    assert [each.tokens for each in generate_batch(load_model(run).model, requests)] == [expected[0, 3:].tolist()] * 2


def test_a_folders_own_stop_tokens_are_obeyed_and_kept(tmp_path, tokenizer):
    theirs = save_foreign(tmp_path / "in", tokenizer)
    written = theirs.generate(torch.tensor([[1]]), max_new_tokens=9, do_sample=False)[0, 1:].tolist()
    (tmp_path / "in/generation_config.json").write_text(json.dumps({"eos_token_id": [2, written[4]]}))
    mindling("export", "--model", tmp_path / "in", "--out", tmp_path / "out")
    for name in ("in", "out"):
        loaded = load_model(tmp_path / name)
        ours = list(generate(loaded.model, [1], Sampling(temperature=0), loaded.tokenizer.stop_ids))
        assert ours == written[: written.index(written[4])] != []


def test_a_folders_own_sampling_settings_are_obeyed_and_kept(tmp_path, tokenizer):
    own = {"do_sample": True, "temperature": 1.7, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.25, "min_p": 0.01}
    save_foreign(tmp_path / "in", with_template(tokenizer))
    GenerationConfig(**own).save_pretrained(tmp_path / "in")
    mindling("export", "--model", tmp_path / "in", "--out", tmp_path / "out")
    assert GenerationConfig.from_pretrained(tmp_path / "out").to_dict().items() >= own.items()
    mindling("export", "--model", tmp_path / "in", "--format", "gguf", "--out", tmp_path / "a.gguf")
    assert "temperature 1.7\nPARAMETER top_k 3\n" in (tmp_path / "Modelfile").read_text()

    def reply(*flags):
        return mindling(
            "chat", "--model", tmp_path / "out", "--prompt=a", "--seed=0", "--max_new_tokens=20", *flags
        ).out

    spelled_out = ("--temperature", 1.7, "--top_k", 3, "--top_p", 0.9, "--repetition_penalty", 1.25)
    assert reply(*spelled_out) == reply() != reply("--top-k", 0)


def test_another_template_is_told_of_before_the_weights_are_read(tmp_path, tokenizer, command, text_file):
    template = "{% for m in messages %}<|start_header_id|>{{ m.role }}{{ m.content }}{% endfor %}"
    save_foreign(folder := tmp_path / "llama", replace(tokenizer, chat_template=template))
    mindling("compare", "--model", folder, folder, "--max_new_tokens", 2)
    mindling("export", "--model", folder, "--format", "gguf", "--out", tmp_path / "a.gguf")
    (folder / "model.safetensors").unlink()
    for words in (["chat", "--model", folder], command(tmp_path / "run", "sft", model=folder)):
        assert "you can still `generate`" in mindling(*words, code=2).err


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("llama", {"n_routed_experts": 4, "rms_norm_eps": 1e-5}),
        ("qwen3", {"num_experts": 4, "moe_intermediate_size": 48}),
    ],
    ids=["MiniMind2", "minimind-3"],
)
def test_a_dense_folder_of_miniminds_own_type(tmp_path, tokenizer, family, own):
    theirs = save_foreign(
        tmp_path, tokenizer, family, rms_norm_eps=own.get("rms_norm_eps", 1e-6), tie_word_embeddings=True
    )
    change_config(tmp_path, model_type="minimind", use_moe=False, num_experts_per_tok=1, **own)
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"init_lora_weights": "gaussian", "lora_dropout": 0.1, "layers_to_transform": [1]}, None),
        ({"init_lora_weights": False}, None),
        ({"trainable_token_indices": [5, 9]}, None),
        ({"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 2]}}, None),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [10, 17]}, "alora_invocation_tokens"),
        ({"use_rslora": True}, "use_rslora"),
    ],
)
def test_an_adapter_of_pefts_gives_its_logits_or_is_refused(tmp_path, tokenizer, settings, refused):
    save_foreign(tmp_path / "base", tokenizer)
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **settings)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    for name, weight in theirs.named_parameters():
        if "lora_B" in name or "trainable_tokens_delta" in name:
            torch.nn.init.normal_(weight, std=0.1)
    theirs.save_pretrained(tmp_path / "adapter")
    if refused:
        assert refused in mindling("generate", "--model", tmp_path / "adapter", code=2).err
    else:
        assert_same_logits(tmp_path / "adapter", theirs)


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
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic rotary scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "truncate": False}}, "variant of YaRN"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4}}, "high_freq_factor"),
        ({"model_type": "minimind", "use_moe": True, "n_routed_experts": 4}, "shared experts"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen2_moe", "num_experts": 4}, "experts"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "only some layers"),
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


@pytest.mark.slow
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


@pytest.mark.slow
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
