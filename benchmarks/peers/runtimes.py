"""Who is measured: each runtime in each weight format, and which of them are compared."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Runtime:
    driver: Literal["actors", "genai", "llama"]
    """Its module in `drivers`."""
    weights: str
    """The format, by the runtime's own name for it."""
    max_divergence: float
    """A mean KL divergence above this fails the run."""
    exact: bool = True

    @property
    def ours(self) -> bool:
        return self.driver == "actors"


# 0.01 is what the documentation promises of int8. The other limits only catch a wrong conversion,
# which is off by several nats.
RUNTIMES = {
    "kvactors": Runtime("actors", "int8", 0.01),
    "kvactors-inexact": Runtime("actors", "int8", 0.05, exact=False),
    "genai": Runtime("genai", "int8", 0.05),
    "llama.cpp": Runtime("llama", "Q8_0", 0.05),
    "kvactors-int4": Runtime("actors", "int4", 1),
    "llama.cpp-Q4_0": Runtime("llama", "Q4_0", 1),
    "llama.cpp-Q4_K_M": Runtime("llama", "Q4_K_M", 1),
}


@dataclass(frozen=True)
class Comparison:
    """Runtimes with weights of about one width. They share a table."""

    name: str
    ours: str
    peers: tuple[str, ...]
    variants: tuple[str, ...] = ()
    """Other settings of ours, which are shown but get no ratio."""

    @property
    def runtimes(self) -> tuple[str, ...]:
        return (self.ours, *self.variants, *self.peers)


INT8 = Comparison("int8", "kvactors", ("genai", "llama.cpp"), variants=("kvactors-inexact",))
INT4 = Comparison("int4", "kvactors-int4", ("llama.cpp-Q4_0", "llama.cpp-Q4_K_M"))
COMPARISONS = (INT8, INT4)
