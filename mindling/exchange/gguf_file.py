"""Exporting a GGUF file for llama.cpp, and the Modelfile for Ollama.

Beside the weights, they hold the tokenizer and the way to prompt, so that the model sees what it saw in training.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write
from mindling.model.config import ModelConfig
from mindling.model.folder import LoadedModel
from mindling.model.gpt import GPT
from mindling.model.rotary import slowdown, usual_attention_factor
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import END, SPLIT_PATTERN, START, Tokenizer
from mindling.tokenizer.templates import our_template

Storage = gguf.GGMLQuantizationType
DTYPES = {
    "fp32": (Storage.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (Storage.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Storage.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT_PATTERN = r"\p{N}"
LLAMA3_PATTERN = SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# A file only names its split, so llama.cpp must know it. Here are its patterns, in order, and llama.cpp's name for it.
KNOWN_SPLITS: dict[tuple[str, ...], str] = {
    (SPLIT_PATTERN,): "qwen2",
    (GPT2_PATTERN,): "gpt-2",
    (DIGIT_PATTERN, GPT2_PATTERN): "smollm",
    (LLAMA3_PATTERN,): "llama-bpe",
}


def write_gguf(loaded: LoadedModel, target: Path, modelfile: Path, dtype: str) -> None:
    config = loaded.model.config
    if config.num_experts and not config.norm_topk_prob:
        raise MindlingError("llama.cpp rescales the experts' weights, and this model does not. Use --format hf.")
    storage, file_type = DTYPES[dtype]

    with atomic_write(modelfile) as text_file, atomic_write(target) as file:
        text_file.write_text(_modelfile_text(loaded, target.name), encoding="utf-8", newline="\n")
        with closing(gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[_architecture(config)])) as writer:
            writer.add_name(target.stem)
            writer.add_file_type(file_type)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            _add_shape(writer, config)
            _add_rope_scaling(writer, config)
            _add_vocabulary(writer, loaded.tokenizer, config.vocab_size)
            writer.add_add_bos_token(_needs_start_token(loaded))
            if template := _gguf_chat_template(loaded):
                writer.add_chat_template(template)
            _add_sampling(writer, loaded.sampling)
            _add_weights(writer, loaded.model, storage)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _architecture(config: ModelConfig) -> gguf.MODEL_ARCH:
    return gguf.MODEL_ARCH[config.family.upper()]


def _add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.intermediate_size)


def _add_sampling(writer: gguf.GGUFWriter, sampling: Sampling) -> None:
    """llama.cpp's own defaults cut off more tokens, and apply the temperature last."""
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)


