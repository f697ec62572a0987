"""What all families share: the reading of config.json, and Llama's layers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from kvactors.models.rope import Count, Rope, read_rope, rope_settings
from kvactors.models.spec import Attention, Decoder, Experts, Layer, Mlp, Norm, Projection

LayerTypes = list[Literal["full_attention", "sliding_attention"]]
Taps = Annotated[int, msgspec.Meta(ge=2, le=64)]
ExpertCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]

_OFF_AT_ONE = frozenset({"partial_rotary_factor", "full_attn_mod", "interpolate_factor"})
# Keys about training, provenance, decoding or other runtimes. None changes the logits.
_BOOKKEEPING = re.compile(
    r"_.*|.*_(token_ids?|version|dropout|pdrop)|unsloth_.*|transformers\.js_config|is_llama_config"
    r"|model_type|architectures|auto_map|(torch_)?dtype|initializer_range|pretraining_tp|use_cache"
    r"|gradient_checkpointing|output_(attentions|hidden_states|past)|return_dict|tokenizer_class"
    r"|id2label|label2id|task_specific_params|name_or_path|model_name|(max_)?seq(uence)?_length"
    r"|(model_)?max_length|do_sample|temperature|top_[kp]|repetition_penalty|attn_implementation"
    r"|cache_implementation|output_router_logits|router_aux_loss_coef"
)


class Family(msgspec.Struct, kw_only=True):
    """A config.json, and the spec that follows from it.

    A family has the name of its architecture in transformers. It adds a field for each key that it
    implements, with transformers' default, and overrides the methods where it differs from Llama. Any other
    key that is switched on is refused. A method raises ValueError for a config that it cannot honour.
    """

    UNUSED_KEYS: ClassVar[frozenset[str]] = frozenset()
    """Keys of the family that change no logit."""
    QK_NORMS: ClassVar[tuple[str, str] | None] = None
    """The names of the norms on each head's query and key."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: int | None = None
    max_context: int | None = None
    """The limit that the user asked for. It is no key of the config."""

    @classmethod
    def covers(cls, config: dict[str, Any]) -> bool:
        """Returns False for another architecture that shares the family's `model_type`."""
        return True

    @classmethod
    def read(cls, config: dict[str, Any], max_context: int | None) -> Self:
        # transformers 5 nests this switch among the RoPE settings.
        config = config | {"partial_rotary_factor": rope_settings(config).get("partial_rotary_factor")}
        known = {*cls.__struct_encode_fields__, *cls.UNUSED_KEYS}
        for key, value in config.items():
            is_on = value and not (key in _OFF_AT_ONE and value == 1)
            if is_on and key not in known and not _BOOKKEEPING.fullmatch(key):
                raise ValueError(f"`{key}` is not implemented for {config['model_type']}")
        family = msgspec.convert(config | {"max_context": max_context}, cls)
        for key in "layer_types", "no_rope_layers":
            entries = getattr(family, key, None)
            if entries is not None and len(entries) != family.num_hidden_layers:
                raise ValueError(f"`{key}` does not have one entry for each layer")
        return family

    def kv_heads(self, index: int) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def head_size(self, index: int) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def decoder(self) -> Decoder:
        embedding = Projection({"model.embed_tokens": self.vocab_size}, self.hidden_size, sensitive=True)
        layers = tuple(self.layer(index) for index in range(self.num_hidden_layers))
        ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, Attention)]
        decoder = Decoder(
            embedding=embedding,
            layers=layers,
            final_norm=self.norm("model.norm"),
            head=embedding,
            limit=min((rope.limit for rope in ropes if rope), default=self.max_position_embeddings),
        )
        return decoder if self.tie_word_embeddings else decoder.untied()

    def layer(self, index: int) -> Layer:
        return Layer(
            mixer_norm=self.norm(f"model.layers.{index}.input_layernorm"),
            mixer=self.attention(index),
            mlp_norm=self.norm(f"model.layers.{index}.post_attention_layernorm"),
            mlp=self.experts(index) or self.mlp(index),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(name, size or self.hidden_size, self.rms_norm_eps)

    def biased(self, module: Literal["qkv", "output", "mlp"]) -> bool:
        """Only a family that declares these keys can have biases."""
        return bool(getattr(self, "mlp_bias" if module == "mlp" else "attention_bias", False))

    def attention(self, index: int) -> Attention:
        at = f"model.layers.{index}.self_attn"
        heads, kv_heads, size = self.num_attention_heads, self.kv_heads(index), self.head_size(index)
        if heads % kv_heads:
            raise ValueError("`num_attention_heads` is not a multiple of `num_key_value_heads`")
        queries, keys = heads * size, kv_heads * size
        qkv = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        rope, window = self.rope(index), self.window(index)
        limit = rope.limit if rope else self.max_position_embeddings
        attention = Attention(
            # Of all matrices, this one repays extra bits best: on SmolLM2, 9% more bytes for 40% less KL.
            qkv=Projection(qkv, self.hidden_size, self.biased("qkv"), sensitive=True),
            output=Projection({f"{at}.o_proj": self.hidden_size}, queries, self.biased("output")),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            rope=rope,
            scale=size**-0.5,
            window=window if window and window < max(limit, self.max_position_embeddings) else None,
        )
        if self.QK_NORMS is None:
            return attention
        query_norm, key_norm = (self.norm(f"{at}.{name}", size) for name in self.QK_NORMS)
        return replace(attention, query_norm=query_norm, key_norm=key_norm)

    def experts(self, index: int) -> Experts | None:
        """The layer's experts, if it has them in place of an MLP."""
        return None

    def routed(self, at: str, router: str, count: int, chosen: int, size: int) -> Experts:
        if chosen > count:
            raise ValueError("`num_experts_per_tok` is more than the number of experts")
        scores = Projection({f"{at}.{router}": count}, self.hidden_size, sensitive=True)
        return Experts(f"{at}.experts", scores, chosen, size)

    def mlp(self, index: int) -> Mlp:
        return self.gated_mlp(f"model.layers.{index}.mlp", self.intermediate_size)

    def gated_mlp(
        self, at: str, size: int, gate_up: Sequence[str] = ("gate_proj", "up_proj"), down: str = "down_proj"
    ) -> Mlp:
        """`gate_up` names two modules, or one that holds both."""
        hidden, bias, rows = self.hidden_size, self.biased("mlp"), 2 * size // len(gate_up)
        return Mlp(
            gate_up=tuple(Projection({f"{at}.{name}": rows}, hidden, bias) for name in gate_up),
            down=Projection({f"{at}.{down}": hidden}, size, bias),
        )

    def window(self, index: int) -> int | None:
        return None

    def rope(self, index: int) -> Rope | None:
        limit = self.max_position_embeddings
        return read_rope(self.rope_settings(index), self.head_size(index), limit, self.max_context or limit)

    def rope_settings(self, index: int) -> dict[str, Any]:
        return rope_settings(msgspec.structs.asdict(self))
