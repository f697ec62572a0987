import sys

import pytest

import kvactors as kv
from kvactors.cluster import open_cluster
from kvactors.cluster.prefixes import BLOCK, Prefixes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, r"needs Ray.*\[cluster\]"),
        ({"workers": 0}, "workers"),
        ({"address": ""}, "address"),
        ({"kv_budgt": 1}, "Did you mean 'kv_budget'"),
    ],
)
async def test_bad_arguments_are_refused_before_ray_is_needed(tiny, monkeypatch, arguments, cause):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(kv.InvalidRequest, match=cause):
        async with open_cluster(tiny, **arguments):
            pass


def test_prefixes_match_from_the_start_and_forget_the_oldest_ends_first():
    prefixes, first, second = Prefixes(4 * BLOCK), (1,) * 3 * BLOCK, (2,) * BLOCK + (1,) * BLOCK
    prefixes.note(first, "")
    assert (prefixes.known((*first, 5), ""), prefixes.known(second, "")) == (3 * BLOCK, 0)
    assert prefixes.known(first, "another salt") == 0
    prefixes.note(second, "")
    assert (prefixes.known(first, ""), prefixes.known(second, "")) == (2 * BLOCK, 2 * BLOCK)
