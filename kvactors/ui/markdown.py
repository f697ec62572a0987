"""Markdown as plain data, from which static/markdown.js builds elements. No HTML is made or parsed.

Each run of text knows where it begins in the source, so that a rewind's preview can strike out what would go.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.token import Token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token as Lexeme
from pygments.util import ClassNotFound

from kvactors.replies import Part

Run = tuple[str, int] | tuple[str, int, str]
"""Text, its offset in the source and, in code, its style."""
Element = dict[str, Any]
"""A "tag", its "children" (elements and runs), and attributes such as "href" or "language"."""

MAX_NESTING = 18
"""A block that is nested deeper is shown as written. The parser would leave out what lies below 20 levels."""
MAX_HIGHLIGHTED = 20_000
_STYLES: dict[Any, str] = {
    Lexeme.Comment: "comment",
    Lexeme.Keyword: "keyword",
    Lexeme.Operator.Word: "keyword",
    Lexeme.String: "string",
    Lexeme.Number: "number",
    Lexeme.Name.Function: "name",
    Lexeme.Name.Class: "name",
    Lexeme.Name.Builtin: "name",
    Lexeme.Name.Decorator: "name",
    Lexeme.Name.Tag: "name",
    Lexeme.Generic.Inserted: "string",
    Lexeme.Generic.Deleted: "number",
}
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_LINE_END = re.compile(r"\r\n?|\n")
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


def _link_with_ending(state: rules_inline.StateInline, silent: bool) -> bool:
    """Runs the stock rule for links, and records the `](address)` that only the source has."""
    start = state.pos
    if (matched := rules_inline.link(state, silent)) and not silent:
        state.tokens[-1].markup = state.src[state.src.rfind("](", start, state.pos) : state.pos]
    return matched


def _image_as_link(state: rules_inline.StateInline, silent: bool) -> bool:
    """Makes an image a link to it, so that showing a reply never fetches anything."""
    if not state.src.startswith("![", state.pos):
        return False
    state.pos, first = state.pos + 1, len(state.tokens)
    if not (matched := _link_with_ending(state, silent)):
        state.pos -= 1
    elif not silent:
        next(token for token in state.tokens[first:] if token.type == "link_open").attrs["image"] = 1
    return matched


# Without "reference", no block depends on a later one. Without "text_join", an escape or an entity stays a
# token of its own, with the markup that it came from.
_parser = _Parser("commonmark", {"html": False, "linkify": True})
_parser.enable(["table", "strikethrough", "linkify"]).disable(["reference", "text_join"])
_parser.inline.ruler.at("link", _link_with_ending)
_parser.inline.ruler.at("image", _image_as_link)
assert _parser.linkify is not None
_parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # "setup.py" is a file, not an address.


class Markdown:
    """A text that may grow. Only its last blocks are parsed again."""

    def __init__(self) -> None:
        self._settled, self._blocks = "", list[Element]()

    def blocks(self, text: str) -> list[Element]:
        if not text.startswith(self._settled):
            self._settled, self._blocks = "", []
        fresh = list(_blocks(text, len(self._settled)))
        whole = [*self._blocks, *(block for _, block in fresh)]
        # The last block may yet join the one before it, as "2" does when it becomes "2. Next".
        if len(fresh) > 2:
            self._settled, self._blocks = text[: fresh[-2][0]], whole[:-2]
        return whole


class Renderer:
    """Renders a conversation's messages: replies as Markdown, JSON as code, the rest as text."""

    def __init__(self) -> None:
        self._growing: dict[int, Markdown] = defaultdict(Markdown)

    def __call__(self, role: str, part: Part, growing: int | None) -> list[Element]:
        structured = _JSON.match(part.text)
        if part.kind == "tool_call" or role == "tool" or (structured and role == "assistant"):
            return [_code(part.text, "json" if structured else "", _line_starts(part.text, 0))]
        if role == "assistant":
            return (Markdown() if growing is None else self._growing[growing]).blocks(part.text)
        return [plain(part.text)]


def plain(text: str, offset: int = 0) -> Element:
    return {"tag": "div", "children": [(text, offset)]}


def _blocks(text: str, start: int) -> Iterator[tuple[int, Element]]:
    """Yields each top-level block from `start` on, with its offset."""
    lines, tokens, first = [*_line_starts(text, start), len(text)], _parser.parse(text[start:]), 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            begin, end = (lines[line] for line in tokens[first].map or ())
            block = _Builder(text, lines, begin, end).build(tokens[first : index + 1])
            yield begin, block or plain(text[begin:end], begin)
            first = index + 1


