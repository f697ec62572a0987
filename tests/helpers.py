import random
import time
import uuid

import numpy as np

import kvactors as kv

LONG = {"max_tokens": 100_000, "ignore_eos": True}
"""A reply that only ends when something ends it."""
NPU = kv.Device(
    "NPU", properties={"NPUW_DEVICES": "CPU", "NPUW_LLM_MAX_PROMPT_LEN": 128, "NPUW_LLM_MIN_RESPONSE_LEN": 64}
)


def ids(count, seed=0):
    """Ordinary tokens of the tiny model."""
    generator = random.Random(seed)
    return [generator.randrange(3, 259) for _ in range(count)]


def exactly(count):
    return {"max_tokens": count, "ignore_eos": True}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def computed(rt):
    """Tokens that the devices have computed and kept."""
    return sum(d.computed_tokens - d.drafted_tokens + d.accepted_tokens for d in rt.stats().devices)


def logprobs(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Oracle:
    """Fresh conversations on a runtime of their own, so that no cache can answer for them."""

    def __init__(self, rt, tolerance=0.05):
        self.rt, self.tolerance = rt, tolerance

    def judge(self, chat):
        """The runtime that `chat` is compared with, and the tolerance."""
        return self.rt, self.tolerance

    def check(self, chat, *args, **options):
        """Generates a few tokens in `chat` and compares their top log-probabilities. Returns the reply."""
        reply = chat.generate(*args, **exactly(3) | {"logprobs": 5} | options)
        self.check_reply(chat, reply)
        return reply

    def check_reply(self, chat, reply, log=None):
        """`log` is the one that ends with the reply, if that is no longer the conversation's."""
        log, (rt, tolerance) = log or chat.tokens, self.judge(chat)
        assert reply.tokens
        assert log[reply.usage.prompt_tokens :] == reply.tokens
        with rt.spawn(cache_salt=uuid.uuid4().hex) as fresh:
            start = reply.usage.prompt_tokens - 1
            fresh.feed(log[:start], logits=None)
            expected = logprobs(fresh.feed(log[start:-1], logits="all"))
        for row, given in zip(expected, reply.logprobs, strict=True):
            tokens, values = zip(*given.top, strict=True)
            np.testing.assert_allclose(values, row[list(tokens)], atol=tolerance)
            assert values[0] >= row.max() - tolerance
