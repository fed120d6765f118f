"""HLO text to computations and instructions, in one pass over its lines."""

import re

from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import NAME, Computation, Graph, Instruction, without_strings
from shardlens.model.hlo.operations import COLLECTIVES

_START = rf"\s*+(ROOT\s++)?%?({NAME})\s*+=\s*+"
_SHAPE = r"""[a-z]\w*+\[[^\]'"]*+\](?:\{[^{}]*+\})?+|(?:\(|b\(|[a-z]\w*+\[[^\]'"]*+\]\{)[^"]*?[)}](?=\s*+[a-z])|"""
_INSTRUCTION = re.compile(rf"{_START}({_SHAPE})\s*+([a-z][a-z0-9-]++)\((?:([^()]*+)\))?(.*)", re.DOTALL)
_PRINTED = re.compile(
    r"  (ROOT )?%([\w.\-]++) = ([a-z]\w*+\[[\d,]*+\](?:\{[^}]*+\})?+) ([a-z][a-z0-9-]++)\(([\w%., \-]*+)\)", re.ASCII
)
"""Most lines are just as XLA prints an array's instruction, and this is quicker to match."""
_PRINTED_OPENING = re.compile(r"%([\w.\-]++) \(.*\{", re.ASCII)
_UNFINISHED = re.compile(rf"{_START}(?:$|\(|[a-z]\w*+\[[^'])")
_COMPUTATION = re.compile(rf"\s*+(ENTRY\s++)?%?({NAME})\s*+(?:\(.*)?\{{\s*+(?://.*)?$")
_SIGNATURE = re.compile(rf"\s*+(?:ENTRY\s++%?{NAME}|%?{NAME}\s*+\(\s*+(?:$|%?{NAME}\s*+:|\)\s*+->)|%?{NAME}\s*+$)")
_INLINE = re.compile(rf"(\s*+(?:ENTRY\s++)?%?{NAME}\s*+(?:\([^{{}}]*+)?\{{)({_START}.*)")
_HEADER = re.compile(r"\s*+HloModule\s++%?([^\s,]*+)(.*)")
_ROW = re.compile(r'\s*+\d++\s++["{]')
_MORE = re.compile(r"\s*+(?:,|[a-z_-]++=)")
_COLLECTIVE = re.compile(rf"(?<![\w-])({'|'.join(sorted(COLLECTIVES))})(?:-start)?\(")
_MARK = re.compile(r'\\.|["(){}\[\]]')
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_LONGEST_HEAD = 200
"""Lines over which a signature, or an instruction up to its opcode, may be wrapped."""


def scan(text: str) -> tuple[Graph, dict[str, list[str]]]:
    """The graph, not yet linked, and the rows of the tables of stack frames."""
    scanner = _Scanner(text)
    return scanner.run(), scanner.tables


def is_balanced(text: str) -> bool:
    plain = without_strings(text + " .")
    return plain.endswith(".") and all(plain.count(a) == plain.count(b) for a, b in ("()", "{}", "[]"))


def _split_arguments(text: str) -> tuple[str, str] | None:
    """The text up to the parenthesis that closes the operands, and the text after it."""
    depth = 1
    for match in re.finditer(r"[()]", text):
        depth += 1 if match[0] == "(" else -1
        if not depth:
            return text[: match.start()], text[match.end() :]
    return None


