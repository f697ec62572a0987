"""Who is measured: each runtime in each weight format."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Runtime:
    driver: Literal["actors", "genai", "llama"]
    """The runtime's module in `drivers`."""
    weights: str
    """The format, by the runtime's own name for it."""
    max_divergence: float
    """A mean KL divergence above this fails the run."""
    engine: Literal["paged", "stateful"] = "paged"

    @property
    def ours(self) -> bool:
        return self.driver == "actors"

    @property
    def reads_gguf(self) -> bool:
        return self.weights.startswith("Q")


# Apart from kvactors' own, these limits only catch a wrong conversion, which is off by several nats.
RUNTIMES = {
    "kvactors": Runtime("actors", "int8", 0.01),
    "kvactors-stateful": Runtime("actors", "int8", 0.01, engine="stateful"),
    "genai": Runtime("genai", "int8", 0.05),
    "llama.cpp": Runtime("llama", "Q8_0", 0.05),
    "kvactors-int4": Runtime("actors", "int4", 1),
    "kvactors-Q4_K_M": Runtime("actors", "Q4_K_M", 1),
    "genai-int4": Runtime("genai", "int4", 1),
    "llama.cpp-Q4_0": Runtime("llama", "Q4_0", 1),
    "llama.cpp-Q4_K_M": Runtime("llama", "Q4_K_M", 1),
}
