"""The shape of a model, the presets, and their spelling in a `transformers` config.json."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from mindling.errors import MindlingError
from mindling.model.rotary import TURN_KEYS, RopeScaling, rope_type_of


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int
    num_hidden_layers: int
    num_key_value_heads: int
    intermediate_size: int
    num_attention_heads: int = 8
    vocab_size: int = 6400
    head_dim: int = 0  # 0 shares the width among the heads.
    qk_norm: bool = False
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    max_position_embeddings: int = 512
    tie_word_embeddings: bool = True
    qkv_bias: bool = False
    rope_scaling: RopeScaling | None = None
    num_experts: int = 0  # 0 is a dense model. Otherwise, each expert is `intermediate_size` wide.
    num_experts_per_tok: int = 1
    norm_topk_prob: bool = True  # Whether the weights of a token's experts are scaled to add up to 1.

    def __post_init__(self) -> None:
        for name in SHAPE_FLAGS:
            if getattr(self, name) < 1:
                raise MindlingError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        heads = f"--num_attention_heads {self.num_attention_heads}"
        if self.num_attention_heads % self.num_key_value_heads:
            raise MindlingError(f"{heads} must be a multiple of --num_key_value_heads {self.num_key_value_heads}.")
        if not self.head_dim and self.hidden_size % (2 * self.num_attention_heads):
            raise MindlingError(
                f"--hidden_size {self.hidden_size} must be a multiple of twice {heads}: "
                "the heads share the width, and rotary positions turn pairs of numbers."
            )
        if self.num_experts < 0 or self.num_experts == 1:
            raise MindlingError(f"--num_experts must be at least 2, or 0 for a dense model, not {self.num_experts}.")
        if not 1 <= self.num_experts_per_tok <= max(1, self.num_experts):
            raise MindlingError(
                f"--num_experts_per_tok must be from 1 to --num_experts ({self.num_experts}), "
                f"not {self.num_experts_per_tok}."
            )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def block_weights(self) -> int:
        """Of the blocks' matrices that one token passes through."""
        attention = 2 * self.head_size * (self.num_attention_heads + self.num_key_value_heads)
        feed_forward = 3 * self.intermediate_size * self.num_experts_per_tok
        return self.num_hidden_layers * self.hidden_size * (attention + feed_forward)

    @property
    def active_weights(self) -> int:
        """Those, and the output layer's."""
        return self.block_weights + self.vocab_size * self.hidden_size

    @property
    def family(self) -> str:
        """The architecture by which other programs know such a model."""
        if self.num_experts:
            return "Qwen3Moe"
        return "Qwen3" if self.qk_norm else "Qwen2" if self.qkv_bias else "Llama"

    def with_yarn(self, factor: float | None, trained: int | None = None) -> Self:
        """For `factor` times the trained length. 1 takes YaRN away, and None changes nothing."""
        if factor is None:
            return self
        if not 1 <= factor <= 1024:
            raise MindlingError(f"--rope_scaling_factor must be from 1 to 1024, not {factor:g}.")
        if self.rope_scaling and self.rope_scaling.rope_type != "yarn":
            raise MindlingError("This model has Llama 3's rotary scaling already. Leave out --rope_scaling_factor.")
        trained = trained or self.max_position_embeddings
        trained = self.rope_scaling.original_max_position_embeddings if self.rope_scaling else trained
        scaling = RopeScaling.yarn(factor, trained) if factor > 1 else None
        return replace(self, rope_scaling=scaling, max_position_embeddings=round(trained * factor))

    def to_transformers(self) -> dict[str, Any]:
        unwritten = ("qk_norm", "qkv_bias", "rope_scaling", *(() if self.num_experts else EXPERT_SETTINGS))
        settings = {name: value for name, value in asdict(self).items() if name not in unwritten}
        settings |= {"moe_intermediate_size": self.intermediate_size} if self.num_experts else {}
        scaling = self.rope_scaling.to_transformers() if self.rope_scaling else {}
        return {
            "architectures": [f"{self.family}ForCausalLM"],
            "model_type": self.family.lower().replace("moe", "_moe"),
            **settings,
            "head_dim": self.head_size,
            "hidden_act": "silu",
            **({} if self.qkv_bias else {"attention_bias": False}),
            # transformers 4 reads `rope_theta` and `rope_scaling`, and 5 reads `rope_parameters`.
            **({"rope_scaling": scaling} if scaling else {}),
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta, **scaling},
        }

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> Self:
        if not isinstance(settings, dict):
            raise MindlingError("The model's config.json is not a JSON object. Copy or download it again.")
        _refuse_unimplemented(settings)
        kind, rotary = settings["model_type"], settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if trained := settings.get("original_max_position_embeddings"):  # In transformers, this place comes first.
            rotary = rotary | {"original_max_position_embeddings": trained}
        defaults = {"num_key_value_heads": settings.get("num_attention_heads")} | DEFAULTS | DEFAULTS_BY_TYPE[kind]
        theta = {"rope_theta": rotary.get("rope_theta") or settings.get("rope_theta")}
        family = {"qk_norm": kind in ("qwen3", "qwen3_moe"), "qkv_bias": kind == "qwen2"}
        given = settings | theta | family | _expert_settings(settings)
        values: dict[str, Any] = defaults | {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in SHAPE_FLAGS if values.get(name) is None]:
            raise MindlingError(f"The model's config.json lacks {', '.join(missing)}. Copy or download it again.")
        # A field that an edit has added to this class may be of any type, and keeps its default in older models.
        found = [field for field in fields(cls) if field.name in values and field.name != "rope_scaling"]
        numbers = {field.name: values[field.name] for field in found}
        numeric = [field.name for field in found if field.type in (int, float, bool)]
        if wrong := [name for name in numeric if not isinstance(numbers[name], int | float)]:
            raise MindlingError(f"The model's config.json has the wrong type of value for {', '.join(wrong)}. Fix it.")
        config = cls(**numbers, rope_scaling=RopeScaling.from_transformers(rotary, numbers["max_position_embeddings"]))
        if (scaling := config.rope_scaling) and scaling.rope_type == "yarn":
            # Qwen's instructions add YaRN to a config and leave its length as it was.
            reach = round(scaling.factor * scaling.original_max_position_embeddings)
            return replace(config, max_position_embeddings=max(config.max_position_embeddings, reach))
        return config


