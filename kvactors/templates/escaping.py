"""Keeps a marker that was pasted into content apart from one that the template wrote.

Content is escaped before it is rendered, so each marker in the rendered text is the template's.
"""

import re
import secrets
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from kvactors.tokenizer.tokenizer import Tokenizer


def sentinel() -> str:
    """Returns a string that no text holds. Its digits pass through `tojson`, `upper` and `repr`."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


_CHUNK = 2**13
"""Characters to tokenize at a time. The tokenizer takes hundreds of bytes for each while it works."""
_ESCAPE = sentinel()
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-fA-F]+?){_ESCAPE}")


def escape(value: Any, tokenizer: Tokenizer) -> Any:
    """Returns plain data with the markers in all its strings hidden."""
    if isinstance(value, str):
        text = tokenizer.marker_pattern.sub(lambda match: _hidden(match[0]), value)
        # A template that writes `<parameter=KEY>` would complete a marker at the end of the key.
        is_open = "<" in (tail := text[-64:]) and tokenizer.marker_pattern.search(tail + ">")
        return text[:-1] + _hidden(text[-1]) if is_open else text
    if isinstance(value, Mapping):
        return {escape(key, tokenizer): escape(item, tokenizer) for key, item in value.items()}
    return [escape(item, tokenizer) for item in value] if isinstance(value, list | tuple) else value


def _hidden(text: str) -> str:
    return _ESCAPE + text.encode().hex() + _ESCAPE


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def encode_escaped(text: str, tokenizer: Tokenizer) -> "tuple[array[int], array[int]]":
    """Returns the ids of escaped text, and the offset at which each ends once `text` is unescaped."""
    tokens, ends, offset = array("I"), array("I"), 0
    for chunk in _chunks(text, tokenizer):
        plain = unescape(chunk)
        ids, chunk_ends = tokenizer.encode_with_ends(plain) if plain == chunk else _spelled(chunk, tokenizer)
        tokens.extend(ids)
        ends.extend(offset + end for end in chunk_ends)
        offset += len(plain)
    return tokens, ends


def _chunks(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Splits `text` before markers, which no token spans. A chunk with escapes has at most one marker."""
    start = previous = 0
    markers = ((match.start(), match[0]) for match in tokenizer.marker_pattern.finditer(text))
    for cut, marker in (*markers, (len(text), "")):
        if _ESCAPE in text[previous:cut]:
            yield from filter(None, [text[start:previous], text[previous:cut]])
            start = cut
        elif cut - start > _CHUNK and len(tokenizer.encode(" " + marker)) > 1:  # It swallows no space.
            yield text[start:cut]
            start = cut
        previous = cut
    yield text[start:]


def _spelled(chunk: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Encodes a chunk of which only the start may be a marker. The markers escaped in the rest are text."""
    marker = match[0] if (match := tokenizer.marker_pattern.match(chunk)) else ""
    whole, head = unescape(chunk), [tokenizer.markers[marker]] if marker else []
    rest = whole.removeprefix(marker)
    if marker and tokenizer.encode(marker + " \n") == head:  # Phi-3's markers swallow the space after them.
        rest = rest.lstrip()
    ids, ends = tokenizer.encode_with_ends(rest, controls=False, after_marker=bool(marker))
    if not tokenizer.marker_ids.isdisjoint(ids):
        # Some vocabularies list their markers as ordinary pieces too.
        ids = tokenizer.spell(rest.encode())
        ends = [len(rest) * (n + 1) // len(ids) for n in range(len(ids))]
    start = len(whole) - len(rest)
    return [*head, *ids], [*[start] * len(head), *(start + end for end in ends)]
