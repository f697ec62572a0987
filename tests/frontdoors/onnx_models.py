"""The tiny Llama as an ONNX decoder, in the ways that exporters write one, made without torch."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 4, 2, 32, 2
COMPANIONS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_END = 2**62


def write_onnx(tiny, folder, *, file="model.onnx", companions=COMPANIONS, external=False, edit=None, **style):
    """Returns the file's path. `style` goes to `_Writer`, and `edit` may change the graph."""
    path = folder / file
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in companions:
        shutil.copy(tiny / name, folder)
    graph = _Writer(tiny, **style).graph()
    if edit:
        edit(graph)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}_data")
    return path


def feed_for(session, tokens, before=0, past=None):
    """What a loop feeds, going by the session's own account of its inputs. By default the past is empty."""
    rows = {
        "input_ids": tokens,
        "attention_mask": [1] * (before + len(tokens)),
        "position_ids": range(before, before + len(tokens)),
    }
    feed = {}
    for arg in session.get_inputs():
        kind = {"tensor(float)": "float32"}.get(arg.type, arg.type[7:-1])
        if arg.name in rows:
            feed[arg.name] = np.array([rows[arg.name]], kind)
        else:
            feed[arg.name] = past[arg.name] if past else np.zeros((1, arg.shape[1], 0, HEAD_SIZE), kind)
    return feed


