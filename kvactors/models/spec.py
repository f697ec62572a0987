"""The families that the builder knows, and the spec that it reads from their config.json."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from kvactors.errors import ModelError
from kvactors.models import rope
from kvactors.models.rope import Count, Rope


@dataclass(frozen=True)
class Architecture:
    """How a family differs from plain Llama."""

    head_class: str
    switches: frozenset[str]
    """The optional features that its config may turn on."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where the config is silent."""
    qkv_bias: bool = False
    qk_norm: bool = False
    fused: bool = False
    """The checkpoint stores Q, K and V as one matrix, and gate and up as another."""


_QWEN_WINDOWS = frozenset({"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"})
_QWEN_DEFAULTS = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", frozenset({"attention_bias", "mlp_bias"})),
    "mistral": Architecture(
        "MistralForCausalLM",
        frozenset({"sliding_window"}),
        {"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _QWEN_WINDOWS, _QWEN_DEFAULTS, qkv_bias=True),
    "qwen3": Architecture(
        "Qwen3ForCausalLM",
        _QWEN_WINDOWS | {"attention_bias"},
        _QWEN_DEFAULTS | {"head_dim": 128},
        qk_norm=True,
    ),
    "phi3": Architecture(
        "Phi3ForCausalLM",
        frozenset({"sliding_window", "partial_rotary_factor"}),
        {"rms_norm_eps": 1e-5},
        fused=True,
    ),
}

_SWITCHES = frozenset().union(*(architecture.switches for architecture in ARCHITECTURES.values()))
_OFF_AT_ONE = frozenset({"partial_rotary_factor", "full_attn_mod", "interpolate_factor"})

# Keys about training, provenance, decoding or other runtimes. None changes the logits.
_BOOKKEEPING = re.compile(
    r"_.*|.*_(token_ids?|version|dropout|pdrop)|unsloth_.*|transformers\.js_config|is_llama_config"
    r"|model_type|architectures|auto_map|(torch_)?dtype|initializer_range|pretraining_tp|use_cache"
    r"|gradient_checkpointing|output_(attentions|hidden_states|past)|return_dict|tokenizer_class"
    r"|id2label|label2id|task_specific_params|name_or_path|model_name|(max_)?seq(uence)?_length"
    r"|(model_)?max_length|do_sample|temperature|top_[kp]|repetition_penalty|attn_implementation"
)


class _Config(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class Projection(NamedTuple):
    """A weight matrix, stacked from one or more of the checkpoint's modules."""

    parts: dict[str, int]
    """Each module's name and number of rows."""
    columns: int
    bias: bool = False
    sensitive: bool = False
    """Whether it keeps 8 bits in an int4 model."""

    @property
    def name(self) -> str:
        return "+".join(self.parts)

    @property
    def rows(self) -> int:
        return sum(self.parts.values())


class Layer(NamedTuple):
    """A layer's modules in the order they run. A norm is given by its name in the checkpoint."""

    attention_norm: str
    qkv: Projection
    qk_norms: tuple[str, ...]
    """The queries' and the keys', or none."""
    window: int | None
    output: Projection
    mlp_norm: str
    gate_up: tuple[Projection, ...]
    """Two matrices, or one that holds the gate above the other."""
    down: Projection


class Decoder(msgspec.Struct, frozen=True):
    """Everything but the weights that decides what a model computes.

    The stock graph (`models/graph.py`) and the kernels' graph (`kernels/graph.py`) are both built from it.
    """

    FINAL_NORM: ClassVar[str] = "model.norm"

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """One for each layer."""
    rope: Rope
    epsilon: float
    tied: bool
    fused: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @property
    def embedding(self) -> Projection:
        return Projection({"model.embed_tokens": self.vocab_size}, self.hidden_size, sensitive=True)

    @property
    def head(self) -> Projection:
        return self.embedding if self.tied else self.embedding._replace(parts={"lm_head": self.vocab_size})

    @property
    def layers(self) -> list[Layer]:
        return [self._layer(f"model.layers.{index}", window) for index, window in enumerate(self.windows)]

    def _layer(self, at: str, window: int | None) -> Layer:
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if self.fused:
            qkv, gate_up = {"qkv": queries + 2 * keys}, {"gate_up": 2 * mlp}
        else:
            qkv, gate_up = {"q": queries, "k": keys, "v": keys}, {"gate": mlp, "up": mlp}
        qkv = {f"{at}.self_attn.{name}_proj": rows for name, rows in qkv.items()}
        return Layer(
            attention_norm=f"{at}.input_layernorm",
            # Of all matrices, this one repays extra bits best: on SmolLM2, 9% more bytes for 40% less KL.
            qkv=Projection(qkv, hidden, self.qkv_bias, sensitive=True),
            qk_norms=(f"{at}.self_attn.q_norm", f"{at}.self_attn.k_norm") if self.qk_norm else (),
            window=window,
            output=Projection({f"{at}.self_attn.o_proj": hidden}, queries, self.output_bias),
            mlp_norm=f"{at}.post_attention_layernorm",
            gate_up=tuple(
                Projection({f"{at}.mlp.{name}_proj": rows}, hidden, self.mlp_bias)
                for name, rows in gate_up.items()
            ),
            down=Projection({f"{at}.mlp.down_proj": hidden}, mlp, self.mlp_bias),
        )


def read_decoder(name: str, config: dict[str, Any], max_context: int | None) -> Decoder:
    """Reads the config of one of `ARCHITECTURES`, refusing whatever the builder would get wrong."""
    try:
        return _read(ARCHITECTURES[config["model_type"]], config, max_context)
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelError(
            f"Cannot build {name} from its config.json: {error}. If the file is right, convert the model "
            "with `optimum-cli export openvino` and load the folder that it writes."
        ) from error


def _read(architecture: Architecture, config: dict[str, Any], max_context: int | None) -> Decoder:
    known = ({*_Config.__struct_fields__, *rope.CONFIG_KEYS} - _SWITCHES) | architecture.switches
    _refuse_unknown_features(architecture, config, known)
    c = msgspec.convert(
        {**architecture.defaults, **{key: config[key] for key in known & config.keys()}}, _Config
    )
    kv_heads = c.num_key_value_heads or c.num_attention_heads
    if c.num_attention_heads % kv_heads:
        raise ValueError("`num_attention_heads` is not a multiple of `num_key_value_heads`")
    head_size = c.head_dim or c.hidden_size // c.num_attention_heads
    limit = c.max_position_embeddings
    return Decoder(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        mlp_size=c.intermediate_size,
        heads=c.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=tuple(window if window and window < limit else None for window in _windows(c)),
        rope=rope.read_rope(config, head_size, limit, max_context or limit),
        epsilon=c.rms_norm_eps,
        tied=c.tie_word_embeddings,
        fused=architecture.fused,
        qk_norm=architecture.qk_norm,
        qkv_bias=architecture.qkv_bias or bool(c.attention_bias),
        output_bias=bool(c.attention_bias),
        mlp_bias=bool(c.mlp_bias),
    )


def _refuse_unknown_features(architecture: Architecture, config: dict[str, Any], known: set[str]) -> None:
    if config.get("architectures") not in (None, [], [architecture.head_class]):
        raise ValueError(f"`architectures` is {config['architectures']}, not {architecture.head_class}")
    # transformers 5 nests this switch among the RoPE settings.
    partial = rope.rope_settings(config).get("partial_rotary_factor")
    for key, value in (config | {"partial_rotary_factor": partial}).items():
        is_on = value and not (key in _OFF_AT_ONE and value == 1)
        if is_on and key not in known and not _BOOKKEEPING.fullmatch(key):
            raise ValueError(f"`{key}` is not implemented for {config['model_type']}")


def _windows(c: _Config) -> list[int | None]:
    window = None if c.use_sliding_window is False else c.sliding_window
    if c.layer_types is None:
        return [
            window if layer >= (c.max_window_layers or 0) else None for layer in range(c.num_hidden_layers)
        ]
    if len(c.layer_types) != c.num_hidden_layers:
        raise ValueError("`layer_types` does not have one entry for each layer")
    return [window if kind == "sliding_attention" else None for kind in c.layer_types]
