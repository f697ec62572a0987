"""The front end's files, as the one module and one style sheet that anywidget takes."""

import re
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def read(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def module(entry: str) -> str:
    """Returns `entry` with its imports in place of their import lines.

    The browser gets the module as a blob, from which a relative import cannot be resolved.
    The files so share one scope, and their top-level names must differ.
    """
    seen = set()

    def inline(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _IMPORT.sub(lambda match: inline(match[1]), read(name))

    return inline(entry)
