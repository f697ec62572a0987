"""Running one load, or the same load at several sizes."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager

import anyio
from msgspec.structs import replace

from kvactors._base.chat_messages import clean_messages
from kvactors._base.validation import checked
from kvactors.api.blocking import BlockingRuntime
from kvactors.api.runtime import Runtime
from kvactors.errors import InvalidRequest
from kvactors.sim.load import Load
from kvactors.sim.metrics import Metrics
from kvactors.sim.monitor import Monitor, Watcher
from kvactors.sim.report import Report, Sweep
from kvactors.sim.scripts import Script, builtin_scripts
from kvactors.sim.tool_support import fitted
from kvactors.sim.user import User


async def simulate(
    runtime: Runtime | BlockingRuntime,
    load: Load,
    scripts: Sequence[Script] | None = None,
    *,
    on_sample: Watcher | None = None,
) -> Report:
    """Puts `load` on `runtime`. Users take `scripts` in order, and start over when they run out."""
    runtime, load = runtime.aio, checked(load, Load, "load")
    scripts = builtin_scripts(load.users, load.seed) if scripts is None else _checked(scripts[: load.users])
    scripts = await fitted(scripts, runtime)
    metrics = Metrics(load.goal)
    monitor = Monitor(runtime, load, metrics, on_sample)
    async with anyio.create_task_group() as watching:
        watching.start_soon(monitor.watch)
        await _admit(runtime, load, scripts, metrics)
        watching.cancel_scope.cancel()
    return monitor.report()


async def sweep(
    open_runtime: Callable[[], AbstractAsyncContextManager[Runtime]],
    load: Load,
    users: Iterable[int],
    scripts: Sequence[Script] | None = None,
    *,
    on_sample: Watcher | None = None,
    on_report: Callable[[Report], object] | None = None,
) -> Sweep:
    """Runs `load` with each number of `users`, each in a new runtime so that no prompt is already cached.

    `on_report` gets each run as it ends, so that the caller has it even if a later one is cut short.
    """
    loads = [checked(replace(load, users=count), Load, "load") for count in sorted(set(users))]
    if not loads:
        raise InvalidRequest("A sweep needs at least one number of users.")
    reports = []
    for each in loads:
        async with open_runtime() as runtime:
            reports.append(await simulate(runtime, each, scripts, on_sample=on_sample))
            if on_report is not None:
                on_report(reports[-1])
    return Sweep.of(reports)


def _checked(scripts: Sequence[Script]) -> list[Script]:
    if not scripts:
        raise InvalidRequest("There are no scripts. Leave them out to use the built-in scenario.")
    scripts = checked(scripts, list[Script], "scripts")
    for script in scripts:
        clean_messages([message for turn in script.turns for message in turn])
    return scripts


async def _admit(runtime: Runtime, load: Load, scripts: Sequence[Script], metrics: Metrics) -> None:
    """Starts the users. Arrivals keep to their timetable however slow the runtime is, as people's do."""
    rng, due = random.Random(load.seed), anyio.current_time()
    async with anyio.create_task_group() as users:
        for number, script in zip(range(load.users), itertools.cycle(scripts)):
            if load.rate is not None:
                await anyio.sleep_until(due)
                due += rng.expovariate(load.rate)
            users.start_soon(User(number, script, load, metrics).visit, runtime)
