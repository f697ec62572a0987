"""A cluster's conversation does what a local one does."""

import contextlib
import ipaddress
import os
import sys
from typing import Literal

import anyio
import msgspec
import numpy as np
import psutil
import pytest

import kvactors as kv
from kvactors.cluster import open_cluster
from tests.cluster.conftest import until, worker_of

pytestmark = pytest.mark.cluster
SAMPLED = {"temperature": 1.0, "seed": 7, "max_tokens": 12, "ignore_eos": True}


class Move(msgspec.Struct):
    direction: Literal["north", "south"]
    run: bool


async def story(runtime):
    """Every verb, and all that can be seen after each."""
    chat, seen = await runtime.spawn("Hello world", name="teller", **SAMPLED), []

    def note(result=None):
        if isinstance(result, kv.Reply):
            result = (result.text, result.tokens, result.finish_reason, result.usage.prompt_tokens)
        seen.append((result, chat.tokens, chat.messages, chat.options, chat.can_redo))

    note(await chat.generate("one"))
    note(await chat.generate())
    note(await chat.append("result", role="tool", tool_call_id="7"))
    note(await chat.set_options(top_k=5, logit_bias={9: -100}))
    note(await chat.submit("two"))
    note(await chat.rewind(turns=1))
    note(await chat.redo())
    note(await chat.choose("which?", ["the", "and"]))
    note(round(await chat.score(" the world"), 2))
    note(await chat.park())
    note(await chat.generate("three", stop=list("abcdefghijklmnopqrstuvwxyz"), max_tokens=200))
    for count in (0, 3):
        revision = chat.revision
        async with chat.stream("four") as turn:
            # Left while it is still queued, it would not raise the revision, here or on a cluster.
            await until(lambda before=revision: chat.revision > before)
            for _ in range(count):
                await anext(turn)
        note((turn.reply.tokens, turn.reply.finish_reason))
    note(await chat.generate("five"))
    note(await chat.set_ep_dynamic_options({"kvcache_rewind": "30"}))
    note(int(np.argmax(await chat.feed([5, 6, 7]))))
    for reply in await chat.sample("or", n=2):
        note(reply)
    note(await chat.regenerate())
    note(await chat.edit(-2, "and"))
    note(await chat.select(-2, 0))
    note(await chat.prune())
    note(list((await chat.probe("which?", ["the", "and"])).probabilities))
    note([(each.token, round(each.entropy, 2)) for each in await chat.score_tokens(" the", top=2)])
    note(await chat.set_meta(a=1))
    await chat.compact(keep_turns=1)
    town = runtime.group({"a": chat})
    start = town.mark()
    async with await town.fork("law") as law:
        said = [(await world.generate("seven", seed=None))["a"].tokens for world in (town, law)]
        assert (said[0], town.diff(law)) == (said[1], {"a": None})
    note(await town.rewind(start))
    twin = await chat.fork(to=20)
    note(await twin.generate())
    note(await runtime.complete([{"role": "user", "content": "six"}], **SAMPLED))
    await twin.close()
    note(await chat.close())
    return seen


async def test_every_verb_gives_what_a_local_runtime_gives(cluster, alone):
    assert await story(cluster) == await story(alone)
    assert [device.conversations for device in cluster.stats().devices] == [0, 0]


async def test_a_struct_is_decoded_on_the_callers_side(cluster):
    chat = await cluster.spawn()
    assert isinstance((await chat.generate("Go.", json_schema=Move)).value, Move)


async def test_errors_arrive_as_themselves_and_change_nothing(cluster):
    chat = await cluster.spawn("Hello", name="careful")
    before = chat.tokens
    with pytest.raises(kv.ContextOverflow) as overflow:
        await chat.generate("x" * 9000)
    assert overflow.value.limit == cluster.max_context
    for message, cause in [
        (kv.Rewind(turns=3), "Cannot rewind 3 turns"),
        (kv.Rewind(to=1, revision=99), "has changed"),
        (kv.Rewind(to=10**30), "64 bits"),
        (kv.Fork(to=999), "out of range"),
        (kv.Fork(name="careful"), "already"),
        (kv.Redo(), "no rewind"),
        (kv.Generate(prompt="a", regex="("), "Unsupported regex"),
        (kv.Move("GPU"), "This cluster has: W0, W1, W0/CPU, W1/CPU"),
    ]:
        with pytest.raises(kv.InvalidRequest, match=cause):
            await chat.ask(message)
    assert (chat.tokens, cluster.conversations) == (before, [chat])


async def test_cancel_and_timeout_keep_what_was_generated(cluster):
    chat = await cluster.spawn(max_tokens=8000, ignore_eos=True)
    pending = chat.submit("Hello")
    while not pending.deltas():
        await anyio.sleep(0.01)
    await chat.cancel()
    reply = await pending
    assert reply.finish_reason == "cancelled"
    assert chat.tokens[reply.usage.prompt_tokens :] == reply.tokens != []
    assert (await chat.generate(timeout=0.05)).finish_reason == "timeout"


