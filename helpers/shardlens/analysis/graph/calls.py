"""Which collectives run, in what order and how often: a walk from the entry through calls, loops and branches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from shardlens.analysis.graph.dataflow import Dataflow
from shardlens.analysis.graph.trip_counts import trip_count
from shardlens.model.errors import ShardlensError
from shardlens.model.hlo.graph import Computation, Graph, Instruction
from shardlens.model.hlo.operations import COLLECTIVES
from shardlens.model.limits import MAX_NESTING, MAX_REPEATS
from shardlens.model.report.program import EnclosingLoop

_STARTS = COLLECTIVES | {f"{kind}-start" for kind in COLLECTIVES}
_MOST_RUNS = 1 << 128


@dataclass(frozen=True)
class CollectiveCall:
    """A collective instruction, as one chain of calls reaches it."""

    instruction: Instruction
    callers: tuple[Instruction, ...]
    """Outermost first."""
    count: int | None
    loops: tuple[EnclosingLoop, ...]
    branch: str | None


def times(a: int | None, b: int | None) -> int | None:
    """Multiply two counts, of which None is unknown."""
    if a == 0 or b == 0:
        return 0
    return None if a is None or b is None or a * b > _MOST_RUNS else a * b


class CallGraph:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, Dataflow()
        self.trips = cache(partial(trip_count, flow=self.flow))
        """How many iterations a loop runs; None if unknown."""
        self._steps: dict[Computation, list[Instruction]] = {}
        """The instructions that are or hold collectives."""
        self._sites: dict[Computation, int] = {}
        self._depths: dict[Computation, int] = {}
        for computation in graph.computations:
            self._survey(computation, ())
        uncalled = [computation for computation in graph.computations if not computation.callers]
        self.roots: dict[Computation, int | None] = dict.fromkeys(uncalled, None if graph.cut_off else 1)
        """Where running starts, and how often."""
        last = graph.computations[-1] if graph.computations else None
        entry = graph.entry or (last if graph.header is not None and last and last.name else None)
        if entry and not graph.cut_off and not graph.problems:
            self.roots = {entry: 1}
        elif graph.entry:  # Damage may have hidden the calls to the others.
            self.roots = dict.fromkeys((c for c in uncalled if self._sites[c]), None) | {graph.entry: 1}
        written = sum(instruction.opcode in _STARTS for steps in self._steps.values() for instruction in steps)
        if sum(self._sites[root] for root in self.roots) > written + MAX_REPEATS:
            raise ShardlensError(
                f"The module's calls repeat its collectives more than {MAX_REPEATS:,} times, the limit."
            )

    def _survey(self, computation: Computation, callers: tuple[Computation, ...]) -> None:
        if computation in callers:
            raise ShardlensError(f"The computation on line {computation.line} calls itself, which HLO cannot do.")
        if computation not in self._depths and len(callers) <= MAX_NESTING:
            steps, sites, depth = [], 0, 0
            for instruction in computation.steps:
                if instruction.callees:
                    inside = 0
                    for callee in instruction.callees:
                        if callee not in self._depths:
                            self._survey(callee, (*callers, computation))
                        depth, inside = max(depth, self._depths[callee] + 1), inside + self._sites[callee]
                    if inside:
                        steps.append(instruction)
                        sites += inside
                elif instruction.opcode in _STARTS:
                    steps.append(instruction)
                    sites += 1
            self._steps[computation], self._sites[computation], self._depths[computation] = steps, sites, depth
        if self._depths.get(computation, 0) + len(callers) > MAX_NESTING:
            raise ShardlensError(
                f"Calls and loops nest more than {MAX_NESTING} deep, the limit, at line {computation.line}."
            )

    def runs(self, caller: Instruction, position: int) -> int | None:
        """How often `caller` runs its callee at this position, each time that it runs itself."""
        if caller.opcode != "while":
            return None if caller.opcode == "scan" else 1
        trips = self.trips(caller)
        return trips if position or trips is None else trips + 1

    def sites(self) -> Iterator[CollectiveCall]:
        for root, count in self.roots.items():
            yield from self._walk(root, (), count, (), None)

    def _walk(
        self,
        computation: Computation,
        callers: tuple[Instruction, ...],
        count: int | None,
        loops: tuple[EnclosingLoop, ...],
        branch: str | None,
    ) -> Iterator[CollectiveCall]:
        for instruction in self._steps[computation]:
            if not instruction.callees:
                yield CollectiveCall(instruction, callers, count, loops, branch)
            for position, callee in enumerate(instruction.callees):
                inner_loops, inner_branch = loops, branch
                if instruction.opcode == "while":
                    name = "/".join(i.name for i in (*callers, instruction) if i is instruction or i.opcode == "call")
                    inner_loops += (EnclosingLoop(name, self.trips(instruction)),)
                elif instruction.opcode == "conditional":
                    inner_branch = _branch(instruction, position, branch)
                runs = times(count, self.runs(instruction, position))
                yield from self._walk(callee, (*callers, instruction), runs, inner_loops, inner_branch)


def _branch(conditional: Instruction, position: int, outer: str | None) -> str:
    # As in lax.switch, the branch for False is number 0.
    number = 1 - position if conditional.word("true_computation") else position
    name = f"branch {number} of {conditional.name}"
    return f"{name}, in {outer}" if outer else name
