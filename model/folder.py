"""The model folder: the one weight format, which stock `transformers` opens with no custom code.

The exception is a model that was trained with edited code. Its config.json says so, and only that code opens it.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
import xxhash
from torch import Tensor

from mindling.errors import MindlingError
from mindling.files import read_json, write_json
from mindling.locate import PICKLED_FILES, SMALL_FILES, STARTING_MODEL, checkpoint_folders, locate, starting_model_named
from mindling.model.config import MINIMIND_POSITIONS, MINIMIND_TRAINED, ModelConfig
from mindling.model.edits import CODE_FOLDER, marked_as_edited, read_settings
from mindling.model.function import Edit, OtherFunctionError, edit_of, require_function
from mindling.model.gpt import GPT
from mindling.model.lora import ADAPTER_CONFIG, adapter_settings, load_adapter, merged_weights
from mindling.model.own_sampling import GENERATION_CONFIG, GREEDY, after_training, as_sampling, read_own_sampling
from mindling.model.record import has_fixed_answers, read_stages, teaching_stage, was_taught_to_chat, write_stages
from mindling.model.sampling import Sampling
from mindling.model.tensor_files import WEIGHT_FILES, read_weights, save_tensors, weight_file
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat

# At the usual limit, a reply would often end before its thought does.
TOKENS_WITH_A_THOUGHT = 2048


@dataclass
class LoadedModel:
    model: GPT
    tokenizer: Tokenizer
    stages: list[dict[str, Any]]
    """How the weights came to be, oldest stage first. Empty for a model from elsewhere."""
    folder: Path
    base_folders: tuple[Path, ...] = ()
    """For an adapter, where the rest of the weights came from."""
    own_sampling: dict[str, Any] = field(default_factory=dict)
    """The sampling settings in its generation_config.json."""

    @property
    def can_chat(self) -> bool:
        """A pretrained model carries a chat template for later, but has not learned to use it."""
        return self.tokenizer.chat_template is not None and was_taught_to_chat(self.stages)

    @property
    def chat_format(self) -> ChatFormat | None:
        """None for a base model, and for a model from elsewhere that chats in some other format than ChatML."""
        try:
            return ChatFormat.of(self.tokenizer) if self.can_chat else None
        except MindlingError:
            return None

    @property
    def sampling(self) -> Sampling:
        """What suits this model."""
        sampling = as_sampling(_sampling_settings(self.stages, self.own_sampling))
        return replace(sampling, max_new_tokens=TOKENS_WITH_A_THOUGHT) if self._thinks_unasked else sampling

    @property
    def _thinks_unasked(self) -> bool:
        if (chat := self.chat_format) and chat.switch:
            return chat.switch.unset != chat.switch.off
        return bool(teaching_stage(self.stages).get("mostly_thinks"))


def load_model(
    name: str | Path,
    device: str | torch.device = "cpu",
    *,
    rope_scaling_factor: float | None = None,
    to_chat: bool = False,
) -> LoadedModel:
    """Load a run folder, a checkpoint, a model folder, an adapter (merged into its base) or a Hub id, in fp32.

    With `to_chat`, a chat template that is not ChatML is refused before any weights are read.
    """
    # A Hub model's weights are fetched only once its config and tokenizer have been accepted.
    folder = locate(name, hub_files=SMALL_FILES)
    is_local = Path(name).expanduser().exists()
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        base, stages = _load_base(folder), read_stages(folder)
        load_adapter(folder if is_local else locate(name), base.model)
        last = (stages or [{}])[-1]
        config = _stretched(base.model.config, base.stages, last.get("rope_scaling_factor"))
        config = replace(
            config, max_position_embeddings=max(config.max_position_embeddings, last.get("max_seq_len", 0))
        )
        model = model_from_weights(_stretched(config, base.stages, rope_scaling_factor), merged_weights(base.model))
        tokenizer = Tokenizer.load(folder) if (folder / "tokenizer.json").is_file() else base.tokenizer
        tokenizer.more_stop_ids = base.tokenizer.more_stop_ids
        base_folders = (base.folder, *base.base_folders)
        own_sampling = after_training(base.own_sampling)
        return LoadedModel(model.to(device), tokenizer, stages or base.stages, folder, base_folders, own_sampling)
    if not (folder / "config.json").is_file():
        cure = "Convert it with `mindling import`" if folder.suffix == ".pth" else "Give a run folder or a model folder"
        raise MindlingError(f"--model {name} is not a model: it has no config.json. {cure}.")
    settings, trained_as = read_settings(folder)
    config, tokenizer = ModelConfig.from_transformers(settings), Tokenizer.load(folder)
    require_function(config, trained_as, folder)
    config = _stretched(config, read_stages(folder), rope_scaling_factor, settings["model_type"] == "minimind")
    tokenizer.more_stop_ids = _own_stop_ids(folder, settings, tokenizer.vocab_size)
    if to_chat and tokenizer.chat_template is not None:
        ChatFormat.of(tokenizer)
    if tokenizer.vocab_size > config.vocab_size:
        raise MindlingError(
            f"The tokenizer in {folder} has {tokenizer.vocab_size} tokens, but the model has {config.vocab_size}. "
            "Put the model's own tokenizer back."
        )
    folder = folder if is_local else locate(name)
    if not is_local and weight_file(folder) is None:
        folder = locate(name, hub_files=PICKLED_FILES)
    weights = read_weights(folder)
    if settings["model_type"] == "minimind":  # Its config does not say.
        config = replace(config, qk_norm="layers.0.self_attn.q_norm.weight" in weights)
    model = model_from_weights(config, weights)
    return LoadedModel(model.to(device), tokenizer, read_stages(folder), folder, own_sampling=read_own_sampling(folder))


def require_function_of(folder: Path) -> None:
    """Refuse a model folder whose weights were trained as another function than the code computes."""
    settings, trained_as = read_settings(folder)
    require_function(ModelConfig.from_transformers(settings), trained_as, folder)


def save_model(
    folder: Path,
    model: GPT,
    tokenizer: Tokenizer,
    stages: Sequence[Mapping[str, Any]] = (),
    dtype: torch.dtype = torch.float32,
    own_sampling: Mapping[str, Any] | None = None,
) -> None:
    """Write a model folder, with any adapter merged. Use `atomic_write` to make it all or nothing."""
    save_description(folder, model.config, tokenizer, stages, dtype, own_sampling)
    weights = {name: weight.to("cpu", dtype).contiguous() for name, weight in stored_weights(model).items()}
    if edit_of(model.config):  # It may have one weight under two names, which safetensors refuses.
        weights = {name: weight.clone() for name, weight in weights.items()}
    save_tensors(weights, folder / WEIGHT_FILES[0])


def stored_weights(model: GPT) -> dict[str, Tensor]:
    """The weights under the names that `transformers` gives them, with any adapter merged."""
    return {name if name == "lm_head.weight" else f"model.{name}": w for name, w in merged_weights(model).items()}


def save_description(
    folder: Path,
    config: ModelConfig,
    tokenizer: Tokenizer,
    stages: Sequence[Mapping[str, Any]],
    dtype: torch.dtype = torch.float32,
    own_sampling: Mapping[str, Any] | None = None,
) -> None:
    """All of a model folder but its weights."""
    write_description(folder, config, edit_of(config), tokenizer, stages, dtype, own_sampling)


def write_description(
    folder: Path,
    config: ModelConfig,
    edit: Edit | None,
    tokenizer: Tokenizer,
    stages: Sequence[Mapping[str, Any]],
    dtype: torch.dtype = torch.float32,
    own_sampling: Mapping[str, Any] | None = None,
) -> None:
    """For a background thread, which must not look for the `edit` itself: that draws on torch's random numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id, "pad_token_id": tokenizer.pad_id}
    precision = {"dtype": str(dtype).removeprefix("torch.")}
    settings = config.to_transformers() | ids | precision
    if edit:
        settings = marked_as_edited(settings, edit.fingerprint)
        (folder / CODE_FOLDER).mkdir(exist_ok=True)
        for name, source in edit.sources.items():
            (folder / CODE_FOLDER / name).write_bytes(source)
    write_json(folder / "config.json", settings)
    stops = {"eos_token_id": sorted(tokenizer.stop_ids)} if len(tokenizer.stop_ids) > 1 else {}
    write_json(folder / GENERATION_CONFIG, ids | stops | _sampling_settings(stages, own_sampling or {}))
    save_tokenizer_and_record(folder, tokenizer, stages)


