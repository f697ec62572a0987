"""Keeping a marker that was pasted into content apart from one that the template wrote.

Content is escaped before it is rendered, so each marker in the rendered text is the template's.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from kvactors.tokenizer.tokenizer import Tokenizer


def sentinel() -> str:
    """A string that no text holds. It is digits, as they pass through `tojson`, `upper` and `repr`."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


_ESCAPE = sentinel()
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-fA-F]+?){_ESCAPE}")


def escape(value: Any, tokenizer: Tokenizer) -> Any:
    """Plain data with the markers in all its strings hidden."""
    if isinstance(value, str):
        return tokenizer.marker_pattern.sub(lambda m: _ESCAPE + m[0].encode().hex() + _ESCAPE, value)
    if isinstance(value, Mapping):
        return {escape(key, tokenizer): escape(item, tokenizer) for key, item in value.items()}
    return [escape(item, tokenizer) for item in value] if isinstance(value, list | tuple) else value


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def encode_escaped(text: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids of escaped text, and the offset at which each ends once `text` is unescaped."""
    if _ESCAPE not in text:
        return tokenizer.encode_with_ends(text)
    tokens, ends, offset = [], [], 0
    for index, part in enumerate(re.split(f"({tokenizer.marker_pattern.pattern})", text)):
        part = unescape(part)
        ids, part_ends = tokenizer.encode_with_ends(part, controls=index % 2 == 1)
        if index % 2 == 0 and not tokenizer.marker_ids.isdisjoint(ids):
            # Some vocabularies list their markers as ordinary pieces too.
            ids = tokenizer.spell(part.encode())
            part_ends = [len(part) * (n + 1) // len(ids) for n in range(len(ids))]
        tokens += ids
        ends += [offset + end for end in part_ends]
        offset += len(part)
    return tokens, ends
