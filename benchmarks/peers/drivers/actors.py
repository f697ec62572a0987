"""kvactors, through its public API and with its default settings."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import kvactors as kv

from . import Decoding, Setup

Chat = kv.BlockingConversation


class Actors:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._runtime = _start(setup)
        self._chats: list[Chat] = []
        charged = self._runtime.stats().devices[0].bytes_per_token
        if charged != setup.model.f16_bytes_per_token():
            self._runtime.close()
            raise RuntimeError(f"kvactors charges {charged} bytes a token, so its room is not the peers'.")

    def settings(self) -> dict[str, Any]:
        device = msgspec.structs.asdict(self._runtime.stats().devices[0])
        return {
            "kvactors": version("kvactors"),
            "openvino": version("openvino"),
            **{name: value for name, value in device.items() if name.startswith(("engine", "kernels"))},
            "weights": self._setup.runtime.weights,
            "exact": self._setup.runtime.exact,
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
    def score(tokens: list[int]) -> NDArray[np.float32]:
        with runtime.spawn() as chat:
            return np.stack([chat.feed([token]) for token in tokens])

    # `feed` returns only its last token's logits, so the texts go side by side to share their steps.
    with _start(setup) as runtime, ThreadPoolExecutor(len(texts)) as pool:
        return list(pool.map(score, texts))


def _start(setup: Setup) -> kv.BlockingRuntime:
    return kv.start(
        str(setup.model.checkpoint),
        devices=["CPU"],
        kernels="native",  # As by default, but a fallback would be an error.
        weights=setup.runtime.weights,
        exact=setup.runtime.exact,
        threads=setup.threads,
        kv_budget=setup.room * setup.model.f16_bytes_per_token(),
        speculate=setup.speculate,
    )
