"""`explain`: one of JAX's errors in plain words, with its line, its operands and its fixes."""

import linecache
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from types import TracebackType
from typing import Any

import jax

from shardlens.api.inspection import inspect
from shardlens.model.errors import ShardlensError
from shardlens.model.known_errors import KnownError, recognise
from shardlens.model.source import Source, is_library
from shardlens.model.topology import Target
from shardlens.model.units import format_bytes
from shardlens.runtime.observe.failed_expression import FailedExpression, failed_expression, rewritten
from shardlens.runtime.observe.shards import layout_of
from shardlens.views.arrays.placement_picture import draw_placements
from shardlens.views.drawing.document import Block, Code, Paragraph, Row, Table, to_html, to_text
from shardlens.views.drawing.picture import Picture


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `sl.explain` returns. It shows with a picture in a notebook, and as plain text in a terminal."""

    cause: str | None
    """What went wrong, in words. None if the error is not a known one."""
    fixes: tuple[str, ...]
    """Lines of code, of which you choose one."""
    lesson: int | None
    """The number of the lesson that teaches it."""
    source: Source | None
    """The innermost line of your own code."""
    _above: Sequence[Block]
    _picture: Picture | None
    _below: Sequence[Block]

    def __repr__(self) -> str:
        parts = [to_text(self._above), self._picture.text if self._picture else "", self._ending]
        return "\n\n".join(filter(None, parts))

    @property
    def _ending(self) -> str:
        return to_text(self._below) + (f"\nSee lesson {self.lesson} of the workbook." if self.lesson else "")

    def _ipython_display_(self) -> None:
        from IPython.display import display

        link = f"lesson {self.lesson}"
        for file in sorted(Path().glob(f"{self.lesson or 0:02}_*.ipynb"))[:1]:
            link = f'<a href="{escape(file.name)}">{link}</a>'
        ending = to_html(self._below) + (f"<p>See {link} of the workbook.</p>" if self.lesson else "")
        display({"text/plain": to_text(self._above), "text/html": to_html(self._above)}, raw=True)
        if self._picture:
            display(self._picture)
        if self._below:
            display({"text/plain": self._ending, "text/html": ending}, raw=True)


def explain(error: BaseException | None = None, *, target: str | None = None) -> Explanation:
    """Say what one of JAX's errors means, on which line it arose, and how to fix it. By default, the last error.

    Where the operands' types can be had, it draws them, and compiles each fix to tell what that would send: for the
    CPU, or for a `target` such as "v5e". It calls none of your functions, and leaves the error as it is.
    """
    error = _last_error() if error is None else error
    if not isinstance(error, BaseException):
        raise ShardlensError(
            f"sl.explain takes an exception, not {type(error).__name__}. Call it with no argument after the error, or "
            "pass the `error` of `except Exception as error:`."
        )
    if target is not None:
        Target.parse(str(target))
    known, step = recognise(error), _users_step(error)
    source = step and Source(step.tb_frame.f_code.co_filename, step.tb_lineno)
    lead = type(error).__name__ + (f" at {source}:" if source else ":")
    said = f"{known.cause} {known.advice}" if known else "shardlens does not know this error. Read its own message."
    above: list[Block] = [Paragraph(said.strip(), lead)]
    if source and (line := linecache.getline(source.file, source.line).strip()):
        above.append(Code(line))
    if known is None:
        return Explanation(None, (), None, source, above, None, ())
    rows: list[Row] = []
    picture, compiler = None, ""
    if step and known.rewrites:
        with ExitStack() as stack:
            with suppress(ValueError):  # The mesh cannot be put aside while JAX traces.
                stack.enter_context(jax.set_mesh(None))
            if failed := failed_expression(step, error):
                picture = _draw(failed)
                rows, compiler = _tried(failed, known, target)
    fixes = tuple(row.code for row in rows) or known.fixes
    below: list[Block] = [Paragraph("Put your own names into the one that fits.", "Fixes."), *map(Code, fixes)]
    if rows:
        how = f"Each replaces the failing expression, with its mesh set. Traffic is from {compiler}."
        below = [Paragraph(how, "Fixes."), Table(("", "Result", "Sent per device"), rows)]
    return Explanation(known.cause, fixes, known.lesson, source, above, picture, below)


def _last_error() -> BaseException:
    """The error that the user's code is handling, or else the last one that was shown."""
    current = sys.exception()
    if current and current.__traceback__ and not is_library(current.__traceback__.tb_frame.f_code.co_filename):
        return current
    if (last := getattr(sys, "last_value", None)) is None:
        raise ShardlensError("No error has been shown yet. If you caught one, pass it: sl.explain(error).")
    return last


def _users_step(error: BaseException) -> TracebackType | None:
    found, step = None, error.__traceback__
    while step:
        found, step = found if is_library(step.tb_frame.f_code.co_filename) else step, step.tb_next
    return found


def _draw(failed: FailedExpression) -> Picture | None:
    def placed(shaped: Any) -> Any:
        mesh = shaped.sharding and failed.real_mesh
        return shaped.update(sharding=jax.NamedSharding(mesh, shaped.sharding.spec)) if mesh else shaped

    with suppress(ShardlensError):  # The mesh is too large to draw.
        names = list(failed.shapes)[:4]
        return draw_placements({failed.sources[name]: layout_of(placed(failed.shapes[name])) for name in names})
    return None


def _tried(failed: FailedExpression, known: KnownError, target: str | None) -> tuple[list[Row], str]:
    """The fixes that compile, the cheapest of each kind first, and the compiler that was asked."""
    rows: list[Row] = []
    compiler, refusal = "", None
    for kind, codes in rewritten(failed, known.rewrites).items():
        reports: list[tuple[Any, str, Any]] = []
        for code, result in codes:
            try:
                reports.append((inspect(failed.function(code), *failed.shapes.values(), target=target), code, result))
            except Exception as error:
                refusal = error
        reports.sort(key=lambda each: each[0].sent_bytes or 0)
        for report, code, result in reports[: 2 if kind == "reshard" else None]:
            kinds = "; ".join(dict.fromkeys(f"{c.kind} over {', '.join(c.axes or '?')}" for c in report.collectives))
            sends = f"{format_bytes(report.sent_bytes)}: {kinds}" if kinds else "nothing"
            sends += " yet: the sum is left for later (lesson 8)" * (kind == "unreduced" and not kinds)
            rows.append(Row((str(len(rows) + 1), str(result), sends), failed.as_written(code)))
            compiler = report.compiler
    if target and not rows and isinstance(refusal, ShardlensError):  # Such as a target of another size than the mesh.
        raise refusal
    return rows, compiler