# What each model's own code assumes where the file is silent.
DEFAULTS = {
    "head_dim": 0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {},
    "minimind": {"rope_theta": 1e6, "tie_word_embeddings": True},
}
SHAPE_FLAGS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
EXPERT_FLAGS = ("num_experts", "num_experts_per_tok")
EXPERT_SETTINGS = (*EXPERT_FLAGS, "norm_topk_prob")

# MiniMind's configs give far more positions than it is trained on. Its own YaRN starts from the second number.
MINIMIND_POSITIONS, MINIMIND_TRAINED = 32_768, 2048

PRESETS = {
    "tiny": ModelConfig(128, num_hidden_layers=2, num_key_value_heads=2, intermediate_size=384, num_attention_heads=4),
    "26m": ModelConfig(512, num_hidden_layers=8, num_key_value_heads=2, intermediate_size=1408),
    "64m": ModelConfig(
        768, num_hidden_layers=8, num_key_value_heads=4, intermediate_size=2432, qk_norm=True, rms_norm_eps=1e-6
    ),
    "104m": ModelConfig(768, num_hidden_layers=16, num_key_value_heads=2, intermediate_size=2048),
}
PRESETS["198m"] = replace(PRESETS["64m"], num_experts=4)


def _expert_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Where the file is silent, the values are those of the model's own code."""
    usual: dict[str, Any]
    if settings["model_type"] == "qwen3_moe":
        usual = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False, "moe_intermediate_size": 768}
    elif settings["model_type"] == "minimind" and settings.get("use_moe"):
        usual = {"num_experts": 4, "num_experts_per_tok": 1, "norm_topk_prob": True, "moe_intermediate_size": None}
    else:
        return {"num_experts": 0, "num_experts_per_tok": 1, "norm_topk_prob": True}
    found = {name: settings.get(name, value) for name, value in usual.items()}
    return found | {
        "num_experts": settings.get("num_local_experts") or found["num_experts"],  # As transformers 5 writes it.
        "intermediate_size": found["moe_intermediate_size"] or settings.get("intermediate_size"),
    }


def _refuse_unimplemented(settings: dict[str, Any]) -> None:
    """A setting that we ignored would give a model that loads and is wrong."""
    rotary = [settings.get(name) or {} for name in ("rope_scaling", "rope_parameters")]
    if not all(isinstance(part, dict) for part in rotary):
        raise MindlingError("The model's config.json has the wrong type of value for rope_scaling. Fix it.")
    kind = settings.get("model_type")
    # Qwen's files may give a window that they never switch on, and MiniMind's a number of experts.
    sliding = settings.get("use_sliding_window", not str(kind).startswith("qwen")) and settings.get("sliding_window")
    has_experts = any(settings.get(name) for name in ("num_experts", "num_local_experts", "use_moe"))
    unknown = sorted({rope_type_of(part) for part in rotary} - {"default", *TURN_KEYS})
    features = {
        "experts of another kind than Qwen3's": has_experts and kind not in ("qwen3_moe", "minimind"),
        "MiniMind2's shared experts (n_routed_experts)": settings.get("use_moe") and "n_routed_experts" in settings,
        "experts in only some layers (mlp_only_layers, decoder_sparse_step)": settings.get("mlp_only_layers")
        or settings.get("decoder_sparse_step", 1) != 1,
        f"{' and '.join(unknown)} rotary scaling (rope_scaling)": unknown,
        "a variant of YaRN (mscale, truncate)": any(
            part.get("mscale_all_dim") or not part.get("truncate", True) for part in rotary
        ),
        "MiniMind2's own kind of YaRN (inference_rope_scaling)": "n_routed_experts" in settings
        and settings.get("inference_rope_scaling"),
        "MiniMind's layout from before April 2025 (dim)": kind == "minimind" and "dim" in settings,
        "interleaved rotary pairs (rope_interleaved)": settings.get("rope_interleaved"),
        "partial rotary positions (partial_rotary_factor)": any(
            part.get("partial_rotary_factor", 1) != 1 for part in [settings, *rotary]
        ),
        "a sliding window (sliding_window)": sliding or "sliding_attention" in (settings.get("layer_types") or ()),
        "biases (attention_bias)": settings.get("attention_bias"),
        "biases (mlp_bias)": settings.get("mlp_bias"),
        "dropout (attention_dropout)": settings.get("attention_dropout"),
        "quantized weights (quantization_config)": settings.get("quantization_config"),
        f"the activation {settings.get('hidden_act')} (hidden_act)": settings.get("hidden_act", "silu") != "silu",
        f"the model_type {kind!r}": str(kind) not in DEFAULTS_BY_TYPE,
    }
    if used := [name for name, present in features.items() if present]:
        raise MindlingError(
            f"This model uses {' and '.join(used)}, which Mindling does not implement. "
            "It runs MiniMind, Qwen2, Qwen2.5, Qwen3, Qwen3-MoE, Llama 3.2 and SmolLM2 models."
        )
