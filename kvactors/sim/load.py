"""How many users there are, how they behave, and what counts as serving them well."""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvactors.options import Fraction

MAX_USERS = 100_000
Seconds = Annotated[float, Meta(ge=0, le=86400)]


class Habits(msgspec.Struct, frozen=True, kw_only=True):
    """The chance of each habit at every turn."""

    rewind: Fraction = 0.0
    """Take back the last exchange or two, and ask in other words."""
    regenerate: Fraction = 0.0
    fork: Fraction = 0.0
    """Ask a side question in a branch, and close the branch."""
    abandon: Fraction = 0.0
    """Leave for good in the middle of a reply."""


RESTLESS = Habits(rewind=0.1, regenerate=0.1, fork=0.05, abandon=0.05)


class Goal(msgspec.Struct, frozen=True, kw_only=True):
    ttft: Seconds = 2.0
    itl: Seconds = 0.2
    """The limit on the mean gap between a reply's tokens."""
    share: Fraction = 0.95
    """A load is held if this share of its requests meet both limits."""


class Load(msgspec.Struct, frozen=True, kw_only=True):
    users: Annotated[int, Meta(ge=1, le=MAX_USERS)] = 8
    rate: Annotated[float, Meta(ge=1e-4, le=1e9)] | None = None
    """Arrivals a second, as a Poisson process. With None, each arrives after one think time."""
    think: Seconds = 1.0
    """The mean pause before each further request. Pauses are exponentially distributed."""
    turns: Annotated[int, Meta(ge=1)] | None = None
    """The most turns of its script that a user takes."""
    max_tokens: Annotated[int, Meta(ge=1, le=1_000_000)] = 64
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 0.7
    habits: Habits = Habits()
    goal: Goal = Goal()
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