class _Scanner:
    def __init__(self, text: str) -> None:
        self.lines = text.rstrip().split("\n")
        self.module = Graph()
        self.tables: dict[str, list[str]] = {}
        self.current: Computation | None = None
        self.table: list[str] | None = None
        self.searched_to = 0
        """Lines before this one have been tried as the rest of a wrapped line, and are not tried again."""

    def run(self) -> Graph:
        used, current, as_printed = 0, self.current, _PRINTED.match
        shared = dict[str, str]().setdefault  # Shapes and opcodes repeat, and one copy of each is kept.
        for at, line in enumerate(self.lines, 1):
            if at <= used or not line:
                continue
            if current is None:
                if opening := _PRINTED_OPENING.fullmatch(line):
                    self._open(opening[1], at)
                else:
                    used = self._other(line, at)
            elif match := as_printed(line):
                root, name, shape, opcode, arguments = match.groups()
                instruction = Instruction(
                    name, shared(shape, shape), shared(opcode, opcode), arguments, line[match.end() :], at, current
                )
                current.instructions.append(instruction)
                if root:
                    current.marked_root = instruction
                continue
            elif line == "}":
                current.closed, self.current, self.table = True, None, None
            elif (match := _INSTRUCTION.match(line)) and match[3] and match[5] is not None:
                self._add(match, match[5], match[6], at, current)
            else:
                used = self._other(line, at)
            current = self.current
        self._finish()
        return self.module

    def _add(self, match: re.Match[str], arguments: str, attributes: str, line: int, parent: Computation) -> None:
        instruction = Instruction(match[2], match[3], match[4], arguments, attributes, line, parent)
        parent.instructions.append(instruction)
        if match[1]:
            parent.marked_root = instruction

    def _other(self, line: str, at: int) -> int:
        """Read any line but a plain instruction. `at` is its number; the result is that of the last line used."""
        stripped, current = line.strip(), self.current
        if not stripped or stripped.startswith(("//", "#")):
            return at
        if self.table is not None and _ROW.match(line):
            self.table.append(stripped)
            return at
        self.table = None
        if stripped.startswith("/*"):
            return self._comment(at)
        if current and current.instructions and stripped != "}" and (last := self._continue(current, at)):
            return last
        if stripped[0] == "}":
            if current:
                current.closed, self.current = True, None
            return at
        if stripped in _TABLES:
            self.table = self.tables.setdefault(stripped, [])
            return at
        if header := _HEADER.match(line):
            return self._header(header, at)
        return self._computation(line, at) or self._instruction(line, at) or self._skip(line, at)

    def _comment(self, at: int) -> int:
        for last in range(at, len(self.lines) + 1):
            _, closed, rest = self.lines[last - 1].partition("*/")
            if closed:
                return last if rest.lstrip().startswith("/*") else self._other(rest, last)
        self.module.problems.append(f"The comment that opens on line {at} never ends, and hides the rest.")
        return len(self.lines)

    def _rest(self, text: str, at: int) -> tuple[str, int]:
        """`text`, which ends on line `at`, with the following lines that close its brackets, strings and commas."""
        parts, depth, quoted, last = [text], 0, False, at
        while True:
            for mark in _MARK.findall(parts[-1]):
                if mark == '"':
                    quoted = not quoted
                elif not quoted and len(mark) == 1:
                    depth += 1 if mark in "({[" else -1
            if not quoted and depth <= 0 and not parts[-1].rstrip().endswith((",", "=")):
                return " ".join(parts), last
            if at < self.searched_to or last >= len(self.lines):
                break
            following = self.lines[last]
            if not quoted and (_INSTRUCTION.match(following) or (depth <= 0 and _COMPUTATION.match(following))):
                break
            parts.append("" if following.lstrip().startswith("//") else following)
            last += 1
        self.searched_to = max(self.searched_to, last)
        return text, at

    def _continue(self, current: Computation, at: int) -> int | None:
        """Join a wrapped line to the instruction before it."""
        instruction, line = current.instructions[-1], self.lines[at - 1]
        before = instruction.attributes
        if len(before) > 1 << 16:
            return None
        if not is_balanced(before) or before.rstrip().endswith((",", "=")):
            joined, last = self._rest(before, at - 1)
        elif _MORE.match(line) and not _INSTRUCTION.match(line):
            joined, last = self._rest(f"{before} {line}", at)
        else:
            return None
        instruction.attributes = joined
        return last if last >= at else None

    def _header(self, header: re.Match[str], at: int) -> int:
        if self.module.header is not None:
            raise ShardlensError(f"A second HloModule starts on line {at}. Read one module at a time.")
        self.module.name = header[1]
        self.module.header, last = self._rest(header[2], at)
        if not is_balanced(self.module.header):
            self.module.problems.append(f"The module's header on line {at} is cut short.")
        return last

    def _computation(self, line: str, at: int) -> int | None:
        inline, last = _INLINE.match(line), at
        match = _COMPUTATION.match(inline[1] if inline else line)
        if not match and not self.current and at >= self.searched_to and _SIGNATURE.match(line):
            while not match and last < min(at + _LONGEST_HEAD, len(self.lines)):
                following = self.lines[last].strip()
                if not following or _INSTRUCTION.match(following) or ("(" not in line and following[0] not in "({"):
                    break
                line, last = f"{line} {following}", last + 1
                match = _COMPUTATION.match(line) if following.endswith("{") else None
            self.searched_to = last
        if not match:
            return None
        if self.current and self.current.name:
            self.module.problems.append(f"The computation that starts on line {self.current.line} has no end.")
        opened = self._open(match[2], at)
        if match[1]:
            if self.module.entry:
                raise ShardlensError(f"A second ENTRY starts on line {at}. Read one module at a time.")
            self.module.entry = opened
        if inline:
            body = inline[2].rstrip()
            closes = body.count("}") > body.count("{")
            last = self._instruction(body[:-1] if closes else body, at) or self._skip(body, at)
            if closes:
                opened.closed, self.current = True, None
        return last

    def _open(self, name: str, at: int) -> Computation:
        self.table, self.current = None, Computation(name, at)
        self.module.computations.append(self.current)
        return self.current

    def _instruction(self, line: str, at: int) -> int | None:
        """An instruction that is wrapped, stands outside any computation, or has parentheses among its operands."""
        match, last = _INSTRUCTION.match(line), at
        if not match and at >= self.searched_to and _UNFINISHED.match(line):
            while not match and last < min(at + _LONGEST_HEAD, len(self.lines)) and len(line) < 1 << 16:
                if _INSTRUCTION.match(self.lines[last]) or self.lines[last].strip() in ("", "}"):
                    break
                line, last = f"{line} {self.lines[last]}", last + 1
                match = _INSTRUCTION.match(line)
            self.searched_to = last
        if not match:
            return None
        if not self.current and not match[3] and "-" not in match[4]:
            return None  # Python, such as `x = sum(y)`.
        parts: tuple[str, str] | None = match[5], match[6]
        if match[5] is None and not (parts := _split_arguments(match[6])):
            joined, last = self._rest(f"({match[6]}", last)
            parts = _split_arguments(joined[1:])
        if not parts:
            return None
        if not self.current and self.module.header is not None and self.module.entry and self.module.entry.closed:
            return None
        self._add(match, *parts, at, self.current or self._open("", at))
        return last

    def _skip(self, line: str, at: int) -> int:
        """Prose may stand around computations, but not in them."""
        collective = _COLLECTIVE.search(without_strings(line))
        if collective and ("-" in collective[1] or self.current):
            self.module.problems.append(f"Line {at} names {collective[1]}, but cannot be read, and is left out.")
        elif self.current and (self.current.name or _UNFINISHED.match(line) or line.lstrip().startswith("%")):
            self.module.problems.append(f"Line {at} is no instruction, and is left out: {line.strip()[:40]!r}.")
        return at

    def _finish(self) -> None:
        module, end = self.module, len(self.lines)
        if self.current and self.current.name:
            module.cut_off = True
            where = f"inside the computation that starts on line {self.current.line}"
            module.problems.insert(0, f"The text is truncated: it ends on line {end}, {where}.")
        elif module.header is not None and not module.entry:
            module.cut_off = module.printed
            module.problems.insert(0, f"The module looks truncated: it ends on line {end} with no ENTRY computation.")
        elif self.current and not is_balanced(self.current.instructions[-1].attributes):
            module.problems.append(f"The text is truncated: line {self.current.instructions[-1].line} is cut short.")
