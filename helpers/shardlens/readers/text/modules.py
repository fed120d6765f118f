"""Find the modules among prose, and choose one. What is cut away leaves blank lines, so that line numbers stay true."""

import re
import sys
import warnings
from typing import NamedTuple

from shardlens.model.errors import ShardlensError, ShardlensWarning
from shardlens.model.units import first_few
from shardlens.readers.text import lines
from shardlens.readers.text.pasted import unwrap

Span = tuple[int, int]

_HEADER_WORD = re.compile("odule")
_HEADERS = [
    ("hlo", len("HloM"), re.compile(lines.HLO_HEADER, re.MULTILINE)),
    *(("mlir", len(start), re.compile(lines.MLIR_HEADER)) for start in ('"builtin.m', "builtin.m", "m")),
]
"""One word is quick to search for. Each header starts so many characters before it."""
_HLO_CODE = lines.at_line_start(lines.HLO_INSTRUCTION)
_HLO_COMPUTATION = lines.at_line_start(lines.HLO_COMPUTATION)
_HLO_PART = lines.at_line_start(lines.HLO_INSTRUCTION, lines.HLO_COMPUTATION, lines.HLO_TABLE, r"\}|ROOT |%[\w.\-]+ = ")
_HLO_CONTINUED = lines.at_line_start(r",|[a-z_]++=|[a-z\-]++\(")
_HLO_CLOSE = re.compile(r'\}(?:[ \t]*+, *+execution_thread="[^"\n]*+")?[ \t]*+(?://[^\n]*+)?(?=\n|\Z)')
_LINE_BEFORE_BRACE = re.compile(r"\n[ \t]*+(?=\})")
_BLANK = re.compile(r"(?:\s++|//[^\n]*+)*+")
_MLIR_CODE = lines.at_line_start(lines.MLIR_OPERATION)
_MLIR_ALIAS = lines.at_line_start(lines.MLIR_ALIAS)
_MLIR_PART = lines.at_line_start(
    lines.MLIR_OPERATION, lines.MLIR_ALIAS, r"\}|(?:cond|do) \{|reducer\(|\{-#|(?:\w++\.)?return[ \t]*+(?:$|loc)"
)
_MLIR_CONTINUED = lines.at_line_start(r"[:,<({\[]|->|loc\(|\w++ ?=|tensor<|%\w|attributes ")
_STRING_OR_COMMENT = re.compile(rf"{lines.STRING}|//.*")
_BRACE = re.compile(rf'(?:[^"{{}}/]++|{lines.STRING}|//[^\n]*+|["/])*+([{{}}]|\Z)')
_PARENTHESIS = re.compile(rf"{lines.STRING}|([()])")
_LOCATION_ALIAS = lines.at_line_start(r"#[\w$.\-]++[ \t]*+=[ \t]*+loc\(")
_LONG_STRING_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+"|")*+([{}]|\Z)')
_GROUPS = re.compile(r"(?:replica_groups|source_target_pairs|out_sharding) ?=")
_STRAY = re.compile(rf"(?<!:)//.*|({_GROUPS.pattern})")
_COLLECTIVE = re.compile(r"(?:all|collective|reduce)[\-_](?:reduce|gather|to|permute|scatter|broadcast)[\w\-]*+\"?\(")
_MOST_QUOTATIONS = 20
_EDGE = 4096


class Found(NamedTuple):
    language: str
    spans: list[Span]
    start: int
    """Of the header."""


def find_module(text: str, what: str) -> tuple[str, str, list[str]]:
    """Give the language and the text of the module or fragment that matters, and the warnings about the rest."""
    text = unwrap(text)
    found = _with_headers(text) or _fragment(text)
    if not found:
        if "BufferAssignment:" in text[:_EDGE] or "cumulative_size;" in text[:_EDGE]:
            raise ShardlensError(
                f"{what} is a dump's account of a module's memory, without the module, which has the lines. Give the "
                "whole folder that --xla_dump_to filled."
            )
        start = f" It starts {text.strip()[:40]!r}." if text.strip() else ""
        raise ShardlensError(
            f"{what} {'holds no HLO or MLIR' if start else 'is empty'}.{start} Give the text of "
            "jax.jit(f).lower(*args).compile().as_text(), a file or a dump folder that has it, a trace, or "
            "XLA's RESOURCE_EXHAUSTED error."
        )
    chosen = found[0] if len(found) == 1 else max(found, key=lambda module: _merit(text, module))
    doubts = [doubt for doubt in (_other_modules(text, found, chosen), _stray_collective(text, found)) if doubt]
    for doubt in doubts:
        warnings.warn(doubt, ShardlensWarning, stacklevel=2)
    return chosen.language, _only(text, chosen.spans), doubts


def has_header(text: str) -> bool:
    """Whether a module starts anywhere in the text, with or without a prefix on its lines."""
    return _next_header(text, 0) is not None


