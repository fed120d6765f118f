"""Undo what editors, terminals, loggers and Python do to compiler text. Every line keeps its number.

Each step first looks for its own sign, cheaply, and hands back the same string if there is none.
"""

import html
import re
from collections import Counter
from itertools import pairwise

from shardlens.readers.text import lines
from shardlens.readers.text.escaped import ESCAPED_BREAK, unescape
from shardlens.readers.text.lines import CODE, LONGEST_PREFIX, STARTS_AS_CODE
from shardlens.readers.text.prefixes import strip_prefixes

_TYPESET = {
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\ufeff\u200b\u200e\u200f\u2060\u00ad", ""),
    **dict.fromkeys("\u2028\u2029\u0085", "\n"),
    **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
}
_ANSI = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_DOUBLED_QUOTE = re.compile(r'""(?<=[=(\[{ ]"")[\w{/]')
_SINGLE_QUOTE = re.compile(r'[=(] ?"[\w{/]')
_QUOTES = re.compile(r"(?:\"\"\"|''')[),]*+[ \t]*+$|(?<!`)`++[.,]?[ \t]*+$|</(?:pre|code)>.*", re.MULTILINE)

LOG_START = (
    r"[IWEFD]\d{4} \d\d:\d\d|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d|\[?\d\d:\d\d:\d\d"
    r"|\[?(?:DEBUG|INFO|WARNING|WARN|ERROR)[\]:]|```|~~~"
)
_FOREIGN_LINE = re.compile(rf"\n[ \t]*+(?:{LOG_START})[^\n]*+")
_ANY_CODE = lines.at_line_start(
    STARTS_AS_CODE.pattern, lines.HLO_COMPUTATION, lines.HLO_TABLE, r"\}[ \t]*+(?:$|do |loc|[:)]|//)|cond \{"
)
_OPENING_QUOTE = re.compile(
    rf"""^.{{0,200}}?(?:\"{{3}}|'{{3}}|```|<pre>|<code>)(?={STARTS_AS_CODE.pattern})""", re.MULTILINE
)
_NEXT_STRING = re.compile(r"""["'] ["']""")
_MOST_PIECES = 100
_EDGE = 1 << 19


def unwrap(text: str) -> str:
    """Restore the compiler's own lines. Prose that stood around them stays."""
    text = joined = _join_wrapped(plain_characters(text))
    for _ in range(3):  # A repr inside JSON is escaped twice.
        text, before = unescape(text), text
        if text is before:
            break
    text = strip_prefixes(text)
    if text is not joined:  # It may have been wrapped before it was quoted.
        text = _join_wrapped(text)
    if "`" in text or any(_near_an_end(quote, text) for quote in ('"""', "'''", "</")):
        text = _QUOTES.sub("", _OPENING_QUOTE.sub("", text))
    return _FOREIGN_LINE.sub(_blank_unless_code, text)


def _near_an_end(sign: str, text: str) -> bool:
    """What wraps a module shows at its edges, so the middle of a long text need not be searched."""
    return sign in text[:_EDGE] or sign in text[-_EDGE:]


def plain_characters(text: str) -> str:
    """Undo other line ends, colours, HTML and typographic marks."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _ANSI.sub("", text)
    for control in "\0\x1a\f":
        if control in text:  # Looking is several times quicker than replacing nothing.
            text = text.replace(control, "")
    if _near_an_end("<br", text):
        text = re.sub(r"<br ?/?>\n?", "\n", text)
    if "&" in text and re.search(r"tensor&lt;|-&gt;|=&quot;|&nbsp;", text):
        text = html.unescape(text)
    if not text.isascii():
        for typeset, plain in _TYPESET.items():
            text = text.replace(typeset, plain)
        if re.search("= ?[“”]|[\\[{(][“”]", text):
            text = re.sub("[‘’]", "'", re.sub("[“”]", '"', text))
        text = re.sub(r"(?m)│[ \t]*+$", "", text)
    if _DOUBLED_QUOTE.search(text, 0, 1 << 16) and not _SINGLE_QUOTE.search(text):  # A cell of a CSV file.
        text = text.replace('""', '"')
    return text


def _join_wrapped(text: str) -> str:
    """Join the lines that a terminal broke at its right edge."""
    first = text[: 1 << 16].split("\n")
    width = max(map(len, first))
    full = [(line, after) for line, after in pairwise(first) if len(line) == width]
    if not 60 <= width <= 400 or len(full) < 2:
        return text
    prefixes = Counter(_outline(line[: code.start()]) for line in first if (code := CODE.search(line)))
    prefix = max(prefixes, key=prefixes.__getitem__, default="")

    def starts_anew(before: str, line: str) -> bool:
        """With the prefix that all lines have, or as the next of the strings that pprint writes."""
        return bool(prefix and _outline(line).startswith(prefix)) or bool(_NEXT_STRING.match(before[-1] + line[:3]))

    broken = sum(
        1
        for line, after in full
        if after and not (_ANY_CODE.match(after) or after[:2] == "  " or starts_anew(line, after))
    )
    if broken < max(2, len(full) / 2):
        return text
    escaped = sum(1 for line, _ in full if ESCAPED_BREAK.search(line)) > 1
    joined: list[str] = []
    pieces: list[str] = []
    for line in [*text.split("\n"), ""]:
        if pieces and not (
            len(pieces[-1]) == width and (escaped or (_continues(pieces, line) and not starts_anew(pieces[-1], line)))
        ):
            joined += ["".join(pieces), *[""] * (len(pieces) - 1)]
            pieces = []
        pieces.append(line)
    return "\n".join(joined)


def _outline(text: str) -> str:
    """The same for other numbers and other padding."""
    return re.sub(r"\d+", "0", "".join(text.split()))


def _continues(pieces: list[str], line: str) -> bool:
    if not line or STARTS_AS_CODE.match(line):
        return False
    if not _ANY_CODE.match(line):
        return True
    start = "".join(pieces) if len(pieces) < _MOST_PIECES else ""
    return start.count("{") > start.count("}") and not start.endswith("{")


def _blank_unless_code(match: re.Match[str]) -> str:
    code = CODE.search(match[0], 0, 2 * LONGEST_PREFIX)
    return "\n" + (match[0][code.start() :] if code else "")
