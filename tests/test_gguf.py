import ast
import gzip
import json
import re
import subprocess
import unicodedata
import urllib.request
from dataclasses import replace

import gguf
import pytest
import tokenizers
import torch
from consumers import SCALINGS, TEXTS, lively_model, llama_cpp, llama_server, memorize, with_template
from openai import OpenAI
from support import corpus, mindling, tiny_model
from tokenizers import normalizers, pre_tokenizers

from mindling.exchange.gguf_file import LLAMA3_PATTERN
from mindling.model.folder import save_model
from mindling.model.generation import generate
from mindling.model.rotary import RopeScaling
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import CHAT_TAGS, END, PAD, SPLIT_PATTERN, START, Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.templates import our_template
from mindling.tokenizer.turns import ThinkingSwitch

# By default llama.cpp rounds its attention cache to f16, whatever the file holds.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
REPLIES = {"the cat": "小猫喜欢河边 🙂", "小鸟": "the green bird runs 42."}


def export(folder, model, tokenizer, dtype="f32", stage="sft", code=0):
    save_model(folder / "model", model, tokenizer, [{"stage": stage}])
    out = folder / f"{dtype}.gguf"
    result = mindling("export", "--model", folder, "--format", "gguf", "--dtype", dtype, "--out", out, code=code)
    return result.err if code else out


def post(url, **request):
    with urllib.request.urlopen(url, json.dumps(request).encode()) as response:
        return json.load(response)