class Original:
    """The file in ONNX Runtime itself."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def fresh(self, tokens):
        return self.session.run(["logits"], feed_for(self.session, tokens))[0][0]


class _Writer:
    def __init__(
        self, tiny, *, grouped=None, takes=("attention_mask", "position_ids"), kv="f4", ints="i8", windows=(),
        chunk=None, slope=0.0, spelling="traced",
    ):  # fmt: skip
        """`grouped` are the attributes of a GroupQueryAttention, if that is to be used. Otherwise the mask
        may have a window for each layer, fixed chunks, or a bias by distance. `kv` and `ints` are dtypes.
        `spelling` is "traced" or "dynamo", for PyTorch's exporters, or "operator" for ONNX's Attention."""
        self.spelling = spelling
        self.config = json.loads((tiny / "config.json").read_text())
        self.weights = load_file(tiny / "model.safetensors")
        self.grouped, self.kv, self.windows, self.chunk, self.slope = grouped, kv, windows, chunk, slope
        self.takes = ["attention_mask"] if grouped is not None else takes
        self.nodes, self.constants, self.outputs = [], [], []
        self.inputs = [_port(name, ints, ["batch", name]) for name in ("input_ids", *self.takes)]

    def graph(self):
        self.lay_out()
        x = self.op("Gather", self.weights["model.embed_tokens.weight"], "input_ids")
        for layer in range(LAYERS):
            at = f"model.layers.{layer}"
            normed = self.norm(x, f"{at}.input_layernorm")
            qkv = [self.linear(normed, f"{at}.self_attn.{letter}_proj") for letter in "qkv"]
            pasts = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
            presents = [f"present.{layer}.{kind}" for kind in ("key", "value")]
            size = HEAD_SIZE if self.grouped is None else "kv_cache_dim"
            self.inputs += (_port(name, self.kv, ["batch", KV_HEADS, "past", size]) for name in pasts)
            self.outputs += (_port(name, self.kv, ["batch", KV_HEADS, "total", size]) for name in presents)
            attend = self.spelled_out if self.grouped is None else self.fused
            x = self.op("Add", x, self.linear(attend(layer, qkv, pasts, presents), f"{at}.self_attn.o_proj"))
            normed = self.norm(x, f"{at}.post_attention_layernorm")
            gate, up = (self.linear(normed, f"{at}.mlp.{name}_proj") for name in ("gate", "up"))
            opened = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
            x = self.op("Add", x, self.linear(opened, f"{at}.mlp.down_proj"))
        self.op("MatMul", self.norm(x, "model.norm"), self.weights["lm_head.weight"].T, outputs=["logits"])
        logits = _port("logits", "f4", ["batch", "input_ids", self.config["vocab_size"]])
        return helper.make_graph(self.nodes, "tiny", self.inputs, [logits, *self.outputs], self.constants)

    def op(self, kind, *inputs, outputs=None, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value, np.float32 if isinstance(value, float) else None)
                self.constants.append(numpy_helper.from_array(array, value := f"c{len(self.constants)}"))
            names.append(value)
        outputs = outputs or [f"{kind}{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs[0]

    def linear(self, x, name):
        return self.op("MatMul", x, self.weights[f"{name}.weight"].T)

    def norm(self, x, name):
        mean_square = self.op("ReduceMean", self.op("Mul", x, x), [-1])
        root = self.op("Sqrt", self.op("Add", mean_square, self.config["rms_norm_eps"]))
        return self.op("Mul", self.op("Div", x, root), self.weights[f"{name}.weight"])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def cast(self, x, kind, **more):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)), **more)

    def lay_out(self):
        """What all layers share: the rotary tables, and each new position's distance from every other."""
        frequencies = self.config["rope_theta"] ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = np.arange(self.config["max_position_embeddings"])[:, None] * frequencies
        self.tables = [np.cos(angles).astype("f4"), np.sin(angles).astype("f4")]
        if self.grouped is not None:
            return
        before = self.size("past_key_values.0.key", 2)
        total = self.op("Add", before, self.size("input_ids", 1))
        self.slots, new = self.op("Range", 0, total, 1), self.op("Range", before, total, 1)
        self.new_slots = self.op("Unsqueeze", new, [1])
        self.distance = self.op("Sub", self.new_slots, self.slots)
        positions = "position_ids" if "position_ids" in self.takes else self.op("Unsqueeze", new, [0])
        rows = [self.op("Gather", np.tile(table, 2), positions) for table in self.tables]
        self.cos, self.sin = (self.op("Unsqueeze", each, [1]) for each in rows)

    def fused(self, layer, qkv, pasts, presents):
        lengths = self.cast(self.op("Sub", self.op("ReduceSum", "attention_mask", [1], keepdims=0), 1), "i4")
        total = self.cast(self.size("attention_mask", 1), "i4")
        attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1} | self.grouped
        return self.op(
            "GroupQueryAttention", *qkv, *pasts, lengths, total, *self.tables,
            outputs=[f"attention{layer}", *presents], domain="com.microsoft", **attributes,
        )  # fmt: skip

    def spelled_out(self, layer, qkv, pasts, presents):
        q, k, v = (
            self.op("Transpose", self.op("Reshape", part, [0, 0, -1, HEAD_SIZE]), perm=[0, 2, 1, 3])
            for part in qkv
        )
        keys, values = (
            self.repeat(self.op("Concat", past, self.cast(new, self.kv), axis=-2, outputs=[present]))
            for past, new, present in zip(pasts, (self.rotate(k), v), presents, strict=True)
        )
        q, mask = self.rotate(q), self.mask(layer)
        if self.spelling == "operator":
            mixed = self.op("Attention", q, keys, values, mask, scale=HEAD_SIZE**-0.5)
        else:
            scores = self.op("Div", self.op("MatMul", q, self.transposed(keys)), HEAD_SIZE**0.5)
            mixed = self.op("MatMul", self.op("Softmax", self.op("Add", scores, mask), axis=-1), values)
        batch = self.op("Shape", pasts[0] if self.spelling == "dynamo" else "input_ids", start=0, end=1)
        shape = self.op("Concat", batch, [-1, HEADS * HEAD_SIZE], axis=0)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), shape)

    def transposed(self, keys):
        if self.spelling == "traced":
            return self.op("Transpose", keys, perm=[0, 1, 3, 2])
        shape = self.op("Concat", [-1], self.op("Shape", keys, start=2), axis=0)
        swapped = self.op("Transpose", self.op("Reshape", keys, shape), perm=[0, 2, 1])
        return self.op(
            "Reshape", swapped, self.op("Concat", [-1, HEADS], self.op("Shape", swapped, start=1), axis=0)
        )

    def rotate(self, x):
        half = HEAD_SIZE // 2
        first, second = (self.op("Slice", x, [start], [end], [3]) for start, end in ((0, half), (half, _END)))
        swapped = self.op("Concat", self.op("Neg", second), first, axis=-1)
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", swapped, self.sin))

    def repeat(self, x):
        widened = self.op("Unsqueeze", self.cast(x, "f4"), [2])
        spread = self.op("Expand", widened, [1, 1, HEADS // KV_HEADS, 1, 1])
        return self.op("Reshape", spread, [0, HEADS, -1, HEAD_SIZE])

    def mask(self, layer):
        visible = self.op("GreaterOrEqual", self.distance, 0)
        if self.windows and self.windows[layer]:
            visible = self.op("And", visible, self.op("Less", self.distance, self.windows[layer]))
        if self.chunk:
            chunks = (self.op("Div", slots, self.chunk) for slots in (self.new_slots, self.slots))
            visible = self.op("And", visible, self.op("Equal", *chunks))
        if "attention_mask" in self.takes:
            live = self.op("Cast", "attention_mask", to=TensorProto.BOOL)
            if self.spelling == "dynamo":
                live = self.op("GatherND", live, self.op("Unsqueeze", self.slots, [0, 2]), batch_dims=1)
            visible = self.op("And", visible, self.op("Unsqueeze", live, [1, 2]))
        return self.op("Where", visible, self.op("Mul", self.cast(self.distance, "f4"), -self.slope), -1e30)


def _port(name, kind, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)
