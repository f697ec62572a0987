"""Which seed each reply gets."""

import hashlib
import secrets

import msgspec

from kvactors.history.tree import History


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone. Changing this would change every seeded run."""
    digest = hashlib.blake2b(msgspec.msgpack.encode(parts), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def reply_seeds(
    count: int, prompt: History, name: str, *, given: int | None, runtime: int | None, vary: bool
) -> list[int]:
    """For `count` replies that continue `prompt`. With `vary`, not even the first uses `given` as it is."""
    if given is not None and not vary:
        return [given, *(derive_seed(given, index) for index in range(1, count))]
    if given is None and runtime is None:
        return [secrets.randbits(63) for _ in range(count)]
    *place, version = (node.splice.version for node in prompt.path())
    base = (runtime, name) if given is None else given
    return [derive_seed(base, place, version + index) for index in range(count)]
