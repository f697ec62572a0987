"""Tiny models with planted outliers. A plant edits the tensors of the layer `at`, or the model's own."""

import numpy as np

from kvactors.models import load_model
from tests.kernels.drive import Native, divergence
from tests.kernels.reference import Reference
from tests.models.drive import Stateful, some_tokens
from tests.models.edits import edit_tensors
from tests.tiny import write_tiny_model

TOKENS = some_tokens(200)


def key_biases(tensors, at):
    """As in Qwen2.5: in the channels that RoPE turns slowest, where the queries are small."""
    tensors[f"{at}.self_attn.k_proj.bias"][15::16] = 200


def key_biases_everywhere(tensors, at):
    tensors[f"{at}.self_attn.k_proj.bias"][::3] = 200


def key_and_query_biases(tensors, at):
    key_biases(tensors, at)
    tensors[f"{at}.self_attn.q_proj.bias"][15::16] = 20


def key_norm_gains(tensors, at):
    tensors[f"{at}.self_attn.k_norm.weight"][[6, 11]] = 300, 0
    tensors[f"{at}.self_attn.q_norm.weight"][6] = 1 / 300


def final_norm_gains(tensors, _):
    tensors["model.norm.weight"][:] = 0.05
    tensors["model.norm.weight"][[1, 2, 40, 41]] = 0, 15, 15, 0


def huge_activations(tensors, at):
    tensors[f"{at}.mlp.up_proj.weight"][[3, 77]] *= 1000
    tensors[f"{at}.mlp.down_proj.weight"][:, [3, 77]] /= 1000


def huge_values(tensors, at):
    tensors[f"{at}.self_attn.v_proj.weight"][5::32] *= 300
    tensors[f"{at}.self_attn.o_proj.weight"][:, 5::32] /= 300


def norm_gains(tensors, at):
    for norm in "input_layernorm", "post_attention_layernorm":
        tensors[f"{at}.{norm}.weight"][[1, 2, 40, 41]] = 0, 300, 300, 0


def cancelled_norm_gains(tensors, at):
    tensors[f"{at}.post_attention_layernorm.weight"][[1, 2, 40, 41]] = 0, 300, 300, 0
    for name in "gate", "up":
        tensors[f"{at}.mlp.{name}_proj.weight"][:, [2, 40]] /= 300


def huge_residual(tensors, at):
    tensors["model.embed_tokens.weight"][::7, 9] = 60 * tensors["model.embed_tokens.weight"].std()


def huge_residual_channel(tensors, at):
    tensors["model.embed_tokens.weight"][:, 9] = 30


def huge_tokens(tensors, _):
    tensors["model.embed_tokens.weight"][[0, 31, 90, 200], 9] = 100


def huge_weights(tensors, at):
    tensors[f"{at}.mlp.down_proj.weight"][[4, 70], [3, 77]] = 100


def huge_outputs(tensors, at):
    tensors[f"{at}.mlp.down_proj.weight"][[4, 70]] *= 30


def zero_gains(tensors, at):
    for norm in "input_layernorm", "post_attention_layernorm":
        tensors[f"{at}.{norm}.weight"][32:] = 0


def planted(folder, plant, weights="int8", **config):
    def edit(tensors):
        tensors = {name: np.float32(tensor) for name, tensor in tensors.items()}
        for layer in range(2 * bool(plant)):
            plant(tensors, f"model.layers.{layer}")
        return tensors

    edit_tensors(write_tiny_model(folder, **{"model_type": "qwen2"} | config), edit)
    return load_model(folder, weights=weights)


def divergences(model):
    """Those of the kernels and of OpenVINO, from the unrounded model."""
    expected = Reference(model.built).logits(TOKENS)
    runs = Native(model), Stateful(model.read_graph())
    return [divergence(run.feed(TOKENS), expected).mean() for run in runs]
