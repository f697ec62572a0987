"""What groups cost and what pairing gains: `python -m benchmarks.worlds [forking] [pairing]`."""

import statistics
import sys
import tempfile

import kvactors as kv
from benchmarks.actors import MODEL, Figures, timed

SEEDS = 50


def forking() -> Figures:
    """Each agent has spoken, so that it has KV of its own."""
    with tempfile.TemporaryDirectory() as folder:
        for label, store in (("in memory", None), ("with a store", folder)):
            with kv.start(MODEL, devices=["CPU"], seed=7, store=store, max_idle=10_000) as rt:
                town = rt.group(rt.spawn("You fish.", name=f"agent-{n}") for n in range(1000))
                town.generate("Hi", max_tokens=2, temperature=1000.0)
                before = rt.stats(actors=False).devices[0]
                seconds = [timed(lambda n=n, town=town: town.fork(f"world-{n}")) for n in range(3)]
                after = rt.stats(actors=False).devices[0]
                grown = after.kv.device - before.kv.device
                computed = after.computed_tokens - before.computed_tokens
                figures = f"{statistics.median(seconds):.2f} s; {grown} bytes of KV, {computed} tokens added"
                yield f"Fork 1,000 agents, {label}", figures


def pairing() -> Figures:
    """Each seed is one agent, and gives one estimate: its outcome after the news, less that without it.

    Paired, the world without the news is the original of a group's fork. Unpaired, it is plain forks.
    """
    with kv.start(MODEL, devices=["CPU"], seed=7) as rt:
        for outcome in (catch, support):
            system = "You live in a town that fishes one lake."
            town = rt.group(rt.spawn(system, name=f"seed-{n}", temperature=0.8) for n in range(SEEDS))
            warned, afresh = town.fork("warned"), rt.group({chat.name: chat.fork() for chat in town})
            warned.append("News: the lake is almost empty.")
            treated = outcome(warned)
            for label, control in (("paired", town), ("unpaired", afresh)):
                effects = [a - b for a, b in zip(treated, outcome(control), strict=True)]
                mean, spread = statistics.mean(effects), statistics.stdev(effects)
                yield f"Effect on {outcome.__name__}, {SEEDS} seeds, {label}", f"{mean:+.3f}, SD {spread:.3f}"
            for world in (town, warned, afresh):
                world.close()


def catch(world: kv.BlockingGroup) -> list[float]:
    """Returns how many fish each agent takes in three days."""
    question = "How many fish do you take today, 0 to 9?"
    days = [world.generate(question, prefill="I take ", regex="[0-9]") for _ in range(3)]
    return [sum(int(day[name].content[-1]) for day in days) for name in world.names]


def support(world: kv.BlockingGroup) -> list[float]:
    """Returns how likely each agent is to favour a limit, after a speech of its own."""
    world.generate("In one short sentence: what should we do about the lake?", max_tokens=24)
    votes = world.probe("Should we limit fishing? Answer Yes or No.", ["Yes", "No"])
    return [vote.probabilities["Yes"] for vote in votes.values()]


if __name__ == "__main__":
    for name in sys.argv[1:] or ["forking", "pairing"]:
        for row in {"forking": forking, "pairing": pairing}[name]():
            print("| {} | {} |".format(*row), flush=True)
