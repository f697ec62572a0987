"""Which seed each reply gets, and which noise that seed gives it.

Two worlds that differ by an intervention must draw the same noise. So nothing here depends on what was
said, or on how many messages others added: only on which reply of its conversation a reply is.
"""

import hashlib
import secrets
from typing import NamedTuple

import msgspec

from kvactors.history.tree import History
from kvactors.options import Options

_PROCESS_SEED = secrets.randbits(63)
"""Stands in for a runtime's seed, so that a `seed_key` pairs conversations on an unseeded runtime too."""


def derive_seed(*parts: object) -> int:
    """Returns a seed that depends on `parts` alone. Changing this would change every seeded run."""
    digest = hashlib.blake2b(msgspec.msgpack.encode(parts), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Seeds(NamedTuple):
    usual: int
    """The seed that a call which continues the reply would derive."""
    drawn: int
    """The seed that the reply is drawn with."""


def reply_seeds(
    count: int, prompt: History, name: str, options: Options, runtime_seed: int | None, *, vary: bool
) -> list[Seeds]:
    """Returns the seeds of `count` replies that continue `prompt`.

    `vary` says that this was asked before, so that the seed in `options` would only repeat a reply.
    """
    if options.seed is None and options.seed_key is None and runtime_seed is None:
        return [Seeds(seed := secrets.randbits(63), seed) for _ in range(count)]
    assert prompt.head is not None
    number, version = reply_number(prompt), prompt.head.splice.version
    base: object = options.seed
    if options.seed is None:
        base = (_PROCESS_SEED if runtime_seed is None else runtime_seed, options.seed_key or name)
        usual = [derive_seed(base, number, version + index, 0) for index in range(count)]
    else:
        usual = [options.seed] * count
    if vary:
        # An edit that changes nothing asks again, and its reply is the first version under a new message.
        asked = prompt.head.parent.splice.version if not version and prompt.head.parent else 0
        drawn = [derive_seed(base, number, version + index, asked) for index in range(count)]
    else:
        noted = prompt.log.entries[-1].seeds
        first = noted[1] if noted and noted[0] == usual[0] else usual[0]
        drawn = [
            first,
            *(usual[i] if options.seed is None else derive_seed(first, i) for i in range(1, count)),
        ]
    return list(map(Seeds, usual, drawn))


def noise_seed(seed: int, number: int) -> int:
    """Returns what the sampler gets for reply `number`, so that replies with one seed still differ."""
    return derive_seed(seed, "reply", number) if number else seed


def reply_number(prompt: History) -> int:
    """Counts the conversation's own replies before the one that `prompt` opens or continues."""
    return prompt.head.parent.replies if prompt.head and prompt.head.parent else 0
