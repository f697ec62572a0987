"""Choosing a worker for a conversation."""

from collections.abc import Sequence
from typing import NamedTuple

from kvactors.cluster.node import Node
from kvactors.errors import DeviceFailed, InvalidRequest

NEIGHBOUR_TOKENS = 32
"""Each conversation on a worker counts against it as much as this many tokens that it lacks."""


class Place(NamedTuple):
    node: Node
    device: str | None = None
    """The worker's own label for a device, if one was asked for."""


class Placement:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def named(self, label: str) -> Place:
        """A worker such as "W1", or one of its devices such as "W1/CPU"."""
        places = {node.name: Place(node) for node in self._nodes} | {
            device.name: Place(node, device.name.partition("/")[2])
            for node in self._nodes
            for device in node.devices()
        }
        place = places.get(label.upper()) if isinstance(label, str) else None
        if place is None:
            raise InvalidRequest(f"Unknown device {label!r}. This cluster has: {', '.join(places)}.")
        if place.node.state != "up":
            raise DeviceFailed(f"{place.node.name} is {place.node.state}: {place.node.failure}")
        return place

    def choose(self, tokens: tuple[int, ...]) -> Node | None:
        """The worker that has most of `tokens`, unless it is much the busier. None while all restart."""
        if all(node.state == "retired" for node in self._nodes):
            reasons = "; ".join(f"{node.name}: {node.failure}" for node in self._nodes)
            raise DeviceFailed(f"No worker is left ({reasons}). Conversations can still be read and saved.")
        return min(
            (node for node in self._nodes if node.state == "up"),
            key=lambda node: NEIGHBOUR_TOKENS * len(node.residents) - node.prefixes.known(tokens),
            default=None,
        )
