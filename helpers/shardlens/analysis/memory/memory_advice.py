"""Advise a step that does not fit in memory, or only just: what takes the room, and how to get it back."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from shardlens.analysis.memory.liveness import NO_WORK
from shardlens.model.hlo.graph import Graph, Instruction
from shardlens.model.hlo.shapes import leaves, parse_shape
from shardlens.model.memory_pool import LARGEST_SHARE, SHARE_VARIABLE, MemoryPool
from shardlens.model.report.memory_use import STAND_IN_ERROR, MemoryUse
from shardlens.model.report.occupancy import LiveArray
from shardlens.model.report.sites import any_layer
from shardlens.model.report.values import Advice, Rule
from shardlens.model.source import Source
from shardlens.model.units import format_bytes, plural

_WORTH_TELLING = 0.15
"""Of the capacity, or of a smaller total. A lighter kind of array is named only if it alone would close the gap."""
_MOST_NAMED = 3
_RECOMPUTED = re.compile(r"\.remat\d*(?:\.|$)")
_SCHEDULERS_SHARE = 0.95
"""Of the room that arguments and outputs leave, what XLA's GPU scheduler allows the temporaries."""


class MemoryFix(StrEnum):
    """Every fix that this advice can give. A test applies each one, and sees the step fit."""

    RAISE_THE_SHARE = "Set {setting}={share:g} before JAX starts."
    CHECKPOINT = "Wrap each layer in jax.checkpoint, which saves its inputs and recomputes the rest."
    SAVE_LESS = (
        "The step has checkpoints already: give them a policy that saves less, or send what they save to the host "
        "with save_and_offload_only_these_names."
    )
    SMALLER_BATCH = "Or give each device {fraction} of its batch: take a smaller batch, or split it further."
    GATHER_AGAIN = "Gather each layer's weights inside its jax.checkpoint, which then gathers them again."
    SPLIT_THE_COPIES = "Split them over the devices that now hold copies."
    SPLIT_THE_ARGUMENTS = "Split the arguments over more devices, or store them in a narrower dtype."
    DROP_THE_UNREAD = "Delete them, or keep them on the host with a sharding whose memory_kind is 'pinned_host'."
    SPLIT_THE_OUTPUTS = "Split the outputs over more devices."
    DONATE = "If they replace arguments, donate those with donate_argnums, which frees up to {size}."
    SHRINK_THE_TEMPORARIES = "Split the largest temporaries over more devices, or compute them a block at a time."


_GROUPS: dict[str, tuple[Rule, str, str]] = {
    "saved": ("saved-arrays", "Arrays that are saved for the backward pass", MemoryFix.CHECKPOINT),
    "gathered": ("saved-arrays", "Gathered weights that are saved for the backward pass", MemoryFix.GATHER_AGAIN),
    "argument": ("large-arguments", "The arguments", MemoryFix.SPLIT_THE_ARGUMENTS),
    "unread": ("unread-arguments", "Arguments that the step never reads", MemoryFix.DROP_THE_UNREAD),
    "output": ("large-outputs", "The outputs", MemoryFix.SPLIT_THE_OUTPUTS),
    "temporary": ("large-temporaries", "Short-lived arrays at the peak", MemoryFix.SHRINK_THE_TEMPORARIES),
}
"""For each group of arrays at the peak: its rule, the words for it, and its usual fix."""


def recomputed_by_compiler(graph: Graph) -> list[Instruction]:
    """The instructions that XLA has repeated to save memory. It marks their names."""
    instructions = (i for computation in graph.computations for i in computation.instructions)
    return [
        instruction
        for instruction in instructions
        if _RECOMPUTED.search(instruction.name)
        and instruction.opcode not in NO_WORK
        and not any(caller.opcode == "fusion" for caller in instruction.parent.callers)
    ]


def _size(arrays: Iterable[LiveArray]) -> int:
    return sum(array.bytes for array in arrays)


