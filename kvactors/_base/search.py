"""How a filter's words match a conversation. ui/static/actor_table.js folds text in the same way."""

import re
import unicodedata

_ACCENTS = re.compile("[\u0300-\u036f]")


def folded(text: str) -> str:
    """Returns `text` without case or accents, so that "istanbul" is found in "İstanbul"."""
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).upper().casefold()
