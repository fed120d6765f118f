"""The rules by which chips' compilers keep intermediate arrays out of HBM."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardlens.model.hlo.graph import Computation, Instruction
from shardlens.model.hlo.operations import ELEMENTWISE, MATMULS, PARTIAL_READS, REARRANGING, RESHAPES, UPDATES
from shardlens.model.topology import Topology
from shardlens.stand_in.editing import HOST, Module, Replaced, Users, bytes_of, dims_of, metadata, settle, size_of

_IN_PLACE = ELEMENTWISE | REARRANGING
"""Each element of their result needs one element of each operand."""
_INLINED = _IN_PLACE | {*PARTIAL_READS, "broadcast", "iota", "concatenate", "pad", "reverse"}
"""A user can compute any element of their result where it needs it."""
_REDUCTIONS = frozenset({"reduce", "reduce-window"})
_TAKES_PRODUCERS = _INLINED | _REDUCTIONS | MATMULS | set(UPDATES)
_MOST_REPEATED = 32
"""Operations that are computed again in each user, which keeps the module's growth linear."""
_MOST_RESULTS = 8
_LONGEST_ROW = 1 << 14
"""Of those that a GPU normalizes in one kernel, which holds a row in its registers."""
_TRITON_TAKES = 1
"""Elementwise operations that a GPU's matmul does on an operand or on its result. A convolution takes none."""
_ORDER = re.compile(r"(?<=\]\{)[\d,]+")

Kernels = dict[Instruction, list[Instruction]]
"""For each instruction whose result is written to memory, all that is computed with it, last first."""


class _Inlined(NamedTuple):
    """What it takes to compute an array anew."""

    reads: dict[Instruction, float]
    """Bytes of each array in memory."""
    operations: int
    arithmetic: int = 0
    """Those of the operations that are elementwise."""

    @property
    def bytes(self) -> float:
        return sum(self.reads.values())


def defuser(module: Module) -> None:
    """Defuser: open up the fusions in which the CPU's compiler wraps single operations, whatever it is told."""
    for body in module.bodies:
        fusions = [each for each in body.instructions if each.opcode == "fusion"]
        settle(body, {each: module.inline(each, each.operands, body) for each in fusions})


def layout_normalization(module: Module) -> None:
    """LayoutNormalization: every array is in the default layout, and no copy is left that only changes one."""
    for body in module.bodies:
        copies = (each for each in body.instructions if each.opcode == "copy")
        settle(body, {copy: copy.operands[0] for copy in copies if copy.shape != copy.operands[0].shape})
        for each in body.instructions:  # Only the order changes. A layout also says how narrow elements are packed.
            each.shape = _ORDER.sub(lambda order: ",".join(map(str, range(order[0].count(","), -1, -1))), each.shape)


def fuse(module: Module) -> None:
    for body in module.bodies:
        kernels = priority_fusion(body, module.topology)
        fusions = {root: _fusion(module, parts[::-1], [root]) for root, parts in kernels.items() if parts[1:]}
        body.instructions = [each for each in body.instructions if each in kernels]
        settle(body, fusions)
        multi_output_fusion(module, body)
        copy_insertion(module, body)
        for each in body.instructions:
            if each.opcode == "reshape":  # A chip's compiler chooses layouts in which no element moves.
                each.opcode, each.attributes = "bitcast", metadata(each)


def priority_fusion(body: Computation, topology: Topology) -> Kernels:
    """PriorityFusion: an array is computed inside its users if that reads and writes fewer bytes than storing it."""
    users, inlined = Users(body), _costs(body)
    kernels: Kernels = {}
    homes: dict[Instruction, list[Instruction]] = defaultdict(list)
    with_matmul = set()
    for each in reversed(body.instructions):
        takers = [user for user in users[each] if _takes(user, each, inlined, topology)]
        roots = list(dict.fromkeys(root for user in takers for root in homes[user]))
        stored = each is body.root or len(takers) < len(users[each]) or not roots
        if each in inlined:
            cost, size = inlined[each], bytes_of(each)
            if len(roots) > 1 and not _repeats_cheaply(cost, size, len(roots)):
                stored = True
            if stored and 8 * cost.bytes >= size:  # What reads next to nothing, as a mask does, is repeated anyway.
                roots = []
        elif each.opcode in MATMULS and not stored and len(roots) == 1 and roots[0] not in with_matmul:
            stored = not _is_epilogue(each, kernels[roots[0]], topology)
            roots = [] if stored else roots
        elif stored or roots[1:] or roots[0] in with_matmul or not (topology.is_gpu and _normalizes(each, roots[0])):
            stored, roots = True, []
        if stored:
            kernels[each] = []
        homes[each] = roots + [each] * stored
        for root in homes[each]:
            kernels[root].append(each)
            if each.opcode in MATMULS:
                with_matmul.add(root)
    return kernels