def _size_by_type(arrays: Iterable[LiveArray]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for array in arrays:
        sizes[array.type] += array.bytes
    return sizes


def _heaviest(arrays: Sequence[LiveArray]) -> tuple[str, Source | None]:
    """Words for the largest groups of like arrays, and the line of the first."""
    groups: dict[tuple, list[LiveArray]] = defaultdict(list)
    for array in arrays:
        groups[array.type, array.source, array.callers, any_layer(array.scope), array.operation].append(array)
    ranked = sorted(groups.values(), key=_size, reverse=True)[:_MOST_NAMED]

    def words(group: list[LiveArray]) -> str:
        array, count = group[0], f"{len(group):,} × " if group[1:] else ""
        if array.kind == "argument":
            origin = array.argument and f"`{array.argument}`" + (" and others" if group[1:] else "")
        else:
            origin = " at ".join(filter(None, [array.operation, str(array.source or "")]))
            origin += f", called from {array.callers[0]}" if array.callers else ""
            origin += f", in {any_layer(array.scope)}" if array.scope else ""
        return f"{format_bytes(_size(group))} in {count}{array.type}" + (f" ({origin})" if origin else "")

    shown = [group for group in ranked if 20 * _size(group) >= _size(ranked[0])]
    return "; ".join(map(words, shown)), next((group[0].source for group in shown if group[0].source), None)


@dataclass
class MemoryAdviser:
    memory: MemoryUse
    peak: Sequence[LiveArray]
    graph: Graph
    pool: MemoryPool | None
    communicates: bool
    copies: Mapping[str, int]
    """For each argument by name, how many devices hold the same part of it."""
    waste: Sequence[Advice]
    """The advice that the step gets whether it fits or not."""

    def __post_init__(self) -> None:
        self._repeated = recomputed_by_compiler(self.graph)
        self._capacity = self.memory.capacity or 0
        self._over = self.memory.total - self._capacity if self._capacity else 0

    def advice(self) -> list[Advice]:
        """First how short of memory the step is, then what is free to fix, then each heavy kind of array."""
        free = [each for each in self.waste if each.cure and self._matters(each.wasted_bytes or 0, 0.05)]
        groups: dict[str, list[LiveArray]] = defaultdict(list)
        for array in self.peak:
            is_gathered = array.kind == "saved" and array.operation == "all-gather" and array.argument
            groups["unread" if array.unread else "gathered" if is_gathered else array.kind].append(array)
        if any(each.rule in ("not-donated", "unused-donation") for each in free):
            groups.pop("output", None)
        if any(each.rule in ("whole-weights", "whole-optimizer-state") for each in free):
            groups.pop("argument", None)
        ranked = sorted(groups.items(), key=lambda item: -_size(item[1]))[:_MOST_NAMED]
        heavy = [self._heavy(group, arrays) for group, arrays in ranked if self._matters(_size(arrays))]
        return [*self._limit(), *self._compiler(), *free, *heavy]

    def _matters(self, size: int, share: float = _WORTH_TELLING) -> bool:
        whole = min(self.memory.total, self._capacity or self.memory.total)
        return size > 0 and (size >= share * whole or size >= self._over > whole / 100)

    def _limit(self) -> Iterator[Advice]:
        memory, pool = self.memory, self.pool
        if not self._capacity:
            return
        gap = f"{format_bytes(self._over)} more" if self._over > 0 else f"{format_bytes(-self._over)} less"
        message = f"The step needs {'about ' * memory.approximate}{format_bytes(memory.total)}, {gap} than "
        message += f"{memory.capacity_text}."
        fix = ""
        share = memory.share_that_fits
        if pool and self._repeated and memory.fits and pool.share < LARGEST_SHARE:
            share = LARGEST_SHARE  # The total does not say what the step would take if nothing were recomputed.
        if pool and share:
            larger = int(share * pool.device_bytes)
            is_sure = not memory.approximate or memory.total * STAND_IN_ERROR <= larger
            effect = "leaves more room" if memory.fits else "is enough" if is_sure else "may be enough"
            message += f" JAX reserves {pool.share:.0%} of the GPU. "
            message += f"{share:.0%} is {format_bytes(larger)}, which {effect}."
            if pool.may_grow and self._over > 0:
                message += " This JAX tries to grow a full pool into free memory, so the step may run as it is."
            setting = pool.setting if "FRACTION" in pool.setting.upper() else SHARE_VARIABLE
            fix = MemoryFix.RAISE_THE_SHARE.format(setting=setting, share=share)
        elif pool and pool.share < LARGEST_SHARE and memory.fits is False:
            most = int(LARGEST_SHARE * pool.device_bytes)
            if memory.total > most * (STAND_IN_ERROR if memory.approximate else 1):
                message += f" Even a pool of {LARGEST_SHARE:.0%}, {format_bytes(most)}, would not be enough."
        yield Advice("memory-limit", message, fix, None)

    def _compiler(self) -> Iterator[Advice]:
        memory, graph = self.memory, self.graph
        overlap = "give up overlapping communication with compute" if self.communicates else ""
        if repeated := self._repeated:
            sizes = {i: sum(leaf.bytes or 0 for leaf in leaves(parse_shape(i.shape)) if leaf) for i in repeated}
            largest = max(sizes, key=sizes.__getitem__)
            message = (
                f"Short of memory, the compiler has begun to recompute by itself: it repeats "
                f"{plural(len(repeated), 'operation')}, whose results take up to {format_bytes(sizes[largest])}. They "
                "have .remat in their names. The total is what is left after that."
            )
            if overlap:
                message += f" It has begun to {overlap} too, wherever that saves memory."
            yield Advice("compiler-short-of-memory", message, "", graph.origin(largest).source)
            return
        unseen = _size([array for array in self.peak if array.unread])  # The compiler takes their room to be free.
        allowed = int(_SCHEDULERS_SHARE * (self._capacity - memory.total + unseen + memory.temporaries))
        margin = (STAND_IN_ERROR - 1 if memory.approximate else 0.05) * self._capacity
        if not (0 < allowed < memory.temporaries + margin and self._matters(memory.temporaries, 0.05)):
            return
        room = f"Saved and short-lived arrays take {format_bytes(memory.temporaries)}, "
        room += f"and have room for about {format_bytes(allowed)}."
        if memory.approximate:
            steps = f"{overlap}, and then to recompute" if overlap else "recompute"
            message = (
                f"{room} Near that limit a real compiler would begin to {steps} arrays by itself. The stand-in does "
                "not, so the real step may be smaller and slower."
            )
        elif overlap and memory.temporaries > allowed:
            message = f"{room} Past that limit the compiler has begun to {overlap}, wherever that saves memory."
        elif overlap:
            message = f"{room} To stay within that, the compiler will {overlap}, and may have done so already."
        else:
            return
        yield Advice("compiler-short-of-memory", message, "", None)

    def _heavy(self, group: str, arrays: Sequence[LiveArray]) -> Advice:
        rule, what, fix = _GROUPS[group]
        (largest, source), size, wasted = _heaviest(arrays), _size(arrays), None
        message = f"{what} take {format_bytes(size)}: {largest}."
        if size > self._over > 0:
            message += f" To fit, they must shrink to {format_bytes(size - self._over)}."
        elif self._over > 0:
            message += " Shrinking only these will not be enough."
        if group == "saved":
            instructions = (i for computation in self.graph.computations for i in computation.instructions)
            if any("rematted_computation" in instruction.attributes for instruction in instructions):
                fix = MemoryFix.SAVE_LESS
            # Copies of the weights are saved too, and stay as they are whatever the batch.
            activations = _size(array for array in arrays if not array.argument)
            if activations > max(self._over, 0):
                pieces = max(2, 2 ** math.ceil(math.log2(activations / (activations - self._over))))
                fix += " " + MemoryFix.SMALLER_BATCH.format(fraction=f"1/{pieces}")
        elif group == "output":
            free = (array for array in self.peak if array.kind == "argument" and not (array.donated or array.unread))
            replaced = (_size_by_type(free) & _size_by_type(arrays)).total()
            if self._matters(replaced, 0.05):
                fix += " " + MemoryFix.DONATE.format(size=format_bytes(replaced))
        elif group == "unread":
            wasted = size
        elif group == "argument":
            freed = sum(array.bytes - array.bytes // self.copies.get(array.argument, 1) for array in arrays)
            if 2 * freed >= size or freed >= self._over > 0:
                message += f" Without copies on other devices they would take {format_bytes(size - freed)}."
                fix, wasted = MemoryFix.SPLIT_THE_COPIES, freed
        return Advice(rule, message, str(fix), source, wasted)
