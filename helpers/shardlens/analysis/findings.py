"""Traffic that looks wasted."""

from shardlens.model.program import Finding, Program


def find(program: Program) -> tuple[Finding, ...]:
    return ()
