"""The sentence that sums up a program's traffic, in tables and pictures alike."""

from shardlens.model.report.program import ProgramSummary
from shardlens.model.report.traffic import is_uneven, sent_by, total
from shardlens.model.units import format_bytes, plural


def sender(program: ProgramSummary) -> str:
    """Whom a total is about."""
    return "the busiest device" if is_uneven(program.collectives, program.devices) else "each device"


def uneven_note(program: ProgramSummary) -> list[str]:
    """Why the parts may add up to more than the total."""
    parts = total(c.total_sent_bytes for c in program.collectives)
    said = "A permute leaves some devices out, so no device sends all of these."
    return [] if parts == sent_by(program.collectives) else [said]


def _slow_share(program: ProgramSummary) -> str:
    """A sentence, after a space, on what leaves a slice or a node. Empty if there is only one."""
    if program.domains is None:
        return ""
    word, link = program.domains.word, program.domains.slow_link
    crossing = [c for c in program.collectives if c.is_between_domains]
    if not crossing:
        return f" None of it is known to leave its {word}." if program.incomplete else f" None of it leaves its {word}."
    sent = sent_by(crossing)
    amount = "an unknown amount" if sent is None else format_bytes(sent)
    return f" Collectives that cross {link}, between {word}s, account for {amount}."


def traffic_summary(program: ProgramSummary) -> str:
    collectives = program.collectives
    if not collectives and program.incomplete:
        return "No collective could be read, but the text was not all understood: its traffic is unknown."
    if not collectives:
        return "No collectives." if program.partitioned else "No collectives yet."
    known = [c for c in collectives if c.total_sent_bytes is not None]
    sent = sent_by(known)
    if len(known) == len(collectives):
        sends = f"{format_bytes(sent)} per call"
        if any(c.branch for c in collectives):
            sends = f"at most {sends}"
    elif sent:
        sends = f"{format_bytes(sent)} per call, and an unknown amount in {len(collectives) - len(known)} of them"
    else:
        sends = "an unknown amount"
    summary = f"{plural(len(collectives), 'collective')}. {sender(program).capitalize()} sends {sends}."
    summary += _slow_share(program)
    return f"{summary} There may be more: the text was not all understood." if program.incomplete else summary


def doubts(program: ProgramSummary) -> list[str]:
    """Why the program may send more than is listed. Each follows a name for it."""
    found = []
    if not program.partitioned:
        found.append("is not partitioned yet, so the compiler may add more")
    if program.incomplete:
        found.append("is incomplete: its text was damaged or not understood, so it may send more")
    if program.kernels:
        found.append(f"has a custom kernel ({', '.join(program.kernels)}) that may send data, which cannot be counted")
    if sent_by(program.collectives) is None:
        found.append("sends an unknown amount")
    return found