def _gaps(text: str, spans: list[Span]) -> list[Span]:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _only(text: str, spans: list[Span]) -> str:
    """Blank all but these spans."""
    gaps = _gaps(text, spans)
    if not any(text[start:stop].strip() for start, stop in gaps):
        return text
    parts = ("\n" * text.count("\n", *gap) + text[start:stop] for gap, (start, stop) in zip(gaps, spans, strict=False))
    return "".join([*parts, "\n"])


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end


def _next_header(text: str, position: int) -> tuple[str, int] | None:
    for word in _HEADER_WORD.finditer(text, position):
        for language, back, header in _HEADERS:
            start = word.start() - back
            if start >= position and header.match(text, start):
                lead = text[max(start - 400, 0) : start].rpartition("\n")[2]
                in_code = lines.CODE.search(lead) or lead.lstrip().startswith("//")
                if not in_code and not re.search(r"[\w.]\Z", lead):
                    return language, start
    return None


def _with_headers(text: str) -> list[Found]:
    """Find the modules that start with a header."""
    found: list[Found] = []
    header, done = _next_header(text, 0), 0
    while header:
        language, start = header
        if language == "hlo":
            body = _line_end(text, start)
            if text[start:body].rstrip().endswith("{") and "ENTRY" not in text[start:body]:
                body = _past_closing(_LONG_STRING_BRACE, text, text.rindex("{", start, body)) or len(text)
            header = _next_header(text, body)
            spans = _hlo_spans(text, start, body, text.rfind("\n", 0, header[1]) + 1 if header else len(text))
        else:
            spans = _mlir_spans(text, start, done)
            header = _next_header(text, spans[-1][1])
        if spans:
            found.append(Found(language, spans, start))
            done = spans[-1][1]
    return found


def _past_closing(brackets: re.Pattern[str], text: str, start: int, stop: int = sys.maxsize) -> int | None:
    """The offset after the bracket that closes the first one from `start`. The pattern's group finds brackets."""
    depth = 0
    for match in brackets.finditer(text, start, stop):
        if match[1]:
            depth += 1 if match[1] in "({" else -1
            if depth <= 0:
                return match.end()
    return None


def _past_blank(text: str, start: int, stop: int) -> int:
    return _BLANK.match(text, start, stop).end()  # type: ignore[union-attr]


def _hlo_spans(text: str, start: int, body: int, stop: int) -> list[Span]:
    """Find an HLO module, which runs to the end of its entry computation and of any that follow it directly."""
    entry = re.compile(r"ENTRY[ \t]++%?[\w.\-]++\s*+[({]").search(text, max(start, text.rfind("\n", 0, body)), stop)
    if entry is None:
        parts = _part_spans(text, body + 1, stop, "hlo")
        named_alone = not text[:start].strip() and not text[body:].strip()
        return [(start, body), *parts] if parts or named_alone or "=" in text[start:body] else []
    end = _computation_end(text, entry.start(), stop)
    while (following := _past_blank(text, end, stop)) < stop:
        # If instructions after a closing brace have one of their own, the first was out of place.
        closes_later = _HLO_CODE.match(text, following, stop) and _LINE_BEFORE_BRACE.search(text, following, stop)
        if not (closes_later or _HLO_COMPUTATION.match(text, following, stop)):
            break
        end = _computation_end(text, following, stop)
    return [(start, end)]


def _computation_end(text: str, start: int, stop: int) -> int:
    """Find the first brace that is alone on its line, and leaves none open or has no code after it. Else `stop`."""
    depth, counted = 0, start
    for brace in _LINE_BEFORE_BRACE.finditer(text, start, stop):
        if close := _HLO_CLOSE.match(text, brace.end(), stop):
            depth += text.count("{", counted, close.end()) - text.count("}", counted, close.end())
            counted, following = close.end(), _past_blank(text, close.end(), stop)
            if depth <= 0 or not any(code.match(text, following, stop) for code in (_HLO_PART, _HLO_CONTINUED)):
                return counted
    return stop


def _mlir_spans(text: str, start: int, earliest: int) -> list[Span]:
    """Find an MLIR module, with the aliases before and after it."""
    end: int | None = start
    while end is not None:  # Attributes come in braces too, before the body or after it.
        opening = text.find("{", end)
        is_body = not re.search(r"(?:attributes|<)\s*\Z", text[max(end, opening - 40) : opening])
        end = _past_closing(_BRACE, text, opening) if opening >= 0 else None
        if is_body:
            break
    if end is None:
        return [*_aliases_before(text, start, earliest), (start, len(text))]
    if text[start] == '"' and re.compile(r"\s*+\)").match(text, end):
        end = _line_end(text, text.index(")", end))
    elif place := re.compile(r"\s*+loc\(").match(text, end):
        stop = _line_end(text, place.end())
        end = _past_closing(_PARENTHESIS, text, place.end() - 1, stop) or stop
    spans = [*_aliases_before(text, start, earliest), (start, end)]
    defined = {text[a:b].split("=")[0].strip() for a, b in spans[:-1]}
    has_locations = text.find("loc(#", start, end) >= 0
    while (following := _past_blank(text, end, len(text))) < len(text):
        stop = _line_end(text, following)
        name = text[following:stop].split("=")[0].strip()
        if text.startswith("{-#", following):
            stop = text.find("#-}", following) + 3 if "#-}" in text[following:] else len(text)
        elif not (has_locations and _MLIR_ALIAS.match(text, following)) or name in defined:
            break
        defined.add(name)
        end = stop
    last = text.rfind("\n", 0, end) + 1
    if last > start and (alias := _LOCATION_ALIAS.match(text, last, end)):
        # What follows is left out, such as the end of the string that holds the module.
        end = _past_closing(_PARENTHESIS, text, alias.end() - 1, end) or end
    return [*spans[:-1], (start, end)]


