from contextlib import asynccontextmanager
from functools import partial

import pytest
from msgspec.structs import replace

import kvactors as kv
from kvactors import sim
from kvactors.events import ActorChanged
from kvactors.sim import monitor, summary
from kvactors.sim.metrics import Metrics
from tests.replies.forms import FORMS, write_model

QUICK = sim.Load(think=0, max_tokens=6, goal=sim.Goal(ttft=3600, itl=3600))


def script(*prompts):
    return sim.Script([[{"role": "user", "content": prompt}] for prompt in prompts])


@pytest.fixture
def opener(tiny):
    return partial(kv.open_runtime, tiny, devices=["CPU"], kv_budget="8MiB")


async def test_the_report_agrees_with_the_runtime(rt):
    samples = []
    report = await sim.simulate(rt, replace(QUICK, users=5), on_sample=lambda _, now: samples.append(now))
    (device,) = rt.stats().devices
    assert (report.users_finished, report.requests, report.errors, report.good_share) == (5, 15, {}, 1.0)
    assert report.generated_tokens == device.generated_tokens == report.devices[0].generated_tokens
    assert 0 < report.cached_tokens == device.cached_tokens < report.prompt_tokens
    assert 0 < report.ttft.p50 <= report.ttft.p95 <= report.ttft.p99 <= report.duration
    assert (samples[0].users_done, samples[-1].users_done, rt.conversations) == (0, 5, [])


async def test_a_seed_fixes_what_users_do_and_get(opener):
    async def run(seed, rate):
        habits = sim.Habits(rewind=0.4, regenerate=0.4, fork=0.4, abandon=0.2)
        async with opener(weights="f32", kv_precision="f32") as runtime:
            report = await sim.simulate(runtime, replace(QUICK, habits=habits, seed=seed, rate=rate))
            changes = [event.change for event in runtime.events() if isinstance(event, ActorChanged)]
        assert all(report.actions.values()) and not report.errors
        assert changes.count("forked") == report.actions["fork"]
        assert changes.count("rewound") == report.actions["rewind"] + report.actions["regenerate"]
        return report.actions, report.requests, report.prompt_tokens, report.generated_tokens

    assert await run(1, None) == await run(1, 50) != await run(2, None)


async def test_a_thousand_users_finish_within_the_budgets(opener, monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_SECONDS", 0.02)
    monkeypatch.setattr(monitor, "MAX_SAMPLES", 8)
    monkeypatch.setattr(monitor, "_memory", lambda: 0)  # Finding this process's children is slow.
    scripts = [script(f"{number} is the", "and") for number in range(1000)]
    budget = 2**18
    async with opener(kv_budget=budget, host_budget=budget, disk_budget=budget) as runtime:
        report = await sim.simulate(runtime, replace(QUICK, users=1000, max_tokens=2), scripts)
        (device,) = runtime.stats().devices
    (use,) = report.devices
    assert (report.users_finished, report.peak_users, report.requests) == (1000, 1000, 2000)
    assert report.prompt_tokens * device.bytes_per_token > 10 * 3 * budget
    assert all(0 < peak <= budget for peak in (use.peak_kv_device, use.peak_kv_host, use.peak_kv_disk))
    assert device.kv.device == device.conversations == 0
    assert len(report.timeline) <= 8


async def test_an_error_ends_one_visit_and_counts_against_the_goal(opener):
    tool = sim.Script([[{"role": "user", "content": "a"}], [{"role": "tool", "content": "7"}]])
    async with opener(max_context=64) as runtime:
        scripts = [script("x" * 100, "never"), script(*"abcdef"), tool]
        report = await sim.simulate(runtime, replace(QUICK, users=4), scripts)
    ((example, count),) = report.errors.items()
    assert (example.partition(":")[0], count) == ("ContextOverflow", 2)
    assert (report.users_finished, report.requests, report.good_share, report.held) == (2, 10, 0.8, False)


async def test_a_sweep_holds_up_to_the_first_miss(opener):
    opened = []

    @asynccontextmanager
    async def counted():
        async with opener(max_context=64) as runtime:
            opened.append(runtime)
            yield runtime

    # The third user always fails, which is too many of three, and few enough of thirty.
    scripts = [script("a"), script("b"), script("x" * 100), *[script("c")] * 27]
    sweep = await sim.sweep(counted, QUICK, [30, 1, 3, 2], scripts)
    assert [(run.load.users, run.held) for run in sweep.runs] == [
        (1, True),
        (2, True),
        (3, False),
        (30, True),
    ]
    assert (sweep.capacity, len(opened)) == (2, 4)
    assert summary.verdict(sweep) == "Holds 2 users. With 3, 66.6% of requests met the goal."


async def test_only_users_who_were_present_together_count_as_held(opener):
    async with opener() as runtime:
        pair = await sim.simulate(runtime, replace(QUICK, users=2, turns=1))
    spread = replace(pair, load=replace(QUICK, users=4, rate=0.3), peak_users=1)
    for runs, capacity, verdict in [
        ([spread], 1, "Holds 1 user. Of the 4 who came, no more were present at once."),
        ([pair, spread], 2, "Holds 2 users. Of the 4 who came, no more were present at once."),
        ([replace(spread, good_share=0.5)], 0, "Does not hold 4 users (at most 1 at once): 50% of requests"),
    ]:
        assert sim.Sweep.of(runs).capacity == capacity
        assert summary.verdict(sim.Sweep.of(runs)).startswith(verdict)


CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
RECORDED = sim.Script(
    [
        [{"role": "user", "content": "Tide?"}],
        [
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "4 m", "tool_call_id": CALL["id"]},
        ],
    ],
    tools=[{"name": "tide", "description": "How high it is"}],
)


async def test_a_recorded_call_takes_the_place_of_the_models_reply(tmp_path):
    model = write_model(tmp_path, next(iter(FORMS.values())))
    async with kv.open_runtime(model, devices=["CPU"], kv_budget="8MiB") as runtime:
        report = await sim.simulate(runtime, replace(QUICK, users=1), [RECORDED])
        first, second = RECORDED.turns
        prompts = [
            (await runtime.complete(messages, tools=RECORDED.tools, max_tokens=1)).usage.prompt_tokens
            for messages in (first, first + second)
        ]
    assert (report.errors, report.requests, report.prompt_tokens) == ({}, 2, sum(prompts))


async def test_a_model_without_tools_replays_the_results_and_says_so(opener, caplog):
    async with opener() as runtime:
        report = await sim.simulate(runtime, replace(QUICK, users=1), [RECORDED])
    assert (report.errors, report.requests) == ({}, 2)
    assert "tools and calls are left out" in caplog.text


def test_latencies_and_the_goal():
    metrics, usage = Metrics(sim.Goal(ttft=1, itl=0.5)), kv.Usage(0, 0, 0)
    metrics.reply(10, [(11, 1), (11.25, 1), (12.25, 2)], usage)
    assert (list(metrics.ttfts), list(metrics.gaps), metrics.good) == ([1], [0.25, 0.5, 0.5], 1)
    metrics.reply(10, [(11.5, 1)], usage)
    metrics.reply(10, [(10.5, 1), (11.25, 1)], usage)
    assert (metrics.replies, metrics.good) == (3, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"think": float("nan")}, "think"),
        ({"rate": 0}, "rate"),
        ({"habits": sim.Habits(fork=2)}, "habits.fork"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
async def test_a_bad_load_is_refused_before_a_model_is_loaded(changes, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        await sim.sweep(pytest.fail, replace(QUICK, **changes), [1])
