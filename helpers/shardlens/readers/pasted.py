"""Undo what editors, terminals, loggers and Python do to compiler text. Every line keeps its number.

Each step first looks for its own sign, cheaply, and hands back the same string if there is none.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from shardlens.readers import lines
from shardlens.readers.lines import CODE

_TYPESET = {
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\ufeff\u200b\u200e\u200f\u2060\u00ad", ""),
    **dict.fromkeys("\u2028\u2029\u0085", "\n"),
    **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
}
_ANSI = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_QUOTES = re.compile(r"(?:\"\"\"|''')[),]*+[ \t]*+$|(?<!`)`++[.,]?[ \t]*+$|</(?:pre|code)>.*", re.MULTILINE)

_ESCAPED_BREAK = re.compile(
    rf"\\n(?:\\++[tr]| )*+(?:{lines.HLO_INSTRUCTION}|ENTRY |{lines.MLIR_OPERATION}|module |\}}\\|$)", re.MULTILINE
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)")
_NAMED = {"n": "\n", "r": "", "t": "\t", "\\": "\\", '"': '"', "'": "'", "/": "/"}
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_LITERAL = re.compile(r"""\\.|\w\w'|(["'])((?:[^\\"'\n]++|\\.|(?!\1)["'])*+)\1?""")
_LISTED_LINE = re.compile(
    r"""^[ \t]*+[\[(]?(["'])((?:\\.|(?!\1)[^\\\n])*+)\1([,)\]]*+)[ \t]*+(?:\n|\Z)""", re.MULTILINE
)

_LOG = (
    r"[IWEFD]\d{4} \d\d:\d\d|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d|\[?\d\d:\d\d:\d\d"
    r"|\[?(?:DEBUG|INFO|WARNING|WARN|ERROR)[\]:]|```|~~~"
)
_FOREIGN_LINE = re.compile(rf"\n[ \t]*+(?:{_LOG})[^\n]*+")
_STARTS_AS_CODE = lines.at_line_start(
    lines.HLO_INSTRUCTION, lines.HLO_HEADER, lines.MLIR_OPERATION, lines.MLIR_ALIAS, lines.MLIR_HEADER
)
_ANY_CODE = lines.at_line_start(
    _STARTS_AS_CODE.pattern, lines.HLO_COMPUTATION, lines.HLO_TABLE, r"\}[ \t]*+(?:$|do |loc|[:)]|//)|cond \{"
)
_OPENING_QUOTE = re.compile(
    rf"""^.{{0,200}}?(?:\"{{3}}|'{{3}}|```|<pre>|<code>)(?={_STARTS_AS_CODE.pattern})""", re.MULTILINE
)
_LONGEST_PREFIX = 400
_MOST_PIECES = 100


def unwrap(text: str) -> str:
    """The compiler's own lines, among whatever prose stood around them."""
    text = _plain_characters(text)
    for _ in range(3):  # A repr inside JSON is escaped twice.
        text, before = _unescape(text), text
        if text is before:
            break
    text = _strip_prefixes(_join_wrapped(text))
    if "`" in text or '"""' in text or "'''" in text or "</" in text:
        text = _QUOTES.sub("", _OPENING_QUOTE.sub("", text))
    return _FOREIGN_LINE.sub(_blank_unless_code, text)


def _plain_characters(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _ANSI.sub("", text)
    for control in "\0\x1a\f":
        text = text.replace(control, "")
    if not text.isascii():
        for typeset, plain in _TYPESET.items():
            text = text.replace(typeset, plain)
        if re.search("= ?[“”]|[\\[{(][“”]", text):
            text = re.sub("[‘’]", "'", re.sub("[“”]", '"', text))
    if "&" in text and re.search(r"tensor&lt;|-&gt;|=&quot;", text):
        text = html.unescape(text)
    return text


def _decode(escaped: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _NAMED.get(match[1], match[0])

    return _ESCAPE.sub(character, escaped)


def _unescape(text: str) -> str:
    """Write out a Python or JSON string that holds the program, or a list of its lines."""
    if re.search(r"""\\n["'],?\n""", text) and not any(_STARTS_AS_CODE.match(line) for line in _sample(text)):
        # pprint breaks a long line into neighbouring strings, with no comma between them.
        unlisted = _LISTED_LINE.sub(lambda m: _decode(m[2]) + "\n" * bool(m[3] and not m[2].endswith("\\n")), text)
        if any(_STARTS_AS_CODE.match(line) for line in _sample(unlisted)):
            return unlisted
    parts: list[str] = []
    done = position = 0
    while match := _ESCAPED_BREAK.search(text, position):
        start = text.rfind("\n", 0, match.start()) + 1
        position = text.find("\n", match.start()) + 1 or len(text)
        line = text[start:position]
        if (
            not _STARTS_AS_CODE.match(line)
            or "\\n" in _STRING.sub("", line)
            or re.search(r'\w=\\"', _STRING.sub("", line))
        ):
            parts += [text[done:start], _unescape_line(line, match.start() - start)]
            done = position
    return "".join([*parts, text[done:]]) if parts else text


def _unescape_line(line: str, first_break: int) -> str:
    """Only the string that holds the program, and what follows it if that holds more lines."""
    literal = next((match for match in _LITERAL.finditer(line) if match[1] and match.end() > first_break), None)
    if literal is None or literal.start() > first_break:
        return _decode(line)
    rest = line[literal.end() :]
    return _decode(literal[2]) + ("\n" + rest if "\\n" in rest else "\n" * line.endswith("\n"))


def _sample(text: str) -> Iterator[str]:
    """The starts of lines from all over the text, and of every line of a short one."""
    stride = max(len(text) // 16, 1 << 16)
    for offset in range(0, len(text), stride):
        start = text.find("\n", offset) + 1 if offset else 0
        stop = len(text) if len(text) <= stride else offset + (1 << 14)
        yield from (line[: 2 * _LONGEST_PREFIX] for line in text[start:stop].split("\n"))


def _join_wrapped(text: str) -> str:
    """Join the lines that a terminal broke at its right edge."""
    first = text[: 1 << 16].split("\n")
    width = max(map(len, first))
    follow = [after for line, after in pairwise(first) if len(line) == width]
    broken = sum(1 for after in follow if after and not _ANY_CODE.match(after) and not after.startswith("  "))
    if not 60 <= width <= 400 or broken < max(2, len(follow) / 2):
        return text
    joined: list[str] = []
    pieces: list[str] = []
    for line in [*text.split("\n"), ""]:
        if pieces and (len(pieces[-1]) != width or not _continues(pieces, line)):
            joined += ["".join(pieces), *[""] * (len(pieces) - 1)]
            pieces = []
        pieces.append(line)
    return "\n".join(joined)


def _continues(pieces: list[str], line: str) -> bool:
    if not line or _STARTS_AS_CODE.match(line):
        return False
    if not _ANY_CODE.match(line):
        return True
    start = "".join(pieces) if len(pieces) < _MOST_PIECES else ""
    return start.count("{") > start.count("}") and not start.endswith("{")


def _template(prefix: str) -> str:
    """A pattern for `prefix` with other numbers and other padding."""
    parts = re.findall(r"\s++|\w++|.", prefix.strip())
    patterns = [
        r"\d++" if part.isdecimal() else r"\w*?\d\w*+" if re.search(r"\d", part) else re.escape(part.strip())
        for part in parts
    ]
    return r"[ \t]*+".join(filter(None, patterns))


def _strip_prefixes(text: str) -> str:
    """Learn what stands before the code on the lines that are easy to tell, and take it off every line."""
    plain, prefixed = 0, Counter[str]()
    for line in _sample(text):
        if _STARTS_AS_CODE.match(line):
            plain += 1
        elif "=" in line or "odule" in line or "@" in line:
            code = CODE.search(line)
            if code and code.start() <= _LONGEST_PREFIX and _may_be_prefix(line[: code.start()]):
                prefixed[_template(line[: code.start()])] += 1
    # Where most lines are plain, a lone prefix is prose that quotes a line, or a comment.
    templates = [t for t, n in prefixed.most_common(8) if not plain or (n > plain and not t.startswith(("//", "/[")))]
    if not templates:
        return text
    prefix = "|".join(sorted(templates, key=len, reverse=True))
    return re.sub(rf"(?m)^[ \t]*+(?:{prefix}) ?", "", text)


def _may_be_prefix(prefix: str) -> bool:
    """Whether it is not the tail of a line of code, as at the start of a fragment."""
    return bool(prefix.strip()) and not re.search(r"(?:^|\s)%[\w.\-]+ = |\w=\{|\]\{|tensor<", prefix)


def _blank_unless_code(match: re.Match[str]) -> str:
    code = CODE.search(match[0], 0, 2 * _LONGEST_PREFIX)
    return "\n" + (match[0][code.start() :] if code else "")