def save_tokenizer_and_record(folder: Path, tokenizer: Tokenizer, stages: Sequence[Mapping[str, Any]]) -> None:
    tokenizer.save(folder, for_chat=tokenizer.chat_template is not None and was_taught_to_chat(stages))
    write_stages(folder, stages)


def stored_dtype(folder: Path) -> torch.dtype:
    """The number type that a folder's config.json gives for its weights."""
    settings = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    halves = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    return halves.get(settings.get("dtype", settings.get("torch_dtype", "")), torch.float32)


def model_from_weights(config: ModelConfig, weights: Mapping[str, Tensor]) -> GPT:
    """Build an fp32 model in which every tensor is accounted for."""
    # Older Llama files store the rotary frequencies, which follow from the config.
    weights = {name: weight for name, weight in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings and "lm_head.weight" in weights:
        output = weights.pop("lm_head.weight")
        if not torch.equal(output, weights.setdefault("embed_tokens.weight", output)):
            raise MindlingError("lm_head.weight differs from the embedding. Set tie_word_embeddings to false.")
    # The meta device skips making weights that are then replaced. But an edit may share a weight between two layers,
    # or build tensors that no file holds, so an edited model is made in full and then filled.
    is_edited = edit_of(config) is not None
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if is_edited else "meta"):
        model = GPT(config)
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    parameters = {name: weights[name] for name, _ in model.named_parameters() if name in weights}
    faults = {
        "missing": shapes.keys() - weights.keys(),
        "unexpected": weights.keys() - shapes.keys(),
        "not floating point": {name for name, weight in parameters.items() if not weight.is_floating_point()},
        "wrong shape": {name for name in shapes.keys() & weights.keys() if weights[name].shape != shapes[name]},
    }
    if found := [f"{fault}: {', '.join(sorted(names)[:4])}" for fault, names in faults.items() if names]:
        raise MindlingError(f"The weights do not fit the model's config ({'; '.join(found)}). Use the matching files.")
    # A copy, because safetensors hands out views of a file that may be replaced while we train.
    copies = {name: weight.to(torch.float32, copy=True) for name, weight in weights.items()}
    model.load_state_dict(copies, assign=not is_edited)
    return model


