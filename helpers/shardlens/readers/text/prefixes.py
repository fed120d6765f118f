"""Take off what a logger, a mail program or an editor put before every line."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby

from shardlens.model.errors import ShardlensError
from shardlens.readers.text import lines
from shardlens.readers.text.escaped import decode
from shardlens.readers.text.lines import CODE, LONGEST_PREFIX, STARTS_AS_CODE, may_be_prefix, sample

_HEADER = lines.at_line_start(lines.HLO_HEADER, lines.MLIR_HEADER)
_REST_OF_STRING = {quote: re.compile(rf"((?:[^{quote}\\]++|\\.)*+){quote}") for quote in "\"'"}


def template(prefix: str) -> str:
    """A pattern for `prefix` with other numbers and other padding."""
    parts = re.findall(r"\s++|\w++|.", prefix.strip())
    patterns = [
        r"\d++" if part.isdecimal() else r"\w*?\d\w*+" if re.search(r"\d", part) else re.escape(part.strip())
        for part in parts
    ]
    return r"[ \t]*+".join(filter(None, patterns))


def strip_prefixes(text: str) -> str:
    """Learn what stands before the code on the lines that are easy to tell, and take it off every line."""
    plain, prefixed = 0, Counter[str]()
    for line in sample(text):
        if STARTS_AS_CODE.match(line):
            plain += 1
        elif "=" in line or "odule" in line or "@" in line:
            code = CODE.search(line)
            if code and code.start() <= LONGEST_PREFIX and may_be_prefix(line[: code.start()]):
                prefixed[template(line[: code.start()])] += 1
    # Where most lines are plain, a lone prefix is prose that quotes a line, or a comment.
    templates = [t for t, n in prefixed.most_common(8) if not plain or (n > plain and not t.startswith(("//", "/[")))]
    if not templates:
        return text
    prefix = re.compile(rf"(?m)^[ \t]*+({'|'.join(sorted(templates, key=len, reverse=True))}) ?(.*)")
    if sum(1 for match in prefix.finditer(text) if _HEADER.match(match[2])) > 1:
        text = _one_process(text, prefix)
    return prefix.sub(without_prefix, text)


def without_prefix(line: re.Match[str]) -> str:
    """Give the rest of a line. A prefix that ends in a quote mark opens a string, as in a log of JSON records."""
    prefix, rest = line.groups()
    quote = prefix[-1]
    if quote not in _REST_OF_STRING or prefix.count(quote) % 2 == 0:
        return rest
    string = _REST_OF_STRING[quote].match(rest)
    if string and (prefix != quote or not rest[string.end() :].strip(",]) ")):
        return decode(string[1]).removesuffix("\n")
    return rest.rstrip().removesuffix(",").removesuffix(quote)


def find_writer(records: list[re.Match[str]], starts: list[re.Match[str]]) -> Callable[[re.Match[str]], str] | None:
    """If several processes wrote these prefixed lines at once, give a function that names a line's process.

    A number in the prefix names the process if its values take turns, and each comes with one of the `starts`.
    """

    def number(place: int, line: re.Match[str]) -> str:
        return "".join(re.findall(r"\d+", line[1])[place : place + 1])

    for place in range(len(re.findall(r"\d+", starts[0][1])) if len(starts) > 1 else 0):
        writer = partial(number, place)
        writers = list(map(writer, records))
        if set(writers) == set(map(writer, starts)) and sum(1 for _ in groupby(writers)) > len(starts):
            return writer
    return None


def _one_process(text: str, prefix: re.Pattern[str]) -> str:
    """Where several processes wrote the same module at once, blank the lines of all but the first."""
    code = [match for match in prefix.finditer(text) if STARTS_AS_CODE.match(match[2])]
    headers = [match for match in code if _HEADER.match(match[2])]
    writer = find_writer(code, headers)
    if writer is None:
        return text
    written, kept = defaultdict(list), writer(headers[0])
    for match in code:
        written[writer(match)].append(match[2].strip())
    if other := next((match for match in headers if written[writer(match)] != written[kept]), None):
        line = text.count("\n", 0, other.start()) + 1
        raise ShardlensError(
            f"The lines of several processes are mixed, and the module that starts on line {line} differs from the "
            "first. Keep the lines of one process, as grep does, and read those."
        )
    return prefix.sub(lambda match: match[0] if writer(match) == kept else "", text)
