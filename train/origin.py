"""The model and the tokenizer that a run starts from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import xxhash

from mindling.errors import MindlingError
from mindling.model.config import PRESETS, SHAPE_FLAGS
from mindling.model.folder import load_model
from mindling.model.generation import continue_text, generate
from mindling.model.gpt import GPT
from mindling.model.lora import add_lora
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import END, Tokenizer, check_vocab_size
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.batches import Batch
from mindling.train.data.reader import Reader
from mindling.train.data.vocabulary import train_tokenizer
from mindling.train.options import PretrainOptions, TrainOptions, TuneOptions
from mindling.train.processes import on_first_process

SAMPLE = Sampling(max_new_tokens=40, temperature=0.5, seed=0)


@dataclass
class Origin:
    """What the flags provide. Either part may be left to make later."""

    model: GPT | None
    tokenizer: Tokenizer | None
    stages: list[dict[str, Any]]


def load_origin(options: TrainOptions) -> Origin:
    """Load and check what `--model` and `--tokenizer` name, before any slow work."""
    tokenizer = Tokenizer.load(options.tokenizer) if options.tokenizer else None
    if options.model is None:
        if not isinstance(options, PretrainOptions):
            raise MindlingError(
                f"{options.stage} needs a model to start from. Pass --model, such as a pretraining run."
            )
        check_vocab_size(options.shape().vocab_size)
        if tokenizer and options.vocab_size not in (None, tokenizer.vocab_size):
            raise MindlingError(f"--tokenizer has {tokenizer.vocab_size} tokens. Leave out --vocab_size.")
        return Origin(None, tokenizer, [])

    loaded = load_model(options.model)
    if tokenizer and tokenizer.fingerprint != loaded.tokenizer.fingerprint:
        raise MindlingError(
            f"--tokenizer {options.tokenizer} is not the tokenizer that {options.model} was trained with, "
            "so its ids would mean other things to the model. Leave out --tokenizer."
        )
    config = loaded.model.config
    if isinstance(options, PretrainOptions):
        preset = {name: getattr(PRESETS[options.preset], name) for name in SHAPE_FLAGS[:-1]} if options.preset else {}
        for name, value in (preset | options.shape_flags).items():
            if value != getattr(config, name):
                raise MindlingError(
                    f"--model has {name} {getattr(config, name)}, not {value}. Leave out the shape flags."
                )
    else:
        # A base model from elsewhere may end its documents with another token, but a turn ends with this one.
        template = ChatFormat.of(loaded.tokenizer).template
        loaded.tokenizer = replace(loaded.tokenizer, chat_template=template, end_token=END)
    loaded.model.config = replace(
        config, max_position_embeddings=max(config.max_position_embeddings, options.max_seq_len)
    )
    return Origin(loaded.model, loaded.tokenizer, loaded.stages)


def new_tokenizer(options: PretrainOptions, reader: Reader, held_out: Collection[int], saved: Path | None) -> Tokenizer:
    if saved is not None:
        return Tokenizer.load(saved)

    def train() -> tuple[str, str | None]:
        trained = train_tokenizer(reader, options.shape().vocab_size, held_out)
        return trained.backend.to_str(), trained.chat_template

    backend, template = on_first_process(train)
    return Tokenizer(tokenizers.Tokenizer.from_str(backend), chat_template=template)


def starting_model(options: TrainOptions, loaded: GPT | None, tokenizer: Tokenizer) -> GPT:
    torch.manual_seed(options.seed)
    if (model := loaded) is None:
        assert isinstance(options, PretrainOptions)
        model = GPT(replace(options.shape(), vocab_size=tokenizer.vocab_size))
        if options.zero_init:
            model.zero_output_projections()
    if isinstance(options, TuneOptions) and options.lora_rank:
        if not options.lora_targets:
            raise MindlingError("--lora_targets is empty. Name at least one layer, such as q_proj.")
        add_lora(model, options.lora_rank, options.lora_alpha or 2 * options.lora_rank, options.lora_targets)
    model.gradient_checkpointing = options.gradient_checkpointing
    return model


def weights_fingerprint(model: GPT) -> str:
    digest = xxhash.xxh3_64()
    for weight in model.state_dict().values():
        digest.update(weight.contiguous().numpy().data.cast("B"))
    return digest.hexdigest()


def write_sample(model: GPT, tokenizer: Tokenizer, chat: bool, held_out: list[Batch] | None) -> str:
    """One line of what the model writes now: a text from nothing, or the reply to a held-out question."""
    if not chat:
        return repr("".join(continue_text(model, tokenizer, "", SAMPLE)))
    prompts = [tokens.ids[: tokens.trained.argmax()] for batch in held_out or [] for tokens, *_ in batch.examples]
    greeting = ChatFormat.of(tokenizer).prompt_ids([{"role": "user", "content": "Hello!"}])
    prompt = min(prompts, key=len).tolist() if prompts else greeting
    question = tokenizer.decode(prompt).rpartition("user\n")[2].removesuffix("assistant\n").strip()
    return f"{question[:80]!r} -> {tokenizer.decode(list(generate(model, prompt, SAMPLE, tokenizer.stop_ids)))!r}"
