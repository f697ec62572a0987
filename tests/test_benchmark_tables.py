"""The benchmark's arithmetic: merging slices, ratios, and the share of memory bandwidth."""

import pytest

from benchmarks.peers.models import MODELS
from benchmarks.peers.results import Measurement, Process, Results, merge
from benchmarks.peers.summary import missed_targets
from benchmarks.peers.table import render


def run(runtime, round_, other_load=0.0, **figures):
    measurements = {name: Measurement([value]) for name, value in figures.items()}
    process = Process(
        runtime, "135M", False, MODELS["135M"].room, round_, 1.0, 2**30, {}, measurements, other_load
    )
    sizes = {"135M": {runtime: 10**8}}
    return Results(
        "CPU (avx_vnni)",
        2,
        bandwidth={"135M": [20e9]},
        weight_bytes=sizes,
        accuracy={"135M": {}},
        processes=[process],
    )


def test_slices_make_one_table_with_wins_and_losses():
    table = render(
        merge(
            [
                run("kvactors", 1, solo=1, prefill=4),
                run("genai", 1, solo=50, prefill=2),
                run("kvactors", 2, solo=110),
                run("kvactors", 1, solo=90),  # Replaces the first slice's solo, and leaves its prefill.
            ]
        )
    )
    assert "| solo, 135M | tok/s | 1 | 100 ±10% | 50.0 | - | 2.00x | 2.4x |" in table
    assert "| prefill, 135M | s | 1 | 4.00 | 2.00 | - | 0.50x | 2x |" in table
    assert "| 10.0 of 20.0 |" in table
    assert "Disturbed" not in table


def test_a_target_is_held_against_the_best_peer():
    runs = [run("kvactors", 1, solo=100, prefill=1), run("genai", 1, solo=20, prefill=2)]
    assert missed_targets(merge(runs)) == []
    assert missed_targets(merge([*runs, run("llama.cpp", 1, solo=50)])) == [
        "solo, 135M: 2.00x, for a target of 2.4x"
    ]


def test_a_timing_on_a_busy_machine_is_flagged_until_it_is_repeated():
    busy = run("llama.cpp", 1, other_load=0.8, solo=15)
    assert "**Disturbed:** round 1, 135M, llama.cpp (solo)" in render(busy)
    assert "Disturbed" not in render(merge([busy, run("llama.cpp", 1, solo=60)]))


def test_results_from_different_machines_do_not_merge():
    with pytest.raises(ValueError, match="different machines"):
        merge([Results("one", 2), Results("another", 2)])
