"""kvactors, through its public API and with its default settings."""

import json
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import kvactors as kv

from . import Decoding, Setup

Chat = kv.BlockingConversation
STATES = 48
"""Room for recurrent states, three for each conversation of a batch. llama.cpp keeps its own apart."""


class Actors:
    excused = 0.0

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._runtime = _start(setup)
        self._chats: list[Chat] = []

    def settings(self) -> dict[str, Any]:
        device = msgspec.structs.asdict(self._runtime.stats().devices[0])
        return {
            "kvactors": version("kvactors"),
            "openvino": version("openvino"),
            **{name: value for name, value in device.items() if name.startswith(("engine", "kernels"))},
            "weights": self._setup.runtime.weights,
            "KV bytes a token": device["bytes_per_token"],
        }

    def reset(self, width: int, related: bool) -> None:
        while self._chats:
            self._chats.pop().close()

    def open(self) -> Chat:
        return self._keep(self._runtime.spawn())

    def generate(self, turns: Sequence[tuple[Chat, list[int]]], decoding: Decoding) -> list[list[int]]:
        pending = [
            chat.submit(
                tokens=tokens or None,
                max_tokens=decoding.tokens,
                temperature=decoding.temperature,
                top_p=decoding.top_p,
                seed=decoding.seed + index,
                ignore_eos=not decoding.stop_at_eos,
            )
            for index, (chat, tokens) in enumerate(turns)
        ]
        return [list(reply.result().tokens) for reply in pending]

    def rewind(self, chat: Chat, to: int) -> None:
        chat.rewind(to=to)

    def fork(self, chat: Chat) -> Chat:
        return self._keep(chat.fork())

    def save(self, chat: Chat, path: Path) -> None:
        chat.save(path)

    def load(self, path: Path) -> Chat:
        return self._keep(self._runtime.load(path))

    def close(self) -> None:
        self._runtime.close()

    def _keep(self, chat: Chat) -> Chat:
        self._chats.append(chat)
        return chat


start = Actors


def logits(setup: Setup, texts: list[list[int]]) -> list[NDArray[np.float32]]:
    with _start(setup) as runtime:
        return [runtime.spawn().feed(tokens, logits="all") for tokens in texts]


def _start(setup: Setup) -> kv.BlockingRuntime:
    """The KV budget holds as many tokens as the peers' room, whatever a token takes here."""
    runtime = setup.runtime
    start = partial(
        kv.start,
        str(setup.model.gguf(runtime.weights) if runtime.reads_gguf else setup.model.source),
        devices=["CPU"],
        engine=runtime.engine,
        kernels="native" if runtime.engine == "paged" else "stock",  # As by default, but with no fallback.
        threads=setup.threads,
        **({} if runtime.reads_gguf else {"weights": runtime.weights}),
    )
    known = setup.model.kv_sizes(f"kvactors-{runtime.engine}")
    if not known.exists():  # The start that prepares a run finds it out, off the clock.
        with start() as first:
            known.parent.mkdir(parents=True, exist_ok=True)
            (device,) = first.stats().devices
            known.write_text(json.dumps([device.bytes_per_token, device.state_bytes]))
    token_bytes, state_bytes = json.loads(known.read_text())
    budget = setup.room * token_bytes + STATES * state_bytes
    return start(kv_budget=budget, speculate=setup.speculate, draft=setup.draft and str(setup.draft.source))
