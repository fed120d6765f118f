"""Write out compiler text that was saved inside Python or JSON strings."""

import re

from shardlens.readers.text import lines
from shardlens.readers.text.lines import CODE, STARTS_AS_CODE, has_code, may_be_prefix, sample

ESCAPED_BREAK = re.compile(
    rf"\\n(?:\\++[tr]| )*+(?:{lines.HLO_INSTRUCTION}|ENTRY |{lines.MLIR_OPERATION}|module |\}}\\|$)", re.MULTILINE
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)")
_NAMED = {"n": "\n", "r": "", "t": "\t", "\\": "\\", '"': '"', "'": "'", "/": "/"}
_STRING = re.compile(lines.STRING)
_ESCAPED_CODE = re.compile(r'\\n|\w=\\"')
_LITERAL = re.compile(r"""\\.|\w\w'|(["'])((?:[^\\"'\n]++|\\.|(?!\1)["'])*+)\1?""")
_LISTED_LINE = re.compile(
    r"""^[ \t]*+[\[(]?(["'])((?:\\.|(?!\1)[^\\\n])*+)\1([,)\]]*+)[ \t]*+(?:\n|\Z)""", re.MULTILINE
)
_NEXT_ITEM = re.compile(r"""["'], ?["']""")


def decode(escaped: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _NAMED.get(match[1], match[0])

    return _ESCAPE.sub(character, escaped)


def unescape(text: str) -> str:
    """Write out a Python or JSON string that holds the program, or a list of its lines."""
    if "\\" in text and re.search(r"""\\n["'],?\n""", text) and not has_code(text):
        # pprint breaks a long line into neighbouring strings, with no comma between them.
        unlisted = _LISTED_LINE.sub(_listed_line, text)
        if has_code(unlisted):
            return unlisted
    if _NEXT_ITEM.search(text, 0, 1 << 16) and any(map(_starts_a_list, sample(text))):
        return "\n".join(_unlist(line) if _starts_a_list(line) else line for line in text.split("\n"))
    parts: list[str] = []
    done = position = 0
    while (slash := text.find("\\", position)) >= 0 and (match := ESCAPED_BREAK.search(text, slash)):
        start = text.rfind("\n", 0, match.start()) + 1
        position = text.find("\n", match.start()) + 1 or len(text)
        line = text[start:position]
        if not STARTS_AS_CODE.match(line) or _ESCAPED_CODE.search(_STRING.sub("", line)):
            parts += [text[done:start], _unescape_line(line, match.start() - start)]
            done = position
    return "".join([*parts, text[done:]]) if parts else text


def _listed_line(match: re.Match[str]) -> str:
    ends_line = match[3] and not match[2].endswith("\\n")
    return decode(match[2]) + ("\n" if ends_line else "")


def _starts_a_list(line: str) -> bool:
    """Whether it holds a list of lines of code, as `text.splitlines()` prints."""
    opening = re.search(r"""\[["']""", line[:200])
    if not opening or CODE.search(line, 0, opening.end()):
        return False
    items = [match[2] for match in _LITERAL.finditer(line, opening.start(), 1 << 16) if match[1]]
    are_lines = not any(ESCAPED_BREAK.search(item[:-2]) for item in items)
    return len(items) > 1 and are_lines and any(map(STARTS_AS_CODE.match, items))


def _unlist(line: str) -> str:
    items = (match[2] for match in _LITERAL.finditer(line, line.index("[")) if match[1])
    return "\n".join(decode(item).removesuffix("\n") for item in items)


def _unescape_line(line: str, first_break: int) -> str:
    """Write out the string that holds the program. What follows it is kept only if that holds more lines."""
    literal = next((match for match in _LITERAL.finditer(line) if match[1] and match.end() > first_break), None)
    if literal is None or literal.start() > first_break:
        code = CODE.search(line, 0, first_break)
        return decode(line[code.start() :] if code and may_be_prefix(line[: code.start()]) else line)
    rest = line[literal.end() :]
    if "\\n" in rest:
        return f"{decode(literal[2])}\n{rest}"
    return decode(literal[2]) + ("\n" if line.endswith("\n") else "")
