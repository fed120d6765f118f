"""What surrounds one array of a collective: the facts from which reasons and findings are drawn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flow:
    primitive: str = ""
