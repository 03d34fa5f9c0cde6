"""Exporting a GGUF file, which llama.cpp and the tools built on it open."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from torch import Tensor

from mindling.console import say
from mindling.errors import MindlingError
from mindling.exchange.destination import claim_file, refuse_own_input
from mindling.exchange.gguf_vocabulary import Vocabulary
from mindling.exchange.number_range import check_weights_fit
from mindling.exchange.ollama import claim_modelfile, modelfile_text
from mindling.exchange.prompting import gguf_chat_template, needs_start_token
from mindling.files import written_aside
from mindling.model.config import ModelConfig
from mindling.model.folder import load_model
from mindling.model.gpt import GPT
from mindling.model.rope_scaling import RopeScaling, usual_attention_factor
from mindling.model.rotary import slowdown
from mindling.model.sampling import Sampling

Storage = gguf.GGMLQuantizationType
DTYPES = {
    "fp32": (Storage.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (Storage.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Storage.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def export_gguf(
    model: str | Path,
    out: Path,
    dtype: str = "fp32",
    *,
    overwrite: bool = False,
    rope_scaling_factor: float | None = None,
) -> Path:
    """Write the GGUF file, and an Ollama Modelfile beside it. Return the Modelfile's path."""
    target = claim_file(out, "--out", overwrite=overwrite)
    modelfile = claim_modelfile(target, overwrite=overwrite)
    loaded = load_model(model, rope_scaling_factor=rope_scaling_factor)
    refuse_own_input(target, "--out", (loaded.folder, *loaded.base_folders))
    config, tokenizer = loaded.model.config, loaded.tokenizer
    if config.num_experts and not config.norm_topk_prob:
        raise MindlingError("llama.cpp rescales the experts' weights, and this model does not. Use --format hf.")
    vocabulary = Vocabulary.of(tokenizer, config.vocab_size)
    check_weights_fit(loaded.model, torch.float32 if dtype == "fp32" else torch.float16)
    storage, file_type = DTYPES[dtype]

    with written_aside(modelfile) as text_file, written_aside(target) as file:
        text_file.write_text(modelfile_text(loaded, target.name), encoding="utf-8", newline="\n")
        with closing(gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[_architecture(config)])) as writer:
            writer.add_name(target.stem)
            writer.add_file_type(file_type)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            _add_shape(writer, config)
            _add_rope_scaling(writer, config)
            vocabulary.add_to(writer)
            writer.add_add_bos_token(needs_start_token(loaded))
            if template := gguf_chat_template(loaded):
                writer.add_chat_template(template)
            _add_sampling(writer, Sampling())
            _add_weights(writer, loaded.model, storage)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
    return modelfile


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


def _add_rope_scaling(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    if (scaling := config.rope_scaling) is None:
        return
    if scaling.rope_type == "llama3":
        frequencies = config.rope_theta ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        writer.add_tensor("rope_freqs.weight", (1 / slowdown(config, frequencies)).numpy())
        return
    if scaling != replace(
        RopeScaling.yarn(scaling.factor, scaling.original_max_position_embeddings),
        attention_factor=scaling.attention_factor,
    ):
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