def _aliases_before(text: str, start: int, earliest: int) -> list[Span]:
    spans = []
    stop = text.rfind("\n", earliest, start)
    while stop > earliest:
        begin = max(text.rfind("\n", earliest, stop) + 1, earliest)
        line = text[begin:stop]
        alias = re.search(lines.MLIR_ALIAS, line[:800])
        if alias:
            spans.append((begin + alias.start(), stop))
        if not _MLIR_ALIAS.match(line) and line.strip() and not line.lstrip().startswith("//"):
            break
        stop = begin - 1
    return spans[::-1]


def _fragment(text: str) -> list[Found]:
    """Find the lines of code in a text that has no header."""
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    hlo, mlir = (sum(1 for start in starts if code.match(text, start)) for code in (_HLO_CODE, _MLIR_CODE))
    if not (hlo or mlir):
        entry = re.search(r"ENTRY[ \t]++%?[\w.\-]++\s*+[({]", text)
        return [Found("hlo", [(entry.start(), len(text))], 0)] if entry else []
    language = "hlo" if hlo >= mlir else "mlir"
    return [Found(language, _part_spans(text, 0, len(text), language), 0)]


def _part_spans(text: str, start: int, stop: int, language: str) -> list[Span]:
    """The lines that start as code does, and those that continue them or lie inside their brackets."""
    part, continued = (_HLO_PART, _HLO_CONTINUED) if language == "hlo" else (_MLIR_PART, _MLIR_CONTINUED)
    spans: list[Span] = []
    after_code = unfinished = False
    depth = 0
    while start < stop:
        end = min(_line_end(text, start), stop)
        code = _STRING_OR_COMMENT.sub(lambda match: '""' if match[0].startswith('"') else "", text[start:end]).rstrip()
        if not code and (depth or text[start:end].strip()):
            pass  # A comment, or a blank line in a block, interrupts nothing.
        elif code and (depth or unfinished or part.match(text, start) or (after_code and continued.match(code))):
            joins = spans and (after_code or not text[spans[-1][1] : start].strip())
            spans[-1:] = [(spans[-1][0], end)] if joins else [*spans[-1:], (start, end)]
            for bracket in re.findall(r"[(){}\[\]]", code):
                depth = depth + 1 if bracket in "({[" else max(depth - 1, 0)
            after_code, unfinished = True, code.endswith((",", "=", ":", "->", "<"))
        else:
            after_code = unfinished = False
        start = end + 1
    return spans


def _merit(text: str, module: Found) -> tuple[bool, bool, int, int]:
    """Rank a module. Of those with collectives, a compiled one comes first, then the one with most, then the last."""
    collectives = sum(len(_GROUPS.findall(text, *span)) for span in module.spans)
    compiled = "is_scheduled=true" in text[module.start : _line_end(text, module.start)]
    return bool(collectives), compiled, collectives, module.start


def _other_modules(text: str, found: list[Found], chosen: Found) -> str | None:
    def body(module: Found) -> list[str]:
        return [text[start:stop].strip() for start, stop in module.spans]

    kept = body(chosen) if len(found) > 1 else []
    others = [module for module in found if module is not chosen and body(module) != kept]
    if not others:
        return None
    where = first_few([str(_line(text, module.start)) for module in others[:9]], 8)
    return (
        f"The text holds {len(found):,} modules, and only the one on line {_line(text, chosen.start)} was read. "
        f"To read another (line {where}), give it alone."
    )


def _stray_collective(text: str, found: list[Found]) -> str | None:
    """Word a warning about a collective outside the modules, unless it is quoted from them."""
    spans = [span for module in found for span in module.spans]
    strays = (match for gap in _gaps(text, spans) for match in _STRAY.finditer(text, *gap) if match[1])
    for seen, groups in enumerate(strays):
        line = text[text.rfind("\n", 0, groups.start()) + 1 : _line_end(text, groups.end())]
        operation = _COLLECTIVE.search(line)
        quoted = line[operation.start() if operation else line.index(groups[0]) :][:60].rstrip(" .`")
        if seen > _MOST_QUOTATIONS or not any(text.find(quoted, *span) >= 0 for span in spans):
            return (
                f"Line {_line(text, groups.start())} looks like a collective, but is no whole part of the program and "
                "is left out. If it belongs there, save or paste the text again."
            )
    return None
