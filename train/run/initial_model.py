"""The model and the tokenizer that a run starts from. They are loaded and checked before any slow work."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch

from mindling.errors import MindlingError
from mindling.model.config import EXPERT_FLAGS, PRESETS, SHAPE_FLAGS, ModelConfig
from mindling.model.folder import LoadedModel, load_model, weights_fingerprint
from mindling.model.gpt import GPT
from mindling.model.lora import TOKEN_LAYERS, add_lora, has_twin, train_tokens
from mindling.tokenizer.bpe import CHAT_TAGS, END, START, Tokenizer, check_vocab_size
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.rows.reader import Reader
from mindling.train.data.rows.vocabulary import train_tokenizer
from mindling.train.hardware.processes import on_first_process
from mindling.train.optim.normed import is_normed, set_first_weights
from mindling.train.options import DistillOptions, PretrainOptions, TrainOptions, TuneOptions
from mindling.train.recipe import Recipe, largest_shape
from mindling.train.run.teacher import refuse_other_tokenizer


@dataclass(frozen=True)
class InitialModel:
    build: Callable[[Tokenizer, Recipe], GPT]
    """Makes the model to train, once the tokenizer and the recipe are known."""
    tokenizer: Tokenizer | None
    """None if the run has to train one."""
    shape: ModelConfig
    """Of a new model, the largest that its recipe could choose."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    """How the weights came to be, oldest stage first."""
    fingerprint: str | None = None
    """Of the weights, unless they are new."""
    loaded: LoadedModel | None = None
    """The weights, unless they are new. `build` may change them."""

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in GPT(self.shape).parameters())


def model_to_pretrain(options: PretrainOptions) -> InitialModel:
    """A new model with random weights, or else `--model`, to be trained further."""
    if options.model is None:
        return new_model(options, Tokenizer.load(options.tokenizer) if options.tokenizer else None)
    loaded = load_base(options)
    if options.architecture == "normed" and not is_normed(loaded.model):
        raise MindlingError(
            "--model was not trained as a normed model, and cannot become one. Leave out --architecture."
        )
    names = (*SHAPE_FLAGS[:-1], *EXPERT_FLAGS)
    preset = {name: getattr(PRESETS[options.preset], name) for name in names} if options.preset else {}
    for name, value in (preset | options.shape_flags).items():
        if value != (actual := getattr(loaded.model.config, name)):
            raise MindlingError(f"--model has {name} {actual}, not {value}. Leave out the shape flags.")
    return _starting_from(loaded, lambda: loaded.model)


def model_to_tune(options: TuneOptions) -> InitialModel:
    """`--model`, made ready for chats, and with `--lora_rank` given an adapter."""
    loaded = load_base(options, to_chat=True)
    new_tokens = unlearned_chat_tokens(loaded) if options.lora_rank else []
    loaded.tokenizer = as_chat_tokenizer(loaded.tokenizer)
    return _starting_from(loaded, lambda: with_adapter(loaded.model, options, new_tokens))


def student_of(teacher: LoadedModel, options: DistillOptions, on_chats: bool) -> InitialModel:
    """`--model`, or else a new model with the teacher's tokenizer."""
    if options.model is None and options.lora_rank:
        raise MindlingError("--lora_rank adapts a trained student. Pass --model, or leave the flag out.")
    if options.model is None and options.tokenizer is None:
        student = new_model(options, teacher.tokenizer)
    else:
        student = model_to_pretrain(options)
    assert student.tokenizer is not None
    refuse_other_tokenizer(options, student.tokenizer, teacher.tokenizer)
    new_tokens = unlearned_chat_tokens(student.loaded) if student.loaded and on_chats and options.lora_rank else []
    return replace(
        student,
        build=lambda tokenizer, recipe: with_adapter(student.build(tokenizer, recipe), options, new_tokens),
        tokenizer=as_chat_tokenizer(student.tokenizer) if on_chats else student.tokenizer,
    )


