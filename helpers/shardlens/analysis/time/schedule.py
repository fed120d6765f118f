"""Play the compiler's schedule on one chip, to see how long it takes and when the chip waits for its links."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardlens.analysis.time.operation_time import Busy, Timer
from shardlens.analysis.traffic.transfers import Transfer
from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.report.cost import Schedule, TimeSpan


class Send(NamedTuple):
    """One of the program's collectives, with its time when it has its links to itself."""

    number: int
    transfer: Transfer
    seconds: float
    links: int


class _Flight(NamedTuple):
    collective: Instruction
    links: int
    start: float
    end: float
    behind: "_Flight | None"
    """What held its links until it could start."""


@dataclass
class Played:
    """One run of a computation, with all that it calls."""

    seconds: float = 0
    memory: float = 0
    to_host: float = 0
    from_host: float = 0
    linked: float = 0
    """While any link is busy."""
    links: int = 0
    waits: dict[Instruction, float] = field(default_factory=lambda: defaultdict(float))
    """For each collective instruction."""
    work: dict[tuple[Instruction, str], float] = field(default_factory=lambda: defaultdict(float))
    """The rest of `seconds`: for each instruction, with what bounds it."""
    spans: list[TimeSpan] = field(default_factory=list)


def issuer(transfer: Transfer) -> Instruction:
    """The instruction of the schedule that sets a transfer going: the collective, or what wraps it."""
    site = transfer.site
    return next((c for c in site.callers if c.opcode == "fusion" or c.opcode.endswith("-start")), site.instruction)


def awaiter(transfer: Transfer) -> Instruction | None:
    """The fusion that waits for a transfer that the TPU compiler has spread over several."""
    start = issuer(transfer)
    end = transfer.outputs[0].instruction if transfer.outputs else start
    return end if end is not start and end.opcode == "fusion" and end.parent is start.parent else None


class Player:
    """Plays computations, with the time of each instruction from `timer` and of each collective from `sends`."""

    def __init__(self, timer: Timer, sends: Sequence[Send] = ()) -> None:
        self.timer, self.calls = timer, timer.calls
        self.endless = False
        """Whether it has met a loop of unknown length."""
        self.sends: dict[Instruction, dict[Instruction, Send]] = defaultdict(dict)
        self.starts: dict[Instruction, Instruction] = {}
        """For a fusion that ends a transfer, the one that began it."""
        for send in sends:
            self.sends[issuer(send.transfer)].setdefault(send.transfer.site.instruction, send)
            if end := awaiter(send.transfer):
                self.starts[end] = issuer(send.transfer)
        self._played: dict[Computation, Played] = {}

    def play(self, computation: Computation) -> Played:
        if computation not in self._played:
            self._played[computation] = _Clock(self).run(computation)
        return self._played[computation]