def _costs(body: Computation) -> dict[Instruction, _Inlined]:
    """For each array that can be computed inside a user. Scalars are left alone: they count loops and give offsets."""
    users = Users(body)
    found: dict[Instruction, _Inlined] = {}
    for each in body.instructions:
        if each.opcode not in _INLINED or size_of(each) <= 1 or not _is_on_device(each) or _saves(each):
            continue
        reads: dict[Instruction, float] = {}
        operations, arithmetic = 1, int(each.opcode in ELEMENTWISE)
        for number, operand in enumerate(each.operands):
            cost, size = found.get(operand), bytes_of(operand)
            if cost is None or (len(users[operand]) > 1 and not _repeats_cheaply(cost, size, len(users[operand]))):
                cost = _Inlined({operand: size}, 0)
            share = min(1, bytes_of(each) / (size or 1)) if each.opcode in PARTIAL_READS and not number else 1
            reads |= {array: max(share * n, reads.get(array, 0)) for array, n in cost.reads.items()}
            operations, arithmetic = operations + cost.operations, arithmetic + cost.arithmetic
        found[each] = _Inlined(reads if len(reads) <= _MOST_REPEATED else {each: math.inf}, operations, arithmetic)
    return found


def _saves(each: Instruction) -> bool:
    """Whether it is a copy that keeps an array from being overwritten, and not one of an array that is made anew."""
    return each.opcode == "copy" and each.operands[0].opcode not in (_INLINED | MATMULS) - {"copy", *RESHAPES}


def _repeats_cheaply(cost: _Inlined, size: int, users: int) -> bool:
    """Stored, an array is computed once, written once and read by each user."""
    return cost.operations <= _MOST_REPEATED and users * cost.bytes < cost.bytes + (1 + users) * size


def _is_on_device(each: Instruction) -> bool:
    return not any(HOST in array.shape for array in (each, *each.operands))


def _takes(user: Instruction, each: Instruction, inlined: dict[Instruction, _Inlined], topology: Topology) -> bool:
    """Whether `user` can compute `each` for itself."""
    if user.opcode not in _TAKES_PRODUCERS or not _is_on_device(user):
        return False
    if user.opcode in UPDATES:
        return each is not user.operands[0]
    if user.opcode in MATMULS:  # A matmul reads its operands many times, so only what adds little goes inside.
        if each not in inlined or inlined[each].bytes > 1.125 * bytes_of(each):
            return False
        return not topology.is_gpu or (user.opcode == "dot" and inlined[each].arithmetic <= _TRITON_TAKES)
    return user.opcode not in _INLINED or user in inlined


def _downstream(reached: set[Instruction], parts: Iterable[Instruction]) -> Iterator[Instruction]:
    """Those of a kernel's `parts`, given first to last, that depend on one of `reached`."""
    for each in parts:
        if not reached.isdisjoint(each.operands):
            reached.add(each)
            yield each


def _is_epilogue(matmul: Instruction, kernel: Sequence[Instruction], topology: Topology) -> bool:
    """Whether all that follows the matmul in `kernel` can work on one tile of its result at a time."""
    allowed = _IN_PLACE | (set() if topology.is_gpu else {"reduce", "dynamic-update-slice"})
    if any(each.opcode not in allowed for each in _downstream({matmul}, reversed(kernel))):
        return False
    arithmetic = sum(each.opcode in ELEMENTWISE for each in kernel)
    return not topology.is_gpu or (matmul.opcode == "dot" and arithmetic <= _TRITON_TAKES)


def _normalizes(each: Instruction, root: Instruction) -> bool:
    """SoftmaxRewriterTriton: whether it reduces the rows of an array whose rows `root` then makes anew."""
    if each.opcode != "reduce" or each.operands[2:] or root.opcode not in _IN_PLACE:
        return False
    dims = dims_of(each.operands[0])
    by_row = each.numbers("dimensions") == [len(dims) - 1] and dims[-1] <= _LONGEST_ROW
    return by_row and size_of(each.operands[0]) == size_of(root)


def multi_output_fusion(module: Module, body: Computation) -> None:
    """MultiOutputFusion: kernels that go over the same large array, as an optimizer's do, are one pass."""
    users, replaced = Users(body), Replaced()
    for run in _runs_to_merge(body, module.topology):
        results = [each for each in run if each is body.root or any(user not in run for user in users[each])]
        body.instructions = [each for each in body.instructions if each in results or each not in run]
        replaced |= module.merge(results, _fusion(module, run, results, as_tuple=True))
    settle(body, replaced)