def as_chat_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    # A base model from elsewhere may end its documents with another token, but a turn ends with this one.
    return replace(tokenizer, chat_template=ChatFormat.of(tokenizer).template, end_token=END)


def load_base(options: TrainOptions, to_chat: bool = False) -> LoadedModel:
    if options.model is None:
        raise MindlingError(f"{options.stage} needs a model to start from. Pass --model, such as a pretraining run.")
    tokenizer = Tokenizer.load(options.tokenizer) if options.tokenizer else None
    loaded = load_model(options.model, rope_scaling_factor=options.rope_scaling_factor, to_chat=to_chat)
    if tokenizer and tokenizer.fingerprint != loaded.tokenizer.fingerprint:
        raise MindlingError(
            f"--tokenizer {options.tokenizer} is not the tokenizer that {options.model} was trained with, "
            "so its ids would mean other things to the model. Leave out --tokenizer."
        )
    return loaded


def unlearned_chat_tokens(loaded: LoadedModel) -> list[int]:
    """Those that an adapter has to train too. With their rows frozen, the model could never learn to end its turn.

    Some base models carry a chat template, and some chat models have never written a thought. Their rows show it.
    """
    ids = [loaded.tokenizer.backend.token_to_id(token) for token in (START, END, *CHAT_TAGS)]
    return [each for each in ids if each is not None and (not loaded.can_chat or has_twin(loaded.model, each))]


def with_adapter(model: GPT, options: TuneOptions, new_tokens: list[int]) -> GPT:
    if options.lora_rank:
        if not options.lora_targets:
            raise MindlingError("--lora_targets is empty. Name at least one layer, such as q_proj.")
        add_lora(model, options.lora_rank, options.lora_alpha or 2 * options.lora_rank, options.lora_targets)
        train_tokens(model, dict.fromkeys(TOKEN_LAYERS, new_tokens))
    return model


def own_tokenizer(vocab_size: int, reader: Reader, held_out: Collection[int], checkpoint: Path | None) -> Tokenizer:
    """The tokenizer of a run that was given none: its checkpoint's, or one trained on its data."""
    if checkpoint is not None:
        return Tokenizer.load(checkpoint)

    def train() -> tuple[str, str | None]:
        trained = train_tokenizer(reader, vocab_size, held_out)
        return trained.backend.to_str(), trained.chat_template

    backend, template = on_first_process(train)
    return Tokenizer(tokenizers.Tokenizer.from_str(backend), chat_template=template)


def new_model(options: PretrainOptions, tokenizer: Tokenizer | None) -> InitialModel:
    if options.vocab_size:
        check_vocab_size(options.vocab_size)
    if options.rope_scaling_factor:
        raise MindlingError("--rope_scaling_factor stretches a trained --model. For a new one, just set --max_seq_len.")
    if tokenizer and options.vocab_size not in (None, tokenizer.vocab_size):
        raise MindlingError(f"--tokenizer has {tokenizer.vocab_size} tokens. Leave out --vocab_size.")

    def build(tokenizer: Tokenizer, recipe: Recipe) -> GPT:
        model = GPT(replace(recipe.shape, vocab_size=tokenizer.vocab_size))
        if recipe.architecture == "normed":
            set_first_weights(model, recipe.zero_init)
        elif recipe.zero_init:
            model.zero_output_projections()
        return model

    return InitialModel(build, tokenizer, largest_shape(options, tokenizer.vocab_size if tokenizer else None))


def _starting_from(loaded: LoadedModel, prepare: Callable[[], GPT]) -> InitialModel:
    def build(tokenizer: Tokenizer, recipe: Recipe) -> GPT:
        model = prepare()
        positions = max(model.config.max_position_embeddings, recipe.max_seq_len)
        model.config = replace(model.config, max_position_embeddings=positions)
        return model

    config, fingerprint = loaded.model.config, weights_fingerprint(loaded.model)
    return InitialModel(build, loaded.tokenizer, config, loaded.stages, fingerprint, loaded=loaded)
