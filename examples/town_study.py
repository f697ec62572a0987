"""Does a warning change what a town thinks? Fork the town, warn the fork, and poll both after each round."""

import statistics

import kvactors as kv

TOWN = "You live in a town that fishes one lake. Speak in one short sentence."
TRAITS = ["a greedy trader", "a careful elder", "a hungry cook", "a young fisher"]


def talk(town, rounds):
    """Yields the town's support for a limit after each round, in which one agent addresses the others."""
    for speaker in town.names[:rounds]:
        said = town.generate({speaker: "What should we do about the lake?"}, temperature=0.8, max_tokens=24)
        town.append(f"A neighbour says: {said[speaker].content}", skip=speaker)
        votes = town.probe("Should we limit fishing? Answer Yes or No.", ["Yes", "No"])
        yield statistics.mean(vote.probabilities["Yes"] for vote in votes.values())


def study(rt, agents=20, rounds=3):
    town = rt.group(rt.spawn(f"{TOWN} You are {TRAITS[n % 4]}.", name=f"agent-{n}") for n in range(agents))
    warned = town.fork("warned")
    warned.append("News: the lake is almost empty.")
    return [after - before for before, after in zip(talk(town, rounds), talk(warned, rounds), strict=True)]


if __name__ == "__main__":
    with kv.start("HuggingFaceTB/SmolLM2-135M-Instruct", seed=7) as rt:
        print("The warning's effect on support, by round:", [f"{effect:+.3f}" for effect in study(rt)])