class _Builder:
    """Builds one block. Tokens tell only their lines, so their text is sought in the source, in order."""

    def __init__(self, source: str, lines: Sequence[int], begin: int, end: int) -> None:
        self._source, self._lines, self._at, self._end = source, lines, begin, end

    def build(self, tokens: Sequence[Token]) -> Element | None:
        """Returns None if the block is nested too deeply."""
        stack: list[list[Any]] = [[]]
        for token in (each for outer in tokens for each in (outer, *(outer.children or ()))):
            if token.map:
                self._at = max(self._at, self._lines[token.map[0]])
            if token.nesting > 0:
                stack[-1].append(self._open(token))
                stack.append(stack[-1][-1]["children"])
                if len(stack) > MAX_NESTING:
                    return None
            elif token.nesting < 0:
                stack.pop()
                if not token.block and token.markup not in ("autolink", "linkify"):
                    self._skip(token.markup)
            else:
                stack[-1] += self._leaves(token)
        block: Element = stack[0][0]
        return block

    def _open(self, token: Token) -> Element:
        if token.tag == "li":
            self._skip(token.info + token.markup)
        elif not token.block and token.markup != "linkify":
            self._skip(token.markup if token.tag != "a" else "<" if token.markup else "[")
        element: Element = {"tag": "div" if token.hidden else token.tag, "children": []}
        element |= {name: token.attrs[name] for name in ("href", "image", "start") if name in token.attrs}
        if style := token.attrs.get("style"):
            element["align"] = str(style).removeprefix("text-align:")
        return element

    def _leaves(self, token: Token) -> list[Any]:
        match token.type:
            case "text":
                return self._runs(token.content)
            case "text_special":
                return [(token.content, self._skip(token.markup) + len(token.markup) - 1)]
            case "code_inline":
                self._skip(token.markup)
                runs = self._runs(token.content)
                self._skip(token.markup)
                return [{"tag": "code", "children": runs}]
            case "softbreak" | "hardbreak" | "hr":
                return [{"tag": token.tag, "children": []}]
            case "fence" | "code_block":
                return [self._fence(token)]
        return []

    def _fence(self, token: Token) -> Element:
        assert token.map
        text, first = token.content.removesuffix("\n"), token.map[0] + (token.type == "fence")
        starts = []
        for line, (begin, end) in zip(text.split("\n"), pairwise(self._lines[first:]), strict=False):
            # A line of code lacks the indent of its list or quotation, so its end gives its offset.
            starts.append(begin + len(self._source[begin:end].rstrip("\r\n")) - len(line))
        return _code(text, next(iter(token.info.split()), ""), starts)

    def _runs(self, text: str) -> list[Run]:
        """Returns one run, or several if the parser changed any, such as a line break in inline code."""
        whole = self._source.find(text, self._at, self._end) >= 0
        pieces = [text] if whole else re.split(r"([ |\ufffd])", text)
        return [
            (piece, self._at if piece == " " and not whole else self._skip(piece))
            for piece in pieces
            if piece
        ]

    def _skip(self, text: str) -> int:
        """Moves past the next `text`, and returns where it begins."""
        if (found := self._source.find(text, self._at, self._end)) < 0:
            return self._at
        self._at = found + len(text)
        return found


def _code(text: str, language: str, line_starts: Sequence[int]) -> Element:
    """`line_starts` has the offset in the source of each line of `text`."""
    lexer = _lexer(language.lower()) if len(text) <= MAX_HIGHLIGHTED else None
    lexemes: Iterable[tuple[int, Any, str]]
    lexemes = lexer.get_tokens_unprocessed(text + "\n") if lexer else [(0, Lexeme, text)]
    runs: list[tuple[str, int, str]] = []
    starts, left = iter(line_starts), len(text)
    at = next(starts, 0)
    for _, kind, lexeme in lexemes:
        style = next((style for family, style in _STYLES.items() if kind in family), "")
        for piece in re.findall(r".*\n|.+", lexeme[: max(0, left)]):
            if runs and runs[-1][2] == style and not runs[-1][0].endswith("\n"):
                runs[-1] = runs[-1][0] + piece, runs[-1][1], style
            else:
                runs.append((piece, at, style))
            at = next(starts, at + len(piece)) if piece.endswith("\n") else at + len(piece)
        left -= len(lexeme)
    return {"tag": "pre", "language": language, "children": runs}


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


def _line_starts(text: str, start: int) -> list[int]:
    return [start, *(match.end() for match in _LINE_END.finditer(text, start))]
