"""The rules that keep arrays out of HBM: on the host, or in the fast memory beside a TPU's cores."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from shardlens.analysis.graph.dataflow import reachable
from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.operations import UPDATES, VIEWS
from shardlens.model.hlo.shapes import leaves, parse_shape
from shardlens.stand_in.editing import CALLS, HOST, Module, Users, metadata, settle

VMEM = "S(1)"
_VMEM_MIB = {"v4": 16, "v5e": 128, "v5p": 64, "v6e": 128, "tpu7x": 64}
"""Of one core, as `jax.experimental.pallas.tpu.get_tpu_info` gives it."""
_SCOPED_MIB = 16
"""Kept for the tiles of the operation that is running."""
_NEED_HBM = ("tuple", *CALLS, "opt-barrier", "custom-call", "ragged-all-to-all")
_PASSES_ON = ("bitcast", "reshape", "transpose", "slice", "dynamic-slice", "dynamic-update-slice", "concatenate")
_ARRAY = re.compile(r"(\w+\[[^\]]*\])(?:\{([^}:]*):?([^}]*?)(?:S\(\d\))?\})?")

Place = tuple[Instruction, int | None]
"""An instruction's array, or one element of its tuple."""


def _move(places: Iterable[Place], space: str) -> None:
    """Write `space` into the layout of each of these arrays."""
    for each, index in places:
        if array := next(islice(_ARRAY.finditer(each.shape), index, None), None):
            moved = f"{array[1]}{{{array[2] or ''}:{array[3] or ''}{space}}}"
            each.shape = each.shape[: array.start()] + moved + each.shape[array.end() :]


def host_offloader(module: Module, host_arguments: Collection[int]) -> None:
    """HostOffloader: what lies between a MoveToHost and a MoveToDevice is on the host, and the two are copies."""
    moves = [each for body in module.bodies for each in body.instructions if _target(each).startswith("MoveTo")]
    starts = [each for each in moves if _target(each) == "MoveToHost"]
    starts += [each for each in module.graph.parameters if each.index in host_arguments]
    if starts:
        for each in (each for body in module.bodies for each in body.instructions if each.opcode == "copy"):
            if (blank := each.operands[0]).opcode == "broadcast":  # One may go, and one stay.
                each.opcode, each.operands, each.attributes = "broadcast", blank.operands, blank.attributes
        _move(reachable([(each, None) for each in starts], partial(_goes_with, users=Users(*module.bodies))), HOST)
    for body in module.bodies:
        replaced = {}
        for move in (each for each in moves if each.parent is body):
            if (HOST in move.shape) == (HOST in move.operands[0].shape):
                replaced[move] = move.operands[0]
            else:
                move.opcode, move.attributes = "copy", metadata(move)
        settle(body, replaced)


def _target(instruction: Instruction) -> str:
    return (instruction.opcode == "custom-call" and instruction.word("custom_call_target")) or ""


def _goes_with(place: Place, users: Users) -> Iterator[Place]:
    """What only moves this array, and what shares its buffer, such as the zeros that a loop fills."""
    each, index = place
    if each.opcode == "get-tuple-element":
        yield each.operands[0], each.index
    elif each.opcode == "tuple" and index is not None:
        yield each.operands[index], None
    elif each.opcode in ("while", "opt-barrier", "dynamic-update-slice"):
        yield each.operands[0], index
    if each.opcode == "while":
        condition, body = each.callees
        inside = (*condition.instructions, *body.instructions)
        yield from ((inner, index) for inner in inside if inner.opcode == "parameter" or inner is body.root)
    if each is each.parent.root:
        yield from ((caller, index) for caller in each.parent.callers if caller.opcode == "while")
    for user in users[each]:
        if user.opcode == "get-tuple-element" and user.index == index:
            yield user, None
        elif user.opcode == "tuple":
            yield from ((user, number) for number, operand in enumerate(user.operands) if operand is each)
        elif user.opcode in ("while", "opt-barrier", "copy", *_PASSES_ON):
            yield user, index


def memory_space_assignment(module: Module) -> None:
    """MemorySpaceAssignment: temporaries go to VMEM while there is room, the shortest-lived first."""
    if module.topology.is_gpu:
        return
    room = (_VMEM_MIB[module.topology.chip.name] - _SCOPED_MIB) << 20
    for body in module.bodies:
        used = np.zeros(len(body.instructions), np.int64)
        for start, end, size, names in sorted(_stays(body), key=lambda stay: (stay[1] - stay[0], stay[0])):
            if used[start : end + 1].max() + size <= room:
                used[start : end + 1] += size
                _move(names, VMEM)


def _stays(body: Computation) -> Iterator[tuple[int, int, int, list[Place]]]:
    """The first and last step, size and names of each array that is made and used up between two calls or loops."""
    users, place = Users(body), {each: number for number, each in enumerate(body.instructions)}
    calls = np.cumsum([each.opcode in CALLS for each in body.instructions])
    for each in body.instructions:
        if each.opcode in (*VIEWS, *_NEED_HBM, "parameter", "constant") or _updates(each) or HOST in each.shape:
            continue
        for index, array in enumerate(leaves(parse_shape(each.shape))):
            names = _names(each, index if each.shape.startswith("(") else None, users)
            readers = [user for name, at in names for user in users[name] if at is None or user.opcode not in VIEWS]
            if not (array and array.dims and readers) or any(name is body.root for name, _ in names):
                continue
            end = max(place[reader] for reader in readers)
            overwritten = any(_updates(r) and r.operands[0] in dict(names) for r in readers)
            if not (overwritten or calls[end] > calls[place[each]] or any(r.opcode in _NEED_HBM for r in readers)):
                yield place[each], end, array.bytes or 0, names


def _names(maker: Instruction, index: int | None, users: Users) -> list[Place]:
    """The array, and the views that stand for it."""
    names = [(maker, index)]
    for each, at in names:
        names += [(user, None) for user in users[each] if user.opcode in VIEWS and user.index == at]
    return names


def _updates(each: Instruction) -> bool:
    """Whether it writes into its first operand."""
    root = each.callees[0].root if each.opcode == "fusion" else each
    return bool(root and root.opcode in UPDATES)
