import sys

import numpy as np
import pytest

import kvactors as kv
from kvactors.backends.native.library import library
from kvactors.options import Options
from kvactors.sampling.sampler import Sampler, TokenMask, describe, kernels, spoilt_rows
from tests.helpers import exactly

LOGITS = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)


def by_sorting(temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution as the options define it, worked out the slow way."""
    order = np.argsort(-LOGITS)[: top_k or None]
    p = np.exp((LOGITS[order] - LOGITS.max()).astype(np.float64) / temperature)
    p /= p.sum()
    p *= (np.cumsum(p) - p < top_p) & (p >= min_p * p[0])
    result = np.zeros(len(LOGITS))
    result[order] = p / p.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 0.8, "top_p": 0.5},
        {"temperature": 2.0, "top_p": 0.95},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 300, "top_p": 0.6, "min_p": 0.15},
    ],
)
@pytest.mark.parametrize("varying", ["position", "seed"])
def test_draws_follow_the_distribution(options, varying):
    count, expected = 4000, by_sorting(**options)
    pairs = [(7, n) if varying == "position" else (n, 7) for n in range(count)]
    draws = [Sampler(Options(seed=seed, **options), [], 0).draw(LOGITS, position) for seed, position in pairs]
    seen = np.bincount(draws, minlength=len(LOGITS))
    assert not seen[expected == 0].any()
    order = np.argsort(-LOGITS)
    # Kolmogorov-Smirnov at a significance of 0.001.
    assert np.abs(np.cumsum(seen[order] / count - expected[order])).max() < 1.95 / count**0.5


@pytest.mark.parametrize(
    ("options", "released"),
    [
        ({"temperature": 1.0}, [18603, 860, 4912, 10023, 124, 1508, 4912, 3284, 1408, 16613]),
        ({"temperature": 0.8, "top_p": 0.95}, [18603, 860, 4912, 10023, 124, 1508, 4912, 3284, 1408, 16613]),
        ({"temperature": 3.0, "top_p": 0.7}, [19698, 2038, 2768, 17749, 124, 1508, 7581, 17902, 841, 16613]),
        (
            {"temperature": 1.5, "top_k": 50, "min_p": 0.1},
            [18603, 860, 4912, 10023, 1503, 11775, 4912, 3284, 1408, 3284],
        ),
    ],
)
def test_seeded_draws_are_those_of_the_first_release(options, released):
    logits = np.random.default_rng(1).normal(0, 3, 20_000).astype(np.float32)
    assert [Sampler(Options(seed=11, **options), [], 0).draw(logits, at) for at in range(10)] == released


@pytest.mark.parametrize(
    "options",
    [{"top_p": 1e-50}, {"top_p": 5e-324, "top_k": 9}, {"min_p": 1.0}, {"temperature": 1e-5, "top_p": 0.5}],
)
def test_options_that_leave_one_token_draw_it(options):
    sampler = Sampler(Options(seed=0, **{"temperature": 1000} | options), [], 0)
    assert {sampler.draw(LOGITS, position) for position in range(50)} == {LOGITS.argmax()}


def test_penalties_and_bias():
    logits = np.array([2.0, 1.9, 1.0, -1.0], np.float32)

    def greedy(log, reply_start=0, **options):
        return Sampler(Options(**options), log, reply_start).draw(logits, 0)

    assert greedy([0], 1, repetition_penalty=1.2) == 1
    assert greedy([0], presence_penalty=0.2) == 1
    assert greedy([0], 1, presence_penalty=0.2) == 0
    assert greedy([0, 1, 1], frequency_penalty=0.6) == 0
    assert greedy([0, 0, 1, 1], frequency_penalty=0.6) == 2
    assert greedy([], logit_bias={3: 5, 0: -np.inf}) == 3
    with pytest.raises(kv.InvalidRequest, match="every token"):
        greedy([], logit_bias=dict.fromkeys(range(4), -np.inf))


def test_logprobs_are_the_unmodified_models(rt):
    expected = LOGITS - np.log(np.exp(LOGITS.astype(np.float64)).sum())
    described = describe(LOGITS, 3, 20)
    assert [token for token, _ in described.top] == np.argsort(-LOGITS)[:20].tolist()
    assert described.logprob == pytest.approx(expected[3], abs=1e-5)
    plain, forced = (
        rt.spawn().generate("Hi", max_tokens=1, logprobs=3, **o) for o in ({}, {"logit_bias": {9: 99}})
    )
    assert forced.tokens == [9]
    np.testing.assert_allclose(forced.logprobs[0].top, plain.logprobs[0].top, atol=0.05)


def test_a_seeded_reply_is_the_same_alone_and_in_a_crowd(rt):
    options = {"temperature": 1, "top_p": 0.9, **exactly(24)}
    alone = rt.spawn().generate("Hello", seed=5, **options)
    parent = rt.spawn("Be brief.")
    crowd = [parent.fork().submit("Hello", **options) for _ in range(8)]
    assert rt.spawn().generate("Hello", seed=5, **options).tokens == alone.tokens
    assert len({tuple(pending.result().tokens) for pending in crowd}) == 8


def test_defaults_come_from_the_generation_config():
    config = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    assert Options.from_generation_config(config) == Options(repetition_penalty=1.1)
    assert Options.from_generation_config(config | {"do_sample": True}) == Options(**config, top_k=50)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"top_k": None}, {}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0, "top_k": 20}, {"top_k": 1}),
        ({"top_p": 1.5, "max_new_tokens": 0, "min_p": "low", "top_k": 20}, {"top_k": 20}),
    ],
)
def test_an_odd_generation_config_still_loads(config, expected):
    found = Options.from_generation_config(config | {"do_sample": True})
    assert found == Options(**{"temperature": 1, "top_k": 50} | expected)


def test_a_mask_leaves_only_its_tokens_even_if_it_is_short():
    allowed = {3, 64, 500, 799}
    mask = TokenMask(sum(1 << token for token in allowed).to_bytes(100, "little"))
    sampler = Sampler(Options(seed=1, temperature=50), [], 0)
    assert {sampler.draw(LOGITS, at, mask) for at in range(60)} == allowed
    assert {token for token in range(1000) if not mask[token]} == allowed


def test_entropy_ignores_impossible_tokens():
    logits = np.array([1, -np.inf, 1, 1, 1], np.float32)
    assert describe(logits, 0, 9).entropy == pytest.approx(np.log(4))
    assert describe(logits, 0, 9).top[-1] == (1, -np.inf)


def test_spoilt_rows_are_found_wherever_the_bad_value_is():
    logits = np.tile(LOGITS[:999], (5, 1))
    logits[0, 998], logits[1, 5], logits[2, 0], logits[4] = np.nan, -np.inf, np.inf, -np.inf
    assert spoilt_rows(logits) == [0, 2, 4]


def outcomes(size):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    mask = TokenMask(b"\xb7" * size)
    choices = [
        {},
        {"top_p": 0.6},
        {"top_k": 70, "min_p": 0.01},
        {"frequency_penalty": 1, "logit_bias": {0: 2}},
    ]
    samplers = [Sampler(Options(seed=5, temperature=1.3, **options), [], 0) for options in choices]
    draws = [each.draw(logits, at, mask if at % 2 else None) for each in samplers for at in range(40)]
    return draws, describe(logits, 0, 5)


def test_every_instruction_set_draws_and_describes_alike(monkeypatch):
    results = []
    for isa in library().supported:
        monkeypatch.setenv("KVACTORS_ISA", isa)
        monkeypatch.setattr("kvactors.sampling.sampler.kernels", kernels.__wrapped__)
        results.append([outcomes(size) for size in (1, 63, 1025, 5003)])
    assert results == results[:1] * len(results)


def test_a_step_shortens_the_switch_interval_and_puts_it_back(tiny, hashed):
    usual, seen = sys.getswitchinterval(), []
    with kv.start(tiny, devices=["CPU"]) as rt:
        hashed.hook = lambda *_: seen.append(sys.getswitchinterval())
        rt.spawn().generate("Hi", max_tokens=2)
    assert (max(seen) < 0.001, sys.getswitchinterval()) == (True, usual)
