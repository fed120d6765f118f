"""How a line of HLO or MLIR starts. Each pattern is tried at one place, and is linear in the line."""

import re
from collections.abc import Iterator

_NAME = r"%?[\w.\-]++"
_ELEMENT = r"(?:pred|token|opaque|bf16|[sufc]\d[a-z0-9]*+)"
STRING = r'"(?:[^"\\\n]++|\\.)*+"'

HLO_HEADER = r"HloModule[ \t]++[\w.\-<>$%]++(?=[ \t]*+(?:$|:|//|,\s*+(?:\w++=|$)|ENTRY\b|\S++ *+[({]))"
HLO_INSTRUCTION = (
    rf"(?:ROOT[ \t]++)?{_NAME}[ \t]*+=\s*+(?:(?:[( ]|b\(|/\*[^*]{{0,20}}\*/)*+{_ELEMENT}\[[\d,?<= ]*+\]|\(\) [a-z])"
)
HLO_COMPUTATION = rf"(?:ENTRY[ \t]++{_NAME}[ \t]*+(?:[({{]|$)|{_NAME}[ \t]*+(?:\([^\n]*->[^\n]*)?\{{[ \t]*+(?://.*)?$)"
HLO_TABLE = r'(?:FileNames|FunctionNames|FileLocations|StackFrames)[ \t]*+$|\d++[ \t]++(?:"|\{file_)'

_DIALECT = r"(?:stablehlo|mhlo|chlo|vhlo|sdy|func|arith|shape|builtin)"
MLIR_HEADER = (
    r'(?:builtin\.)?module(?:\s++@(?:[\w$.\-]++|"[^"\n]*+"))?\s*+'
    r'(?:attributes\s*+\{|\{(?=\s*+(?:[%"}]|//|func\b|module\b|\w++\.\w|\Z)))|"builtin\.module"\s*+\('
)
MLIR_ALIAS = r"[#!][A-Za-z_][\w$.\-]*+[ \t]*+=[ \t]*+(?:loc\(|[#!]\w|[a-z_]++<)"
MLIR_OPERATION = (
    rf'%[\w$.\-]++(?::\d++)?(?:, *+%[\w$.\-]++){{0,999}}+[ \t]*+=\s*+(?:"?[a-z_]++\.[a-z_]|call @)'
    rf'|(?:func\.)?func[ \t]++(?:(?:public|private|nested)[ \t]++)?@|sdy\.mesh[ \t]++@|"{_DIALECT}\.[\w\-]++"\('
    rf"|(?:{_DIALECT}\.\w++|return|call)[ \t]++[%@]|\^bb\d"
)

_STARTS = rf"(?<![\w.%\-#!])(?:{HLO_HEADER}|ENTRY %|{HLO_INSTRUCTION}|{MLIR_HEADER}|{MLIR_OPERATION}|{MLIR_ALIAS})"
CODE = re.compile(_STARTS, re.MULTILINE)
"""Found anywhere in a line, this marks where its code starts."""


def at_line_start(*patterns: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of these after indentation, when tried at a line's first character."""
    return re.compile(rf"[ \t]*+(?:{'|'.join(patterns)})", re.MULTILINE)


STARTS_AS_CODE = at_line_start(HLO_INSTRUCTION, HLO_HEADER, MLIR_OPERATION, MLIR_ALIAS, MLIR_HEADER)
LONGEST_PREFIX = 400


def sample(text: str) -> Iterator[str]:
    """The starts of lines from all over the text, and of every line of a short one."""
    stride = max(len(text) // 16, 1 << 16)
    for offset in range(0, len(text), stride):
        start = text.find("\n", offset) + 1 if offset else 0
        stop = len(text) if len(text) <= stride else offset + (1 << 14)
        yield from (line[: 2 * LONGEST_PREFIX] for line in text[start:stop].split("\n"))


def has_code(text: str) -> bool:
    return any(map(STARTS_AS_CODE.match, sample(text)))


def may_be_prefix(prefix: str) -> bool:
    """Whether it is not the tail of a line of code, as at the start of a fragment."""
    return bool(prefix.strip()) and not re.search(r"(?:^|\s)%[\w.\-]+ = |\w=\{|\]\{|tensor<", prefix)
