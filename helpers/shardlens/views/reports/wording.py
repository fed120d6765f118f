"""How a report's tables write axes, types and the place that traffic comes from."""

from collections.abc import Callable, Sequence

from shardlens.model.report.sites import Site
from shardlens.model.source import Source
from shardlens.model.units import plural

CodeAt = Callable[[Source], str]
"""The text of a line of the user's code; empty where it may not be quoted."""


def axes_text(axes: tuple[str, ...] | None) -> str:
    return "unknown" if axes is None else ",".join(axes) or "none"


def kind_text(kind: str, axes: tuple[str, ...] | None) -> str:
    return f"{kind} over {axes_text(axes)}" if axes else kind


def types_text(types: Sequence[str]) -> str:
    if len(set(types)) > 1:
        return plural(len(types), "array")
    return "unknown" if not types else types[0] if len(types) == 1 else f"{len(types)} × {types[0]}"


def context(site: Site) -> str:
    """What tells this use of a line from others: "in attention, called from model.py:14". Empty if nothing does."""
    parts = [f"in {site.scope}"] if site.scope else []
    if site.callers:
        parts.append("called from " + ", from ".join(map(str, site.callers[:3])))
    return ", ".join(parts)


def context_sentences(site: Site, code: CodeAt = lambda source: "") -> list[str]:
    """`context` as a sentence, if there is any, which ends in the caller's code."""
    text = context(site)
    if not text:
        return []
    call = code(site.callers[0]) if len(site.callers) == 1 else ""
    return [text[0].upper() + text[1:] + (f": {call}" if call else ".")]