def _add_rope_scaling(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    if (scaling := config.rope_scaling) is None:
        return
    if scaling.rope_type == "llama3":
        frequencies = config.rope_theta ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        writer.add_tensor("rope_freqs.weight", (1 / slowdown(config, frequencies)).numpy())
        return
    if (scaling.fast_turns, scaling.slow_turns) != (32, 1):
        raise MindlingError("llama.cpp reads YaRN only with beta_fast 32 and beta_slow 1. Use --format hf.")
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(scaling.factor)
    writer.add_rope_scaling_orig_ctx_len(scaling.original_max_position_embeddings)
    # llama.cpp applies the usual factor by itself.
    writer.add_rope_scaling_attn_factors(scaling.attention_factor / usual_attention_factor(scaling.factor))


def _add_weights(writer: gguf.GGUFWriter, model: GPT, storage: Storage) -> None:
    config, unquantized = model.config, 0
    names = gguf.get_tensor_name_map(_architecture(config), config.num_hidden_layers)
    block_size, _ = gguf.GGML_QUANT_SIZES[storage]
    for name, weight in _with_experts_stacked(model.state_dict()):
        # llama.cpp turns neighbouring pairs in a Llama, but the same pairs as we do in a Qwen.
        if name.endswith(("q_proj.weight", "k_proj.weight")) and config.family == "Llama":
            weight = _interleave_rotary_pairs(weight, config.head_size)
        # llama.cpp reads norms and biases only as f32. A router is tiny, and rounding it would change its choices.
        kind = Storage.F32 if weight.ndim == 1 or name.endswith(".gate.weight") else storage
        if kind == storage and weight.shape[-1] % block_size:
            kind, unquantized = Storage.F16, unquantized + 1
        layer, _, part = name.rpartition(".")
        gguf_name = names[layer if layer == "lm_head" else f"model.{layer}"]
        writer.add_tensor(f"{gguf_name}.{part}", gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    if unquantized:
        say(f"{unquantized} matrices are stored as f16: q8_0 needs rows that are a multiple of {block_size} long.")


def _with_experts_stacked(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp keeps the same matrix of all of a layer's experts in one tensor."""
    stacks: dict[str, list[Tensor]] = {}
    for name, weight in weights.items():
        stacks.setdefault(re.sub(r"\.experts\.\d+", ".experts", name), []).append(weight)
    return ((name, torch.stack(stack) if ".experts." in name else stack[0]) for name, stack in stacks.items())


def _interleave_rotary_pairs(weight: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows, so that the pair (i, i + half a head) becomes (2i, 2i + 1)."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the model's, which some models round up past their tokenizer's."""
    parts = json.loads(tokenizer.backend.to_str())
    writer.add_tokenizer_model("gpt2")  # llama.cpp's word for any byte-level BPE.
    writer.add_tokenizer_pre(split_name(tokenizer))
    if _steps(parts["normalizer"]):
        say(
            "The tokenizer puts text into Unicode's form NFC, and llama.cpp does not. Nearly all text is in that form. "
            "Text that is not, such as an e followed by a combining accent, gets other ids there."
        )
    tokens, types = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    for text, index in parts["model"]["vocab"].items():
        tokens[index], types[index] = text, gguf.TokenType.NORMAL
    for added in parts["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in parts["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_pad_token_id(tokenizer.pad_id)
    # A file has room for three stop tokens. llama.cpp also knows the usual ones by their spelling.
    stops = sorted(tokenizer.stop_ids, key=lambda index: (tokens[index] != END, index))
    others = [index for index in stops if tokens[index] == END or index != tokenizer.end_id]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(index)


def split_name(tokenizer: Tokenizer) -> str:
    """llama.cpp's name for this way of cutting text, if it would give exactly the same ids."""
    parts = json.loads(tokenizer.backend.to_str())
    model, steps = parts["model"], _steps(parts["pre_tokenizer"])
    if model["type"] != "BPE" or not steps or steps[-1]["type"] != "ByteLevel":
        raise _refusal("it is not a byte-level BPE")
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    if patterns not in KNOWN_SPLITS:
        raise _refusal(f"llama.cpp lacks its split pattern ({' then '.join(patterns) or 'no split at all'})")
    name, normalizers = KNOWN_SPLITS[patterns], {step["type"] for step in _steps(parts["normalizer"])}
    features = {
        f"a normalizer ({json.dumps(parts['normalizer'])})": normalizers - {"NFC"},
        "add_prefix_space": any(step.get("add_prefix_space") for step in steps),
        "BPE dropout": model["dropout"],
        "subword prefixes or suffixes": model["continuing_subword_prefix"] or model["end_of_word_suffix"],
        # llama.cpp ties this setting to the pattern's name.
        f"ignore_merges={model['ignore_merges']}": model["ignore_merges"] != (name == "llama-bpe"),
        "added tokens that depend on their neighbours (lstrip, rstrip, single_word)": any(
            added["lstrip"] or added["rstrip"] or added["single_word"] for added in parts["added_tokens"]
        ),
    }
    if used := [feature for feature, present in features.items() if present]:
        raise _refusal(f"it uses {' and '.join(used)}, which llama.cpp would not apply")
    if not model["merges"]:
        raise _refusal("it has no merges, and llama.cpp needs at least one")
    return name


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage.get("pretokenizers", stage.get("normalizers", [])) for step in _steps(inner)]


def _patterns(step: dict[str, Any]) -> list[str]:
    """What a pre-tokenizer step splits on. A step of any other kind stands for itself, and so matches nothing known."""
    match step:
        case {"type": "ByteLevel", "use_regex": splits}:
            return [GPT2_PATTERN] if splits else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT_PATTERN]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return [json.dumps(step)]


def _refusal(reason: str) -> MindlingError:
    return MindlingError(
        f"This tokenizer cannot go into a GGUF file: {reason}. The model would be given other ids than it was trained "
        "on. Use --format hf, or pretrain with a tokenizer from `mindling tokenizer`."
    )


def _gguf_chat_template(loaded: LoadedModel) -> str | None:
    """None for a base model, since Ollama would wrap every prompt in it."""
    if chat := loaded.chat_format:
        return our_template(chat.default_system, chat.switch, for_gguf=True)
    return loaded.tokenizer.chat_template if loaded.can_chat else None


def _needs_start_token(loaded: LoadedModel) -> bool:
    """Whether every prompt begins with the start token. llama.cpp does not double one that a template has written."""
    if loaded.chat_format is not None:
        return loaded.tokenizer.start_token == START
    return loaded.tokenizer.has_start_token


def claim_modelfile(gguf_file: Path, *, overwrite: bool) -> Path:
    """`Modelfile` beside the GGUF file, or `NAME.gguf.Modelfile` where another model already has that name."""
    if '"' in gguf_file.name or not gguf_file.name.isprintable() or gguf_file.name == "Modelfile":
        raise MindlingError(f"A Modelfile cannot point to {gguf_file.name!r}. Use a plain name, such as model.gguf.")
    own_name = gguf_file.with_name(f"{gguf_file.name}.Modelfile")
    for path in (gguf_file.with_name("Modelfile"), own_name):
        if not path.exists():
            return path
        if overwrite and path.is_file() and _from_line(gguf_file.name).encode() in path.read_bytes():
            return path
    raise MindlingError(f"{own_name} already exists. Delete it, or choose another --out.")


def _modelfile_text(loaded: LoadedModel, gguf_name: str) -> str:
    sampling = loaded.sampling
    lines = [
        _from_line(gguf_name),
        *_prompt_lines(loaded),
        f"PARAMETER num_ctx {min(loaded.model.config.max_position_embeddings, 8192)}",
        f"PARAMETER temperature {sampling.temperature}",
        f"PARAMETER top_k {sampling.top_k}",
        f"PARAMETER top_p {sampling.top_p}",
        f"PARAMETER repeat_penalty {sampling.repetition_penalty}",
    ]
    return "\n".join(lines) + "\n"


def _from_line(gguf_name: str) -> str:
    return f'FROM "./{gguf_name}"'


def _prompt_lines(loaded: LoadedModel) -> list[str]:
    """Newer versions of Ollama pass over TEMPLATE for the GGUF file's chat template, which writes the same prompt."""
    if not loaded.can_chat:
        return ['TEMPLATE """{{ .Prompt }}"""']
    chat = loaded.chat_format
    if chat is None:
        return ["# No TEMPLATE: Ollama chooses one from the chat template in the GGUF file."]
    system = chat.default_system
    # A Modelfile has no way to escape a quote, but a string in its template has.
    in_template = system is not None and ('"' in system or not system.isprintable())
    # Ollama adds the start token even where the template has one, so the first turn leaves it out.
    first = "" if _needs_start_token(loaded) else START
    later = "or $index (not $.System)" if in_template else "$index"
    opening = first or "{{ if " + later + " }}" + START + "{{ end }}"
    content = "{{ .Content }}"
    if chat.switch and chat.switch.in_history:
        # A reply that begins with a thought of its own gets no empty one.
        is_plain = 'and (eq .Role "assistant") (ne (printf "%.7s" .Content) "<think>")'
        content = "{{ if " + is_plain + " }}" + chat.switch.off + "{{ end }}" + content
    turns = "{{ range $index, $turn := .Messages }}" + opening + "{{ .Role }}\n" + content + END + "\n{{ end }}"
    if in_template:
        turns = "{{ if not .System }}" + f"{first}system\n{_go_string(system or '')}{END}\n" + "{{ end }}" + turns
    lines = [f'TEMPLATE """{turns}{START}assistant\n{chat.opening()}"""', f'PARAMETER stop "{END}"']
    return lines if system is None or in_template else [*lines, f'SYSTEM """{system}"""']


def _go_string(text: str) -> str:
    escaped = "".join(char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}" for char in text)
    return '{{ "' + escaped + '" }}'