class _Clock:
    """The chip runs one instruction at a time. Each link, the host and HBM's copies serve a queue meanwhile."""

    def __init__(self, player: Player) -> None:
        self._player, self._played = player, Played()
        self._latest: dict[int, _Flight] = {}
        """For each set of links in use, the last in its queue."""
        self._sending: dict[Instruction, list[_Flight]] = {}
        self._copying: dict[Instruction, float] = {}
        """For each copy under way, what `_copied` will be when it is done."""
        self._copies: deque[tuple[Instruction, float]] = deque()
        self._queued = self._copied = 0.0
        self._to_host = self._from_host = 0.0
        """When each direction of the link to the host is free."""
        self._offloading: dict[Instruction, float] = {}
        """For each transfer to or from the host, when it ends."""
        self._busy: list[tuple[float, float]] = []
        self._carried: list[TimeSpan] = []

    def run(self, computation: Computation) -> Played:
        player, played = self._player, self._played
        awaited = {player.starts.get(instruction) for instruction in computation.steps}
        for instruction in computation.instructions:
            opcode, sends = instruction.opcode, player.sends.get(instruction)
            if sends:
                self._sending[instruction] = [self._send(send) for send in sends.values()]
            if opcode.endswith("-done") and instruction.operands:
                self._finish(_start_of(instruction))
            elif instruction in player.starts:
                self._finish(player.starts[instruction])
            elif opcode.endswith("-start") or opcode in ("send", "recv"):
                if not sends:
                    self._begin(instruction)
            elif instruction.callees and opcode != "fusion":
                self._call(instruction)
            else:
                self._compute(instruction)
                if sends and instruction not in awaited:
                    self._finish(instruction)
        for start in [*self._sending, *self._copying, *self._offloading]:
            self._finish(start)
        played.spans += self._carried
        reached = 0.0
        for begin, end in sorted(self._busy):
            played.linked += max(0, end - max(begin, reached))
            reached = max(reached, end)
        return played

    def _advance(self, seconds: float, kind: str, memory: float = 0, inner: Schedule | None = None) -> None:
        """Copies get whatever time of HBM's the chip leaves."""
        played, spans = self._played, self._played.spans
        if seconds <= 0:
            return
        start, played.seconds = played.seconds, played.seconds + seconds
        played.memory += memory
        self._copied = min(self._queued, self._copied + seconds - memory)
        if spans and spans[-1].kind == kind and inner is None:
            start = spans.pop().start
        spans.append(TimeSpan(kind, start, played.seconds, inner=inner))

    def _compute(self, instruction: Instruction) -> None:
        timer = self._player.timer
        busy = timer.busy(instruction)
        if busy.to_host or busy.from_host:
            # A chip's compiler splits these into a start and a done. The stand-in does not, so a fetch is taken to
            # start with its computation, or once what that stores has arrived, and a store to end with it.
            self._offload(instruction, busy, self._played.seconds if busy.to_host else self._to_host)
            if busy.from_host:
                self._finish(instruction)
        elif seconds := max(busy.matmuls, busy.memory):
            bound = "compute" if busy.matmuls > busy.memory else "memory"
            self._work(instruction, timer.reached.kernel_start + seconds, bound, busy.memory)

    def _offload(self, instruction: Instruction, busy: Busy, start: float) -> None:
        played = self._played
        played.memory += busy.memory
        played.to_host += busy.to_host
        played.from_host += busy.from_host
        if busy.to_host:
            self._to_host = self._offloading[instruction] = max(start, self._to_host) + busy.to_host
        else:
            self._from_host = self._offloading[instruction] = max(start, self._from_host) + busy.from_host

    def _work(self, instruction: Instruction, seconds: float, bound: str, memory: float = 0) -> None:
        if seconds > 0:
            self._played.work[instruction, bound] += seconds
            self._advance(seconds, bound, memory)

    def _begin(self, start: Instruction) -> None:
        """A GPU's compiler runs some fusions beside other work. One with no matmul is timed as a copy is."""
        calls = bool(start.callees) and start.opcode != "fusion-start"
        busy = Busy(0, 0) if calls and "S(5)" not in start.shape else self._player.timer.busy(start)
        if busy.to_host or busy.from_host:
            self._offload(start, busy, self._played.seconds)
        elif calls:
            self._call(start)
        elif busy.matmuls:
            self._compute(start)
        elif seconds := busy.memory:
            self._played.memory += seconds
            self._queued = self._copying[start] = self._queued + seconds
            self._copies.append((start, self._queued))

    def _send(self, send: Send) -> _Flight:
        played = self._played
        self._latest = {links: flight for links, flight in self._latest.items() if flight.end > played.seconds}
        behind = self._last_on(send.links)
        start = behind.end if behind else played.seconds
        flight = _Flight(send.transfer.site.instruction, send.links, start, start + send.seconds, behind)
        self._latest[send.links] = flight
        played.links |= send.links
        self._busy.append((start, flight.end))
        if send.seconds:
            self._carried.append(TimeSpan("link", start, flight.end, send.number))
        return flight

    def _last_on(self, links: int) -> _Flight | None:
        return max((f for f in self._latest.values() if f.links & links), key=lambda f: f.end, default=None)

    def _finish(self, start: Instruction) -> None:
        for flight in self._sending.pop(start, ()):
            self._wait(flight)
        self._work(start, self._offloading.pop(start, 0) - self._played.seconds, "host")
        done = self._copying.pop(start, 0)
        while self._copies and self._copied < done:  # The wait is charged to whatever is being copied meanwhile.
            copy, end = self._copies.popleft()
            self._work(copy, end - self._copied, "memory")
            self._copied = max(self._copied, end)

    def _wait(self, flight: _Flight | None) -> None:
        """The wait is charged to whatever is on the links meanwhile."""
        now = self._played.seconds
        end = flight.end if flight else now
        while flight and flight.end > now:
            self._played.waits[flight.collective] += flight.end - max(now, flight.start)
            flight = flight.behind
        self._advance(end - now, "wait")

    def _call(self, caller: Instruction) -> None:
        """A loop's iterations all take as long as the first, and a conditional as long as its slowest branch."""
        player, played = self._player, self._played
        parts = [(player.play(callee), player.calls.runs(caller, i)) for i, callee in enumerate(caller.callees)]
        if caller.opcode == "conditional":
            parts = [max(parts, key=lambda part: part[0].seconds)]
        for inner, runs in parts:
            if runs is None:
                player.endless, runs = True, 1
            self._wait(self._last_on(inner.links))
            if inner.linked:
                self._busy.append((played.seconds, played.seconds + runs * inner.linked))
            played.links |= inner.links
            played.to_host += runs * inner.to_host
            played.from_host += runs * inner.from_host
            for collective, seconds in inner.waits.items():
                played.waits[collective] += runs * seconds
            for work, seconds in inner.work.items():
                played.work[work] += runs * seconds
            body = Schedule(inner.seconds, tuple(inner.spans), runs)
            self._advance(runs * inner.seconds, "call", runs * inner.memory, body)


def _start_of(done: Instruction) -> Instruction:
    start = done.operands[0]
    while start.opcode.endswith("-update") and start.operands and start.operands[0].line < start.line:
        start = start.operands[0]
    return start