async def test_placement_follows_the_prefix_until_that_worker_is_crowded(cluster):
    first, second = await cluster.spawn("a" * 200), await cluster.spawn("b" * 200)
    assert worker_of(first) != worker_of(second)
    await second.generate("Hello", max_tokens=1)
    followers = [await cluster.spawn("b" * 200) for _ in range(12)]
    assert {worker_of(chat) for chat in followers[:4]} == {worker_of(second)}
    assert worker_of(first) in {worker_of(chat) for chat in followers}
    assert (await followers[0].generate("Hello", max_tokens=1)).usage.cached_tokens >= 192


async def test_a_prefix_is_shared_within_a_salt_only(cluster):
    cached = []
    for salt in ("a", "b", None, "a"):
        chat = await cluster.spawn("s" * 200, device="W0", cache_salt=salt)
        cached.append((await chat.generate("Hello", max_tokens=1)).usage.cached_tokens >= 192)
    assert cached == [False, False, False, True]


async def test_forks_stay_with_their_parent_and_share_its_kv(cluster):
    chat = await cluster.spawn(**SAMPLED)
    await chat.generate("c" * 100)
    twins = [await chat.fork() for _ in range(5)]
    assert {twin.device for twin in twins} == {chat.device}
    assert (await twins[-1].generate()).usage.cached_tokens == len(chat.tokens) - 1


async def test_a_move_carries_the_kv(cluster):
    chat = await cluster.spawn(device="W0", **SAMPLED)
    await chat.generate("d" * 100)
    twin, length = await chat.fork(), len(chat.tokens)
    await chat.move("W1/CPU")
    reply = await chat.generate()
    assert (chat.device, chat.stats().moves, reply.usage.cached_tokens) == ("W1/CPU", 1, length - 1)
    assert reply.tokens == (await twin.generate()).tokens
    assert [device.conversations for device in cluster.stats().devices] == [1, 1]


async def test_snapshots_pass_between_a_cluster_and_a_runtime(cluster, alone, tmp_path):
    chat = await cluster.spawn(device="W0", **SAMPLED)
    await chat.generate("e" * 100)
    await chat.save(tmp_path / "there.kva")
    async with await alone.load(tmp_path / "there.kva") as local:
        assert local.kv_length == chat.kv_length > 100
        await local.save(tmp_path / "back.kva")
    back = await cluster.load(tmp_path / "back.kva", device="W1")
    assert back.kv_length == chat.kv_length
    assert (await back.generate()).tokens == (await chat.generate()).tokens


async def test_events_and_statistics_name_the_worker(cluster):
    chat = await cluster.spawn(device="W1", **SAMPLED)
    before = cluster.stats().devices[1].generated_tokens
    await chat.generate("Hello")
    event = cluster.events()[-1]
    assert (type(event).__name__, event.actor, event.device) == ("Replied", chat.name, "W1/CPU")
    assert cluster.stats().devices[1].generated_tokens - before == chat.stats().generated_tokens == 12
    assert (cluster.devices, chat.engine) == (["W0/CPU", "W1/CPU"], "paged")


async def test_a_local_ray_keeps_to_loopback_and_has_no_dashboard(cluster):
    addresses, commands = set(), []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            commands += process.cmdline()
            addresses |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
    assert any("gcs_server" in word for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), addresses


async def test_a_start_that_fails_names_the_cause(start, tmp_path):
    with pytest.raises(kv.ModelError, match=r"config\.json"):
        async with open_cluster(tmp_path, workers=1):
            pass
    with pytest.raises(kv.DeviceFailed, match="not ready after 1 s"):
        async with start(ray_options={"resources": {"absent": 1}}, start_timeout=1):
            pass
    with pytest.raises(kv.InvalidRequest, match="ray_options"):
        async with start(ray_options={"cpus": 1}):
            pass


async def test_another_program_joins_by_address_and_leaves_ray_running(cluster, tiny):
    import ray

    program = (
        "import anyio, sys; from kvactors.cluster import open_cluster\n"
        "async def main():\n"
        "    async with open_cluster(sys.argv[1], workers=1, address=sys.argv[2], kv_budget='8MiB') as it:\n"
        "        chat = await it.spawn(max_tokens=3, ignore_eos=True)\n"
        "        print(len((await chat.generate('a')).tokens))\n"
        "anyio.run(main)"
    )
    address = ray.get_runtime_context().gcs_address
    # This Ray is on loopback alone, and Ray would otherwise look for it at the machine's outer address.
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = await anyio.run_process(
        [sys.executable, "-c", program, str(tiny), address], env=environment, check=False
    )
    assert result.stdout.split()[-1:] == [b"3"], result.stderr.decode()
    assert [worker.state for worker in cluster.workers] == ["up", "up"]