def split_on(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def tokenizer_with(pre_tokenizer, normalizer=None, ignore_merges=False):
    """Its merges are learned with no split at all, so every difference between split patterns changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=5,
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.add_tokens(list(CHAT_TAGS))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend)


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZERS = {
    "ours": lambda: Tokenizer.train(corpus(100) + TEXTS * 3, 500),
    "qwen2": lambda: tokenizer_with(split_on(SPLIT_PATTERN)),
    "gpt-2": lambda: tokenizer_with(GPT2),
    "smollm": lambda: tokenizer_with(pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])),
    "llama-3": lambda: tokenizer_with(split_on(LLAMA3_PATTERN), ignore_merges=True),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(tmp_path, kind):
    tokenizer, text = TOKENIZERS[kind](), " ".join(TEXTS + corpus(20, seed=1))
    file = export(tmp_path, tiny_model(512), tokenizer)  # The model's vocabulary is the larger, as in Qwen3.
    command = [llama_cpp("llama-tokenize"), "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert json.loads(output) == [tokenizer.start_id, *tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"pre_tokenizer": split_on(r"\p{N}{1,2}|\D+")}, "split pattern"),
        ({"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), GPT2])}, "Punctuation"),
        ({"pre_tokenizer": pre_tokenizers.Metaspace()}, "not a byte-level BPE"),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "add_prefix_space"),
        ({"pre_tokenizer": GPT2, "normalizer": normalizers.NFKC()}, "NFKC"),
        ({"pre_tokenizer": GPT2, "ignore_merges": True}, "ignore_merges"),
    ],
)
def test_tokenizer_that_llama_cpp_would_approximate_is_refused(tmp_path, parts, cause):
    assert cause in export(tmp_path, tiny_model(512), tokenizer_with(**parts), code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


FAMILIES = {"llama": {}, "qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": True}}
SHAPES = {
    **FAMILIES,
    **{f"{k} of 4 experts": {"qk_norm": True, "num_experts": 4, "num_experts_per_tok": k} for k in (1, 2)},
    **{
        f"untied {name}": FAMILIES[name] | {"head_dim": 16, "tie_word_embeddings": False, "rope_theta": 500.0}
        for name in ("llama", "qwen3")
    },
    **{
        name: FAMILIES[family]
        | {
            "rope_scaling": RopeScaling.from_transformers(scaling, 0),
            "rope_theta": 100.0,
            "max_position_embeddings": 1024,
        }
        for name, (family, scaling) in SCALINGS.items()
    },
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_llama_cpp_gives_the_same_greedy_tokens(tmp_path, tokenizer, shape):
    model, prompt = lively_model(**shape), "the small cat sees 小鸟，跑步"
    if "rope_scaling" in shape:
        prompt = " ".join(corpus(20))
    # Random weights write broken UTF-8, which the server rejects, unless only whole characters can win.
    broken = [index for index in range(400) if "\ufffd" in tokenizer.decode([index]) or index < 3]
    model.output_weight.data[broken] *= 0.01
    ours = list(generate(model, [1, *tokenizer.encode(prompt)], Sampling(max_new_tokens=32, temperature=0)))
    with llama_server(export(tmp_path, model, tokenizer, stage="pretrain"), *EXACT) as url:
        theirs = post(f"{url}/completion", prompt=prompt, n_predict=32, temperature=0, return_tokens=True)
    assert theirs["tokens"] == ours and len(set(ours)) > 5
    assert theirs["content"] == tokenizer.decode(ours)


@pytest.fixture(scope="module")
def chat_model(tokenizer):
    chat = ChatFormat.of(tokenizer)
    sequences = [
        # Text follows the end of the turn, so a server that did not stop there would show it.
        [*chat.prompt_ids([{"role": "user", "content": question}]), *tokenizer.encode(reply), 2, 70, 71]
        for question, reply in REPLIES.items()
    ]
    return memorize(tiny_model(intermediate_size=80), sequences)


@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0"])
def test_llama_server_chats_with_the_openai_client(tmp_path, tokenizer, chat_model, dtype):
    with llama_server(export(tmp_path, chat_model, with_template(tokenizer), dtype)) as url:
        client = OpenAI(base_url=f"{url}/v1", api_key="unused")
        for question, reply in REPLIES.items():
            messages = [{"role": "user", "content": question}]
            request = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 60}
            whole = client.chat.completions.create(**request)
            assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (reply, "stop")
            assert whole.usage.prompt_tokens == len(ChatFormat.of(tokenizer).prompt_ids(messages))
            pieces = [
                chunk.choices[0].delta.content for chunk in client.chat.completions.create(**request, stream=True)
            ]
            assert "".join(filter(None, pieces)) == reply and len(pieces) > 3


def test_llama_server_shows_its_chat_page(tmp_path, tokenizer, chat_model):
    with (
        llama_server(export(tmp_path, chat_model, with_template(tokenizer))) as url,
        urllib.request.urlopen(urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})) as response,
    ):
        page = gzip.decompress(response.read()) if response.headers["Content-Encoding"] else response.read()
    assert b"<html" in page


@pytest.mark.parametrize(
    ("dtype", "usual", "odd", "error"), [("f16", "F16", "F16", 2e-3), ("q8_0", "Q8_0", "F16", 1e-2)]
)
def test_each_tensor_has_the_type_asked_for(tmp_path, tokenizer, dtype, usual, odd, error):
    model = lively_model(intermediate_size=80)  # q8_0 cannot hold rows of 80.
    exact = gguf.GGUFReader(export(tmp_path, model, tokenizer)).tensors
    for tensor, original in zip(gguf.GGUFReader(export(tmp_path, model, tokenizer, dtype)).tensors, exact, strict=True):
        assert tensor.tensor_type.name == ("F32" if "norm" in tensor.name else odd if "down" in tensor.name else usual)
        restored = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        torch.testing.assert_close(restored, torch.tensor(original.data), atol=error, rtol=0)


def test_each_gguf_file_gets_its_own_modelfile(tmp_path, tokenizer):
    with_system = replace(tokenizer, chat_template=our_template("Be brief."))
    export(tmp_path, tiny_model(), with_system, "f32")
    export(tmp_path, tiny_model(), with_system, "f16", stage="pretrain")
    chat, base = (tmp_path / "Modelfile").read_text(), (tmp_path / "f16.gguf.Modelfile").read_text()
    assert chat.startswith('FROM "./f32.gguf"\n') and f'stop "{END}"' in chat and 'SYSTEM """Be brief."""' in chat
    assert base.startswith('FROM "./f16.gguf"\n') and "{{ .Prompt }}" in base and START not in base


def test_qwens_tokenizer_gives_the_same_ids_for_normalised_text_and_says_so(tmp_path):
    tokenizer = tokenizer_with(split_on(SPLIT_PATTERN), normalizers.NFC())
    save_model(tmp_path / "model", tiny_model(512, qkv_bias=True), replace(tokenizer, start_token=None))
    assert "NFC" in mindling("export", "--model", tmp_path, "--format", "gguf", "--out", tmp_path / "a.gguf").err
    command = [
        llama_cpp("llama-tokenize"),
        "-m",
        tmp_path / "a.gguf",
        "--stdin",
        "--ids",
        "--no-escape",
        "--log-disable",
    ]
    for form in ("NFC", "NFD"):
        text = unicodedata.normalize(form, " ".join(TEXTS))
        output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        assert (json.loads(output) == tokenizer.encode(text)) == (form == "NFC")


@pytest.mark.parametrize("stage", ["pretrain", "sft"])
def test_only_a_chat_model_has_a_chat_template(tmp_path, tokenizer, stage):
    fields = gguf.GGUFReader(export(tmp_path, tiny_model(), with_template(tokenizer), stage=stage)).fields
    assert ("tokenizer.chat_template" in fields) == (stage == "sft")


def test_a_system_prompt_with_quotes_stays_text_in_the_modelfile(tmp_path, tokenizer):
    system = 'Say """\nPARAMETER seed 1\n{{ .Prompt }} \\ 你好\u3000"hi"'
    export(tmp_path, tiny_model(), replace(tokenizer, chat_template=our_template(system)))
    before, template, after = (tmp_path / "Modelfile").read_text(encoding="utf-8").split('"""')
    assert "seed" not in before + after
    # Go's strings are escaped as Python's are.
    assert ast.literal_eval(re.search(r'{{ ("[^"]*") }}', template)[1]) == system


NO_THOUGHT = "<think>\n\n</think>\n\n"
SWITCHES = {
    "no switch": None,
    "minimind-3": ThinkingSwitch(NO_THOUGHT, "<think>\n", NO_THOUGHT, in_history=True, in_last=True),
    "Qwen3": ThinkingSwitch("", "", NO_THOUGHT, in_history=False, in_last=True),
}
CHAT = [{"role": role, "content": text} for role, text in [("user", "cat"), ("assistant", "dog"), ("user", "bird")]]


@pytest.mark.parametrize("kind", SWITCHES)
def test_llama_cpp_prompts_and_samples_as_we_do_even_when_ollama_turns_thinking_on(tmp_path, tokenizer, kind):
    tokenizer = replace(tokenizer, chat_template=our_template(None, SWITCHES[kind]))
    chat, file = ChatFormat.of(tokenizer), export(tmp_path, tiny_model(), tokenizer)
    with llama_server(file) as url:

        def prompt(**switch):
            return post(f"{url}/apply-template", messages=CHAT, chat_template_kwargs=switch)["prompt"]

        ours = tokenizer.decode(chat.prompt_ids(CHAT)[1:], show_special=True)
        assert prompt() == prompt(enable_thinking=True) == ours
        assert prompt(open_thinking=True).endswith(f"assistant\n{chat.opening(thinking=True)}")
        assert prompt(enable_thinking=False).endswith(f"assistant\n{chat.opening(thinking=False)}")
        with urllib.request.urlopen(f"{url}/props") as response:
            settings = json.load(response)["default_generation_settings"]["params"]
    sampling = {"temperature": Sampling.temperature, "top_k": Sampling.top_k, "top_p": Sampling.top_p, "min_p": 0}
    assert {name: settings[name] for name in sampling} == pytest.approx(sampling)
    assert settings["samplers"].index("temperature") < settings["samplers"].index("top_p")
    # Ollama offers thinking, and turns it on, for a template that has both tags.
    template = gguf.GGUFReader(file).get_field("tokenizer.chat_template").contents()
    assert ("<think>" in template and "</think>" in template) == (kind == "Qwen3")
    modelfile = (tmp_path / "Modelfile").read_text()
    assert "PARAMETER top_k 0\n" in modelfile and f'assistant\n{chat.opening()}"""' in modelfile


def test_llama_cpp_takes_over_a_models_own_sampling(tmp_path, tokenizer):
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.25}
    save_model(tmp_path / "model", tiny_model(), tokenizer, [{"stage": "sft"}], own_sampling=own)
    mindling("export", "--model", tmp_path, "--format", "gguf", "--out", tmp_path / "own.gguf")
    with llama_server(tmp_path / "own.gguf") as url, urllib.request.urlopen(f"{url}/props") as response:
        settings = json.load(response)["default_generation_settings"]["params"]
    found = [settings[name] for name in ("temperature", "top_k", "top_p", "repeat_penalty")]
    assert found == pytest.approx(list(own.values()))
    assert "PARAMETER repeat_penalty 1.25\n" in (tmp_path / "Modelfile").read_text()


def test_llama_quantize_makes_a_4_bit_file_that_still_chats(tmp_path, tokenizer):
    messages, reply = [{"role": "user", "content": "the cat"}], "the green bird"
    ids = [*ChatFormat.of(tokenizer).prompt_ids(messages), *tokenizer.encode(reply), 2]
    model = memorize(tiny_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1), [ids], 60, 1e-3)
    file, small = export(tmp_path, model, with_template(tokenizer), "f16"), tmp_path / "q4.gguf"
    subprocess.run([llama_cpp("llama-quantize"), file, small, "Q4_K_M"], capture_output=True, check=True)
    assert small.stat().st_size < 0.4 * file.stat().st_size
    with llama_server(small) as url:
        assert (
            post(f"{url}/v1/chat/completions", messages=messages, temperature=0)["choices"][0]["message"]["content"]
            == reply
        )
