"""What a spec computes, in NumPy and f64, from its docstrings. It shares no code with the kernels."""

import numpy as np

from kvactors.models.spec import Attention, Experts, ShortConvolution


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def attend(q, k, v, scale, window):
    """Each is [positions, heads, size]."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1).transpose(1, 0, 2) for x in (k, v))
    back = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.where((back >= 0) & (back < (window or len(q))), q.transpose(1, 0, 2) @ k.mT * scale, -np.inf)
    return (softmax(scores) @ v).transpose(1, 0, 2)


def turn(x, rope):
    if rope is None:
        return x
    n = len(rope.frequencies)
    angles = (np.arange(len(x), dtype=np.float32)[:, None, None] * np.float32(rope.frequencies)).astype(float)
    cos, sin, a, b = (
        np.cos(angles) * rope.amplitude,
        np.sin(angles) * rope.amplitude,
        x[..., :n],
        x[..., n : 2 * n],
    )
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], axis=-1)


class Reference:
    def __init__(self, built):
        self.spec, self.source = built.spec, built.source

    def logits(self, tokens):
        spec, self.kv = self.spec, []
        x = self.matrix(spec.embedding)[tokens] * spec.embedding_scale
        if extra := spec.layer_embeddings:
            own = self.matrix(extra.table)[tokens] + self.norm(self.linear(x, extra.projection), extra.norm)
            own = own.reshape(len(x), len(spec.layers), -1)
        for index, layer in enumerate(spec.layers):
            x = x + self.norm(self.mix(self.norm(x, layer.mixer_norm), layer.mixer), layer.mixer_post_norm)
            x = x + self.norm(self.mlp(self.norm(x, layer.mlp_norm), layer.mlp), layer.mlp_post_norm)
            if gate := layer.embedding_gate:
                x = x + self.norm(
                    self.linear(gelu(self.linear(x, gate.gate)) * own[:, index], gate.output), gate.norm
                )
            if layer.scale:
                x = x * self.source.read(layer.scale)
        logits = self.linear(self.norm(x, spec.final_norm), spec.head)
        return spec.logit_cap * np.tanh(logits / spec.logit_cap) if spec.logit_cap else logits

    def matrix(self, projection):
        return np.concatenate(list(self.source.matrix(projection))).astype(float)

    def linear(self, x, projection):
        return x @ self.matrix(projection).T + (self.source.bias(projection) if projection.bias else 0)

    def norm(self, x, norm):
        if norm is None:
            return x
        runs = x.reshape(-1, norm.size)
        normed = runs / np.sqrt(np.square(runs).mean(axis=1, keepdims=True) + norm.epsilon)
        return (normed * self.source.gain(norm)).reshape(x.shape)

    def mlp(self, x, mlp):
        if not isinstance(mlp, Experts):
            gate, up = np.split(np.hstack([self.linear(x, each) for each in mlp.gate_up]), 2, axis=1)
            return self.linear({"silu": silu, "gelu": gelu}[mlp.activation](gate) * up, mlp.down)
        shares = softmax(self.linear(x, mlp.router))
        shares[shares < np.sort(shares)[:, -mlp.chosen, None]] = 0
        if mlp.normalised:
            shares /= shares.sum(axis=1, keepdims=True)
        y = sum(shares[:, at, None] * self.mlp(x, mlp.expert(at)) for at in range(mlp.count))
        return y + sigmoid(self.linear(x, mlp.shared_gate)) * self.mlp(x, mlp.shared) if mlp.shared else y

    def mix(self, x, mixer):
        if isinstance(mixer, Attention):
            y = self.attention(x, mixer)
        elif isinstance(mixer, ShortConvolution):
            before, after, signal = np.split(self.linear(x, mixer.input), 3, axis=1)
            y = after * self.convolve(before * signal, mixer.convolution)
        else:
            y = self.delta(x, mixer)
        return self.linear(y.reshape(len(x), -1), mixer.output)

    def attention(self, x, layer):
        heads = self.linear(x, layer.qkv).reshape(len(x), -1, layer.head_size)
        q, kv = np.split(heads, [layer.heads * (1 + layer.gated)], axis=1)
        q, gate = (q[:, 0::2], sigmoid(q[:, 1::2])) if layer.gated else (q, 1)
        if layer.shares is None:
            k, v = np.split(kv, 2, axis=1)
            self.kv.append((turn(self.norm(k, layer.key_norm), layer.rope), self.norm(v, layer.value_norm)))
        k, v = self.kv[-1 if layer.shares is None else layer.shares]
        return gate * attend(
            turn(self.norm(q, layer.query_norm), layer.rope), k, v, layer.scale, layer.window
        )

    def convolve(self, x, convolution):
        weights, padded = (
            self.source.read(convolution.weight)[:, 0],
            np.pad(x, [(convolution.taps - 1, 0), (0, 0)]),
        )
        y = sum(weights[:, tap] * padded[tap : tap + len(x)] for tap in range(convolution.taps))
        return y + self.source.read(convolution.bias) if convolution.bias else y

    def delta(self, x, layer):
        qkv, gate = np.split(self.linear(x, layer.input), [layer.convolution.channels], axis=1)
        size, keys = layer.key_size, layer.key_heads * layer.key_size
        q, k, v = np.split(silu(self.convolve(qkv, layer.convolution)), [keys, 2 * keys], axis=1)
        q, k = (each.reshape(len(x), -1, size)[:, list(layer.key_head_of)] for each in (q, k))
        q, k = (each / np.sqrt(np.square(each).sum(axis=2, keepdims=True) + 1e-6) for each in (q, k))
        v = v.reshape(len(x), layer.value_heads, -1)
        rate, step = np.split(self.linear(x, layer.controls), 2, axis=1)
        speed, step = np.exp(self.source.read(layer.log_decay)), step + self.source.read(layer.step_bias)
        decay, state, y = (
            np.exp(-speed * np.logaddexp(0, step)),
            np.zeros((layer.value_heads, size, v.shape[2])),
            [],
        )
        for at in range(len(x)):
            state *= decay[at, :, None, None]
            state += (
                k[at, :, :, None]
                * sigmoid(rate[at, :, None, None])
                * (v[at, :, None] - k[at, :, None] @ state)
            )
            y.append(q[at, :, None] @ state / np.sqrt(size))
        return self.norm(np.array(y).reshape(len(x), -1), layer.norm) * silu(gate)