def weights_fingerprint(model: GPT) -> str:
    digest = xxhash.xxh3_64()
    for weight in model.state_dict().values():
        digest.update(weight.cpu().contiguous().numpy().data.cast("B"))
    return digest.hexdigest()


def _stretched(
    config: ModelConfig, stages: list[dict[str, Any]], factor: float | None, is_minimind: bool = False
) -> ModelConfig:
    is_minimind = is_minimind or any(stage.get("stage") == "import" for stage in stages)
    overstated = is_minimind and config.max_position_embeddings == MINIMIND_POSITIONS
    return config.with_yarn(factor, MINIMIND_TRAINED if overstated else None)


def _sampling_settings(stages: Sequence[Mapping[str, Any]], own: Mapping[str, Any]) -> dict[str, Any]:
    """Where each question has one right answer, chance or a penalty can only spoil it."""
    return dict(GREEDY if has_fixed_answers(stages) else own)


def _own_stop_ids(folder: Path, settings: dict[str, Any], vocab_size: int) -> frozenset[int]:
    """As in `transformers`, generation_config.json comes before config.json."""
    file = folder / GENERATION_CONFIG
    given = read_json(file) if file.is_file() else settings
    ids = given.get("eos_token_id") if isinstance(given, dict) else None
    return frozenset(
        each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int) and 0 <= each < vocab_size
    )


def _load_base(adapter: Path) -> LoadedModel:
    settings = adapter / ADAPTER_CONFIG
    base = adapter_settings(adapter).get("base_model_name_or_path")
    if not base or Path(base).resolve() == adapter.resolve():
        raise MindlingError(f"The adapter names no base model. Set base_model_name_or_path in {settings}.")
    try:
        return find_base(base, adapter, read_stages(adapter))
    except OtherFunctionError:
        raise
    except MindlingError as error:
        raise MindlingError(
            f"The adapter in {adapter} has lost its base model: {error} Use the model/ folder of its run, which has "
            f"the two merged, or set base_model_name_or_path in {settings} to the original weights."
        ) from error


def find_base(name: str, near: Path, stages: list[dict[str, Any]]) -> LoadedModel:
    """The weights on which the last of `stages` began. They were at `name`, and `near` is where that stage is now."""
    failure = MindlingError(f"It was trained on other weights than {name} has now.")
    # Only weights that can be recognised are looked for in other places.
    is_recognisable = len(stages) > 1 or any(stage.get("base_fingerprint") for stage in stages)
    for place in dict.fromkeys((name, *(_other_places(name, near.resolve()) if is_recognisable else ()))):
        try:
            # A base has a shorter history. This also keeps an adapter from being tried as its own base.
            may_be_base = place == name or len(read_stages(locate(place))) < len(stages)
            if may_be_base and _is_base_of(stages, loaded := load_model(place)):
                return loaded
        except MindlingError as error:
            if place == name or isinstance(error, OtherFunctionError):
                failure = error
    raise failure


def _other_places(name: str, near: Path) -> Iterator[Path]:
    """A run's own copy, its --model, the same path from another folder, and what a run that went on has kept."""
    around, parts = (near, *near.parents), PureWindowsPath(name).parts  # These end at either kind of slash.
    runs = around[:4]  # The deepest adapter in a run is checkpoints/STEP/adapter.
    given = (Path(model) for model in map(starting_model_named, runs) if model)
    moved = (folder.joinpath(*parts[first:]) for first in range(len(parts)) for folder in around)
    for place in (*(run / STARTING_MODEL for run in runs), Path(name).expanduser(), *given, *moved):
        run = place.parent if place.name in ("model", "best") else place
        if os.path.isdir(run):  # noqa: PTH112, since Path.is_dir raises where a folder may not be entered.
            yield from [place] if place.is_dir() and str(place) != name else []
            yield from (*sorted(run.glob("model-step-*")), *sorted(run.glob("best-step-*")), *checkpoint_folders(run))


def _is_base_of(adapter_stages: list[dict[str, Any]], base: LoadedModel) -> bool:
    if not adapter_stages:  # An adapter from elsewhere says nothing about its base but the name.
        return True
    if fingerprint := adapter_stages[-1].get("base_fingerprint"):
        return bool(fingerprint == weights_fingerprint(base.model))
    # An older record has no fingerprint, but does have the base's own history.
    ours, theirs = (
        [(s.get("stage"), s.get("steps"), s.get("tokens")) for s in each] for each in (adapter_stages[:-1], base.stages)
    )
    return ours == theirs
