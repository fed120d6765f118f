"""Trim the traceback of an error of ours to the user's own lines."""

import sys
import traceback
from functools import cache
from pathlib import Path
from types import TracebackType

from shardlens.model.source import Source, is_library
from shardlens.model.units import printable

_PACKAGE = Path(__file__).parents[1]
_MOST_FRAMES = 8


def _trimmed(trace: TracebackType | None) -> TracebackType | None:
    """All that led up to the call of shardlens, and then only the user's code that it called back."""
    steps, entered = [], False
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if Path(file).is_relative_to(_PACKAGE):
            entered = True
        elif not (entered and is_library(file)):
            steps.append(trace)
        trace = trace.tb_next
    for step in reversed(steps):
        trace = TracebackType(trace, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return trace


def _chain(error: BaseException | None) -> list[BaseException]:
    """The error and what led to it, latest first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return chain


def notebook_lines(error: BaseException) -> list[str]:
    """What IPython shows. An earlier error is told too if it arose in the user's code."""
    lines: list[str] = []
    for each in reversed(_chain(error)):
        frames = [f for f in traceback.extract_tb(_trimmed(each.__traceback__)) if not is_library(f.filename)]
        if not frames and each is not error:
            continue
        for frame in frames[-_MOST_FRAMES:]:
            inside = "" if frame.name.startswith(("<module", "<cell")) else f", in {frame.name}"
            lines.append(printable(f"At {Source(frame.filename, frame.lineno or 0)}{inside}:"))
            if frame.line:
                lines.append(printable(f"    {frame.line}"))
        told = "\n".join([str(each), *getattr(each, "__notes__", ())])
        lines.append(f"\x1b[31m{type(each).__name__}\x1b[0m: " + "\n".join(map(printable, told.split("\n"))))
    return lines


@cache
def trim_when_uncaught(kind: type[BaseException]) -> None:
    """Hand an uncaught error of this kind to Python's hook without our frames. `python -X dev` keeps them."""
    previous = sys.excepthook

    def hook(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, kind) and not sys.flags.dev_mode:
            for each in _chain(error):
                each.__traceback__ = _trimmed(each.__traceback__)
            trace = error.__traceback__
        previous(cls, error, trace)

    sys.excepthook = hook
