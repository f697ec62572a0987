"""llama.cpp, through llama-cpp-python's bindings to the C API.

The library has no scheduler, so this driver is one. It decodes all conversations in one batch, computes
a prefix that new conversations share once, forks by sequence copy, and swaps the least recently used
sequence to host memory when it needs a slot. With a draft model it speculates as llama.cpp's server does:
the draft decodes greedily, and a guess stands if the model draws the same token.

Settings tried, on two cores of an AMD EPYC with AVX512-BF16 and VNNI:

- Flash attention: off decodes one long sequence faster; on is faster for prefill and for batches.
- Unified cache: off is faster for unrelated sequences, which then skip each other's cells. With a shared
  prefix the two decode alike, and on makes a sequence copy free.
- KV precision: neither bf16 nor q8_0 beats f16.

The batch sizes are llama.cpp's defaults.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from ..text import shared_length
from . import Decoding, Setup
from .llama_context import Context, Row, Sampler, Weights

SETTINGS: dict[str, Any] = {
    "n_batch": 2048,
    "n_ubatch": 512,
    "type_k": llama.GGML_TYPE_F16,
    "type_v": llama.GGML_TYPE_F16,
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one sequence": {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED, "kv_unified": False},
    "unrelated sequences": {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, "kv_unified": False},
    "related sequences": {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, "kv_unified": True},
}
DRAFTED = 2
"""Tokens that a draft model guesses for each step. Three are level, and five slower."""


@dataclass(eq=False)
class Chat:
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    """How many of the tokens have KV, in a slot or in `swapped`."""
    swapped: NDArray[np.uint8] | None = None


class Llama:
    excused = 0.0

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._weights = Weights(setup.model.gguf(setup.runtime.weights))
        self._open_context(1, False)

    def settings(self) -> dict[str, Any]:
        build = llama.llama_print_system_info().decode().strip(" |").replace(" = 1", "").replace(" |", ",")
        layouts = {name: ", ".join(f"{k}={v}" for k, v in layout.items()) for name, layout in LAYOUTS.items()}
        return {"llama-cpp-python": llama.__version__, "build": build, **SETTINGS, **layouts}

    def reset(self, width: int, related: bool) -> None:
        self._context.close()
        self._open_context(width, related)

    def open(self) -> Chat:
        return Chat()

    def generate(self, turns: Sequence[tuple[Chat, list[int]]], decoding: Decoding) -> list[list[int]]:
        chats = [chat for chat, _ in turns]
        for chat, tokens in turns:
            chat.tokens += tokens
            # Logits are not kept, so the last token is computed again after a rewind.
            chat.computed = min(chat.computed, len(chat.tokens) - 1)
            self._context.truncate(self._slot(chat), chat.computed)
        self._share_prefix([chat for chat in chats if not chat.computed])

        starts = [len(chat.tokens) for chat in chats]
        samplers = {chat: Sampler(decoding, decoding.seed + index) for index, chat in enumerate(chats)}
        # llama.cpp can put sequences in one micro-batch only if they come in ascending order.
        running = sorted(chats, key=self._slots.__getitem__)
        for _ in range(decoding.tokens):
            self._step(running, samplers)
            if decoding.stop_at_eos:
                running = [chat for chat in running if chat.tokens[-1] != self._weights.eos]
        for sampler in samplers.values():
            sampler.close()
        return [chat.tokens[start:] for chat, start in zip(chats, starts, strict=True)]

    def rewind(self, chat: Chat, to: int) -> None:
        del chat.tokens[to:]
        chat.computed = min(chat.computed, to)
        self._context.truncate(self._slot(chat), chat.computed)

    def fork(self, chat: Chat) -> Chat:
        twin = Chat(list(chat.tokens), chat.computed)
        self._context.copy(self._slot(chat), self._slot(twin))
        return twin

    def save(self, chat: Chat, path: Path) -> None:
        self._context.save(self._slot(chat), chat.tokens, path)

    def load(self, path: Path) -> Chat:
        chat = Chat()
        chat.tokens, chat.computed = self._context.load(self._slot(chat), path)
        return chat

    def close(self) -> None:
        self._context.close()
        self._weights.close()

    def _open_context(self, width: int, related: bool) -> None:
        layout = "one sequence" if width == 1 else "related sequences" if related else "unrelated sequences"
        threads = self._setup.threads
        self._context = Context(
            self._weights,
            # A cache that is not unified gives each sequence an equal part of the room.
            n_ctx=self._setup.room,
            n_seq_max=width,
            n_threads=threads,
            n_threads_batch=threads,
            **SETTINGS,
            **LAYOUTS[layout],
        )
        self._free = list(range(width))
        self._slots: dict[Chat, int] = {}  # Least recently used first.

    def _slot(self, chat: Chat) -> int:
        """The sequence that holds `chat`, after swapping it in if need be."""
        if chat in self._slots:
            slot = self._slots.pop(chat)
        else:
            slot = self._free.pop(0) if self._free else self._swap_out()
            if chat.swapped is not None:
                self._context.set_state(slot, chat.swapped)
                chat.swapped = None
        self._slots[chat] = slot
        return slot

    def _swap_out(self) -> int:
        oldest = next(iter(self._slots))
        slot = self._slots.pop(oldest)
        oldest.swapped = self._context.get_state(slot)
        self._context.truncate(slot, 0)
        return slot

    def _share_prefix(self, fresh: list[Chat]) -> None:
        if len(fresh) < 2 or not (length := shared_length(*(chat.tokens[:-1] for chat in fresh))):
            return
        prefix = fresh[0].tokens[:length]
        first = self._slots[fresh[0]]
        self._run([Row(first, position, token, False) for position, token in enumerate(prefix)], {})
        for chat in fresh:
            chat.computed = len(prefix)
        for chat in fresh[1:]:
            self._context.copy(first, self._slots[chat])

    def _step(self, chats: list[Chat], samplers: dict[Chat, Sampler]) -> None:
        """Computes what each log lacks, and adds one token to it."""
        rows = []
        for chat in chats:
            slot, end = self._slots[chat], len(chat.tokens)
            rows += [Row(slot, i, chat.tokens[i], i == end - 1) for i in range(chat.computed, end)]
            chat.computed = end
        picked = self._run(rows, {self._slots[chat]: samplers[chat] for chat in chats})
        for chat in chats:
            chat.tokens.append(picked[self._slots[chat]])

    def _run(self, rows: list[Row], samplers: dict[int, Sampler]) -> dict[int, int]:
        """The next token of each sequence that has a row with logits."""
        picked = {}
        for start in range(0, len(rows), self._context.batch_size):
            batch = rows[start : start + self._context.batch_size]
            self._context.decode(batch)
            for index, row in enumerate(batch):
                if row.wants_logits:
                    picked[row.sequence] = samplers[row.sequence].pick(self._context, index)
        return picked


class Speculating(Llama):
    """One conversation at a time, with a draft model."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._drafter = Llama(replace(setup, model=setup.draft))
        self._drafted = self._drafter.open()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"drafted": DRAFTED}

    def generate(self, turns: Sequence[tuple[Chat, list[int]]], decoding: Decoding) -> list[list[int]]:
        if len(turns) > 1 or decoding.tokens == 1:
            replies = super().generate(turns, decoding)
            self._guess(turns[0][0].tokens, 1)  # The draft reads a prompt when the model does.
            return replies
        ((chat, tokens),) = turns
        chat.tokens += tokens
        slot, start, sampler = self._slot(chat), len(chat.tokens), Sampler(decoding, decoding.seed)
        ended = False
        while not ended and (left := start + decoding.tokens - len(chat.tokens)):
            last = len(chat.tokens) - 1
            guesses = self._guess(chat.tokens, min(DRAFTED, left - 1))
            fed, first = chat.tokens + guesses, min(chat.computed, last)
            self._context.truncate(slot, first)
            self._context.decode([Row(slot, at, fed[at], at >= last) for at in range(first, len(fed))])
            for row, guess in enumerate([*guesses, None], last - first):
                chat.tokens.append(token := sampler.pick(self._context, row))
                if (ended := decoding.stop_at_eos and token == self._weights.eos) or token != guess:
                    break
            chat.computed = len(chat.tokens) - 1
        sampler.close()
        return [chat.tokens[start:]]

    def close(self) -> None:
        self._drafter.close()
        super().close()

    def _guess(self, log: list[int], count: int) -> list[int]:
        self._drafter.rewind(self._drafted, kept := shared_length(log, self._drafted.tokens))
        return self._drafter.generate([(self._drafted, log[kept:])], Decoding(count))[0]


def start(setup: Setup) -> Llama:
    return Speculating(setup) if setup.draft else Llama(setup)


def logits(setup: Setup, texts: list[list[int]]) -> Iterator[NDArray[np.float32]]:
    weights = Weights(setup.model.gguf(setup.runtime.weights))
    threads = {"n_threads": setup.threads, "n_threads_batch": setup.threads}
    context = Context(weights, n_ctx=setup.room, **threads, **SETTINGS, **LAYOUTS["one sequence"])
    for tokens in texts:
        context.truncate(0, 0)
        context.decode([Row(0, position, token, True) for position, token in enumerate(tokens)])
        yield np.stack([context.logits(row) for row in range(len(tokens))])
    context.close()
    weights.close()
