"""Which runtimes are compared on which workloads, and by how much kvactors is to lead."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Comparison:
    """Runtimes with weights of about one width. They share a table."""

    name: str
    ours: str
    peers: tuple[str, ...]
    targets: dict[str, dict[str, float | None]]
    """By model and workload, the least ratio to the best peer on a CPU with VNNI. None only measures."""

    @property
    def runtimes(self) -> tuple[str, ...]:
        return (self.ours, *self.peers)


_GGUF_TARGETS: dict[str, float | None] = {"solo": 1.4, "batch-greedy": 2, "prefill": 2}
INT8 = Comparison(
    "int8",
    "kvactors",
    ("genai", "llama.cpp"),
    {
        "135M": {
            "solo": 2.4,
            "batch-greedy": 2.3,
            "batch-sampled": 2.3,
            "prefill": 2,
            "crowd": 4,
            "crowd-announced": 2.1,
            "town": 2,
            "fork": 2.6,
            "deep": 2.4,
            "edit": 3.5,
            "resume": 1.3,
            "overflow": 5,
            "long-prefill": 2,
            "long-decode": 2,
            "revise-regenerate": None,
            "revise-quote": None,
        },
        "360M": dict.fromkeys(("solo", "batch-greedy", "prefill")),
        "1.7B": {"solo": 1.4, "batch-greedy": 2.1, "prefill": 2.1, "chat": 1.4},
    },
)
COMPARISONS = (
    INT8,
    Comparison(
        "int4",
        "kvactors-int4",
        ("genai-int4", "llama.cpp-Q4_0", "llama.cpp-Q4_K_M"),
        {"1.7B": {"solo": 1.6, "batch-greedy": 2, "prefill": 2}},
    ),
    Comparison(
        "GGUF",
        "kvactors-Q4_K_M",
        ("llama.cpp-Q4_K_M",),
        dict.fromkeys(("1.7B", "experts", "hybrid"), _GGUF_TARGETS),
    ),
    Comparison(
        "stateful",
        "kvactors-stateful",
        INT8.peers,
        {"135M": dict.fromkeys(("solo", "batch-greedy", "prefill", "deep", "edit"))},
    ),
)
OVER_UNDRAFTED = 2.3
"""With a draft model, the least ratio to the best peer that has none."""
MAX_DIVERGENCE = {("kvactors", "135M"): 0.003, ("kvactors", "1.7B"): 0.005}
"""Targets for the mean KL divergence that are tighter than a runtime's own limit."""
