"""Compiling a grammar is bounded, and happens once."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import kvactors as kv
from kvactors._base.fair_pool import FairPool
from kvactors.models import load_model
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.sampling import grammar
from kvactors.sampling.constraint import Constraint, Opened, prepare_masks
from kvactors.tokenizer.tokenizer import Tokenizer


@pytest.fixture
def grammars(tiny):
    model = load_model(tiny)
    return grammar.Grammars(ReplyFormat(Tokenizer.load(model.tokenizer)), model.vocab_size, frozenset([2]))


def follow(grammars, options):
    form = grammars._form
    return Constraint(grammars.rules(options, form), form, [2], grammars._vocab_size, Opened())


def allowed(constraint):
    mask = constraint.banned()
    return {token for token in range(8 * len(mask.allowed)) if not mask[token]}


def chain(length, link):
    """Definitions that each refer to the next, through `link`."""
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"json_schema": {"$defs": definitions | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}}


def either(n):
    return {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]}


HOSTILE = {
    "optional characters": ({"regex": "ab" + "x?" * 40_000}, "40000 groups and quantifiers"),
    "in a pattern": ({"json_schema": {"anyOf": [{"pattern": "(x|)" * 9000}]}}, "groups and quantifiers"),
    "in a key": ({"json_schema": {"patternProperties": {"x*" * 9000: {}}}}, "groups and quantifiers"),
    "optional properties": (
        {"json_schema": {"properties": {f"{n:x}": {} for n in range(8000)}}},
        "too deeply",
    ),
    "a large multiple": (
        {"json_schema": {"type": "integer", "multipleOf": 999_983, "minimum": -(10**18), "maximum": 10**18}},
        "takes more than",
    ),
    "2**40 alternatives": ({"json_schema": {"allOf": [either(n) for n in range(40)]}}, "too large"),
    "references": (chain(2500, lambda ref: ref), "too deeply"),
    "references in allOf": (chain(1500, lambda ref: {"allOf": [ref]}), "too deeply"),
}


@pytest.mark.parametrize(("options", "cause"), HOSTILE.values(), ids=HOSTILE)
def test_a_grammar_past_a_limit_is_refused_and_the_next_is_served(grammars, options, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        follow(grammars, kv.Options(**options))
    assert len(allowed(follow(grammars, kv.Options(regex="[ab]")))) == 2


@pytest.mark.parametrize(
    "options",
    [
        chain(64, lambda ref: {"type": "array", "items": ref}),
        {"json_schema": {"enum": [f"port {n}" for n in range(5000)]}},
        {"json_schema": {"type": "object", "properties": {"next": {"$ref": "#"}}}},
    ],
)
def test_large_and_recursive_grammars_are_taken(grammars, options):
    assert allowed(follow(grammars, kv.Options(**options)))


def test_masks_that_are_prepared_together_are_those_computed_alone(grammars):
    options = [kv.Options(regex="a[b-d]e"), kv.Options(json_schema={"type": "boolean"})]
    together, alone = ([follow(grammars, each) for each in options] for _ in range(2))
    for _ in range(4):
        prepare_masks(together)
        assert all(each._paths[0].prepared for each in together)
        for one, other in zip(together, alone, strict=True):
            tokens = allowed(one)
            assert tokens == allowed(other)
            one.accept(min(tokens))
            other.accept(min(tokens))


def test_ids_without_text_match_no_pattern(tiny):
    tokenizer = Tokenizer.load(tiny)
    size = tokenizer.backend.get_vocab_size()
    grammars = grammar.Grammars(ReplyFormat(tokenizer), size + 5, frozenset([2]))
    tokens = allowed(follow(grammars, kv.Options(regex="(?s:.+)")))
    assert tokens.isdisjoint([*tokenizer.control_ids, *range(size, size + 5)])


def test_each_is_compiled_once_and_the_cache_is_bounded(grammars, monkeypatch):
    compiled, real = [], grammars._compile
    monkeypatch.setattr(grammars, "_compile", lambda *key: compiled.append(key[1]) or real(*key))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(partial(follow, grammars), [kv.Options(regex="ab")] * 20)
    first.accept(min(allowed(first)))
    assert all(allowed(other) != allowed(first) for other in others)
    for _ in range(2):
        with pytest.raises(kv.InvalidRequest):
            follow(grammars, kv.Options(regex="(a"))
    assert compiled == ["ab", "(a"]
    for n in range(2 * grammar.MAX_CACHED):
        follow(grammars, kv.Options(regex=str(n)))
    assert grammars._cache.cache_info().currsize == grammar.MAX_CACHED


def test_the_trial_process_comes_back_after_it_exits_and_goes_with_its_owner():
    trial = grammar._Trial()
    assert trial.problem('start: "a"') is None
    first = trial._child
    first.stdin.close()
    first.stdin = first.stdout  # Like a broken pipe, it refuses a write with OSError.
    assert trial.problem('start: "b"') is None
    second = trial._child
    del trial
    gc.collect()
    assert (first.returncode, second.returncode is not None) == (0, True)


def test_a_tenants_queue_of_grammars_holds_up_no_other_tenant():
    pool, gate, served, done = FairPool("test", 2), threading.Event(), threading.Event(), []
    for number in range(5):
        pool.start(lambda: done.append(gate.wait(60)), f"a/{number}")
    pool.start(served.set, "b")
    assert (served.wait(60), done) == (True, [])
    gate.set()
    pool.close()
    assert done == [True] * 5
