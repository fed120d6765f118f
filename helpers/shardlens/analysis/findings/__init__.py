"""Traffic that looks wasted. docs/findings.md states the rules."""

from collections.abc import Sequence
from functools import cache

from shardlens.analysis.findings import gathers, repeats, sums, unsplit
from shardlens.analysis.findings.parts import Part, Waste
from shardlens.analysis.traffic.program_summary import Analysis
from shardlens.model.report.program import Finding, ProgramSummary
from shardlens.model.units import format_bytes

SMALLEST_WASTE = 512
"""In bytes, sent by one device over one call."""
SMALLEST_SHARE_OF_INPUTS = 0.02

RULES = (
    ("unsplit-random-bits", unsplit.threefry_bits, "work"),
    ("unsplit-random-bits", unsplit.first_key, "waiting"),
    ("loop-waits-for-all", unsplit.exit_test, "waiting"),
    ("routes-by-global-sort", unsplit.global_sort, "bytes"),
    ("gather-then-slice", gathers.then_sliced, "bytes"),
    ("sums-equal-copies", sums.equal_copies, "bytes"),
    ("repeated-in-loop", repeats.in_loop, "bytes"),
    ("gather-then-reduce", gathers.then_reduced, "bytes"),
    ("rebuilds-whole", gathers.for_opaque_call, "work"),
    ("rebuilds-whole", gathers.rebuilds_whole, "bytes"),
    ("gathered-again", repeats.gathered_again, "bytes"),
    ("padded-halo", gathers.padded_halo, "bytes"),
    ("reduce-then-slice", sums.then_sliced, "bytes"),
)
"""Each rule's name, the function that judges one array, and what the waste costs."""


def find(program: ProgramSummary, analysis: Analysis) -> tuple[Finding, ...]:
    """At most one finding for each collective, by the first rule that fits."""
    large = max(SMALLEST_WASTE, SMALLEST_SHARE_OF_INPUTS * (program.input_bytes or 0))
    # Where every device also repeats the work, the arguments' size is no measure. A wait matters at any size.
    floors = {"bytes": large, "work": SMALLEST_WASTE, "waiting": 0}
    once, findings = cache(lambda question: question(analysis)), []
    for collective, payloads in zip(program.collectives, analysis.payloads, strict=True):
        # A loop of unknown length is taken to run twice, the least for which one writes a loop.
        runs = 2 if collective.count is None else collective.count
        sent = (collective.sent_bytes or 0) * runs
        if not (sent and collective.operand_bytes and collective.result_bytes):
            continue
        arrays = zip(collective.operands, payloads, strict=True)
        parts = [Part(program, collective, o, o.cause, payload, once) for o, payload in arrays if o.bytes and o.cause]
        parts.sort(key=lambda part: (-part.result_bytes, part.operand.source.line if part.operand.source else 0))
        for rule, judge, costs in RULES:
            if sent < floors[costs]:
                continue
            wastes = [(part, waste) for part in parts if (waste := judge(part)) and waste.share]
            each_run = sum(part.portion(collective.sent_bytes) * waste.share for part, waste in wastes)
            if wastes and each_run * runs >= floors[costs]:
                findings.append(_finding(rule, wastes, each_run, names_bytes=costs != "waiting"))
                break
    return tuple(findings)


def _finding(rule: str, wastes: Sequence[tuple[Part, Waste]], each_run: float, *, names_bytes: bool) -> Finding:
    """The largest of the wasted arrays gives the story and the fix, and all of them give its sizes."""
    collective, first = wastes[0][0].collective, wastes[0][1]
    whole = sum(part.result_bytes for part, _ in wastes)
    kept = sum(part.result_bytes * (waste.kept or part.usage.kept or 0) for part, waste in wastes)
    story = first.story.replace("$whole", format_bytes(whole)).replace("$kept", format_bytes(round(kept)))
    wasted = None if collective.count is None else round(each_run * collective.count)
    amount = f"{format_bytes(each_run)} each time" if wasted is None else f"{format_bytes(wasted)} per call"
    needless = f" Each device sends {amount} needlessly." if names_bytes else ""
    fix = first.fix.value if first.fix else ""
    return Finding(rule, f"{story}{needless} {fix}".strip(), collective, wasted, fix, story)
