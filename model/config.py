"""The shape of a model, the presets, and their spelling in a `transformers` config.json."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from mindling.errors import MindlingError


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

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def to_transformers(self) -> dict[str, Any]:
        settings = asdict(self) | {"head_dim": self.head_size}
        family = "Qwen3" if settings.pop("qk_norm") else "Llama"
        return {
            "architectures": [f"{family}ForCausalLM"],
            "model_type": family.lower(),
            **settings,
            "hidden_act": "silu",
            "attention_bias": False,
            # transformers 4 reads `rope_theta`, and 5 reads this.
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
        }

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> Self:
        if not isinstance(settings, dict):
            raise MindlingError("The model's config.json is not a JSON object. Copy or download it again.")
        _refuse_unimplemented(settings)
        qwen = settings["model_type"] == "qwen3"
        defaults = {  # What transformers assumes where the file is silent.
            "num_key_value_heads": settings.get("num_attention_heads"),
            "head_dim": 128 if qwen else 0,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "max_position_embeddings": 32768 if qwen else 2048,
            "tie_word_embeddings": False,
        }
        rotary = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        given = settings | rotary | {"qk_norm": qwen}
        values: dict[str, Any] = defaults | {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in SHAPE_FLAGS if values.get(name) is None]:
            raise MindlingError(f"The model's config.json lacks {', '.join(missing)}. Copy or download it again.")
        if wrong := [field.name for field in fields(cls) if not isinstance(values[field.name], int | float)]:
            raise MindlingError(f"The model's config.json has the wrong type of value for {', '.join(wrong)}. Fix it.")
        return cls(**{field.name: values[field.name] for field in fields(cls)})


SHAPE_FLAGS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)

PRESETS = {
    "tiny": ModelConfig(128, num_hidden_layers=2, num_key_value_heads=2, intermediate_size=384, num_attention_heads=4),
    "26m": ModelConfig(512, num_hidden_layers=8, num_key_value_heads=2, intermediate_size=1408),
    "64m": ModelConfig(
        768, num_hidden_layers=8, num_key_value_heads=4, intermediate_size=2432, qk_norm=True, rms_norm_eps=1e-6
    ),
    "104m": ModelConfig(768, num_hidden_layers=16, num_key_value_heads=2, intermediate_size=2048),
}


def _refuse_unimplemented(settings: dict[str, Any]) -> None:
    """A setting that we ignored would give a model that loads and is wrong."""
    rotary = [settings.get(name) or {} for name in ("rope_scaling", "rope_parameters")]
    # Qwen3's files may give a window that they never switch on.
    switched_on = settings.get("use_sliding_window", settings.get("model_type") != "qwen3")
    sliding = switched_on and settings.get("sliding_window")
    features = {
        "experts": any(settings.get(name) for name in ("num_experts", "num_local_experts", "use_moe")),
        "rotary scaling (rope_scaling)": any(
            part.get("rope_type", part.get("type", "default")) != "default" for part in rotary
        ),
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
        f"the model_type {settings.get('model_type')!r}": settings.get("model_type") not in ("llama", "qwen3"),
    }
    if used := [name for name, present in features.items() if present]:
        raise MindlingError(
            f"This model uses {' and '.join(used)}, which Mindling does not implement. "
            "Choose a plain, dense Llama or Qwen3 model."
        )