def _runs_to_merge(body: Computation, topology: Topology) -> list[list[Instruction]]:
    """Lists of kernels that can all wait for the last, since nothing else needs one of them before that."""
    runs: list[list[Instruction]] = []
    open_runs: list[list[Instruction]] = []
    for each in body.instructions:
        operands, joined = set(each.operands), None
        if _can_merge(each, topology):
            joined = next((run for run in reversed(open_runs) if _joins(run, each)), [])
            if not joined:
                runs.append(joined)
                open_runs.append(joined)
            joined.append(each)
        open_runs = [run for run in open_runs if run is joined or operands.isdisjoint(run)]
    return [run for run in runs if run[1:]]


def _parts(kernel: Instruction) -> list[Instruction]:
    """What it computes, its result last."""
    return kernel.callees[0].instructions if kernel.opcode == "fusion" else [kernel]


def _extent(kernel: Instruction) -> int:
    """The number of elements that it goes over."""
    last = _parts(kernel)[-1]
    return size_of(last.operands[0] if last.opcode == "reduce" else kernel)


def _has_matmul(kernel: Instruction) -> bool:
    return any(part.opcode in MATMULS for part in _parts(kernel))


def _can_merge(kernel: Instruction, topology: Topology) -> bool:
    if kernel.opcode in RESHAPES or kernel.shape.startswith("(") or _extent(kernel) <= 1 or not _is_on_device(kernel):
        return False
    if _has_matmul(kernel):
        return not topology.is_gpu and _parts(kernel)[-1].opcode not in UPDATES
    return _parts(kernel)[-1].opcode in _IN_PLACE | {"reduce"} and not _saves(kernel)


def _joins(run: list[Instruction], kernel: Instruction) -> bool:
    """Whether the kernel goes over an array that `run` makes or reads."""
    if len(run) >= _MOST_RESULTS or _extent(run[0]) != _extent(kernel) or _has_matmul(kernel):
        return False
    taken = [each for each in run if each in kernel.operands]
    if any(_parts(each)[-1].opcode == "reduce" for each in taken):
        return False
    shared = (o for each in run if not _has_matmul(each) for o in each.operands if o in kernel.operands)
    return any(size_of(array) == _extent(kernel) for array in (*taken, *shared))


def copy_insertion(module: Module, body: Computation) -> None:
    """CopyInsertion: a kernel cannot overwrite a loop's state if it reads that at other places than it writes."""
    state = body.root
    if state and state.opcode == "tuple" and any(caller.opcode == "while" for caller in body.callers):
        state.operands = [
            module.new(body, "copy", each.shape, [each]) if _reads_elsewhere(each, index) else each
            for index, each in enumerate(state.operands)
        ]
        settle(body, {})


def _reads_elsewhere(kernel: Instruction, index: int) -> bool:
    """Whether a fusion reads element `index` of the loop's state other than element by element."""
    parts = _parts(kernel)
    if kernel.opcode != "fusion" or parts[-1].opcode in UPDATES:
        return False
    # A fusion's parameters are its first parts, in the order of its operands.
    old = {part for part, o in zip(parts, kernel.operands, strict=False) if _is_state(o) and o.index == index}
    return any(each.opcode not in _IN_PLACE for each in _downstream(old, parts))


def _is_state(each: Instruction) -> bool:
    return each.opcode == "get-tuple-element" and each.operands[0].opcode == "parameter"


def _fusion(
    module: Module, parts: Sequence[Instruction], results: Sequence[Instruction], *, as_tuple: bool = False
) -> Instruction:
    """One instruction that computes `results` by `parts`, with its parameters first. Fused parts are opened up."""
    body, own = results[0].parent, set(parts)
    updated = parts[-1].operands[:1] if parts[-1].opcode in UPDATES else []  # First, as in the plain operation.
    used = dict.fromkeys([*updated, *(operand for part in parts for operand in part.operands)])
    operands = [each for each in used if each not in own]
    inside = module.computation(body, operands)
    clones = dict(zip(operands, inside.instructions, strict=True))
    for part in parts:
        clones[part] = module.inline(part, [clones[operand] for operand in part.operands], inside)
    steps = [each for each in reversed(inside.instructions) if metadata(each)]
    main = min(steps, key=lambda each: (each.opcode not in MATMULS, each.opcode in RESHAPES), default=results[0])
    if as_tuple:
        inside.instructions.append(module.tuple_of([clones[each] for each in results]))
    inside.marked_root = inside.instructions[-1]
    attributes = f", kind={'kOutput' if main.opcode in MATMULS else 'kLoop'}, calls=%{inside.name}{metadata(main)}"
    fusion = module.new(body, "fusion", inside.marked_root.shape, operands, attributes)
    fusion.callees = (inside,)
    return fusion
