"""The rules by which chips' compilers replace collectives with fewer or cheaper ones."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from shardlens.analysis.graph.dataflow import Dataflow, HloValue
from shardlens.model.dtypes import array_bytes
from shardlens.model.hlo.graph import Computation, Instruction, integers
from shardlens.model.hlo.operations import MATMULS, RESHAPES, SUMS
from shardlens.model.hlo.shapes import size
from shardlens.model.mesh import Groups
from shardlens.model.topology import Topology
from shardlens.stand_in.editing import Module, Replaced, Users, dims_of, element_of, metadata, settle, shaped, size_of

Rule = Callable[[Module, Instruction, Users], Replaced | None]
"""Looks at one instruction, and gives the replacements that it makes."""

_LINEAR = (*RESHAPES, "transpose", "convert")
"""A sum over devices may be taken before these or after them."""
_SENDS = ("all-gather", "all-to-all", "collective-permute")
_MOVES = (*_SENDS, "bitcast", "reshape", "transpose", "copy", "slice", "dynamic-slice")
_TILE = 8 * 128
_GROUPS = re.compile(r"(?<=, replica_groups=).*?(?=, [a-z_]+=)")
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("bitcast", "reshape", "convert", "copy"), np.asarray),
    "subtract": np.subtract,
    "multiply": np.multiply,
    "clamp": lambda low, x, high: np.clip(x, low, high),
}
"""The partitioner writes its offsets with these. XLA does not see through more, such as `jax.lax.axis_index`."""


def simplify(module: Module) -> None:
    topology = module.topology
    folders = (all_reduce_folder,) if topology.is_gpu else ()  # The TPU's compiler was seen to leave the two apart.
    for body in module.bodies:
        for rule in (all_reduce_simplifier, *folders, all_reduce_reassociate):
            _apply(module, body, rule)
        if len(body.callers) == 1 and body is body.callers[0].callees[-1] and body.callers[0].opcode == "while":
            while_loop_all_reduce_code_motion(module, body.callers[0])
        for rule in (reduce_scatter_creator, all_reduce_reassociate, all_gather_broadcast_reorder):
            _apply(module, body, rule)
    for body in module.bodies if topology.domains > 1 and not topology.is_gpu else ():
        _apply(module, body, all_reduce_blueconnect)
    for body in module.bodies:
        collective_quantizer(module, body)


def _apply(module: Module, body: Computation, rule: Rule) -> None:
    """Until nothing changes. Within a round, a rule leaves alone what another application has touched."""
    while True:
        users, replaced = Users(body), Replaced()
        for instruction in body.instructions:
            if instruction not in replaced and replaced.keys().isdisjoint(instruction.operands):
                replaced |= rule(module, instruction, users) or {}
        if not replaced:
            return
        settle(body, replaced)


def _groups(module: Module, collective: Instruction, *kinds: str) -> Groups | None:
    """Its groups, if it is one of these kinds and carries one array."""
    fits = collective.opcode in kinds and len(collective.operands) == 1 and not collective.shape.startswith("(")
    return module.graph.groups.get(collective) if fits else None


def all_reduce_simplifier(module: Module, collective: Instruction, users: Users) -> Replaced | None:
    """AllReduceSimplifier: a collective within groups of one device is its operand."""
    groups = _groups(module, collective, *SUMS, "all-gather")
    return {collective: collective.operands[0]} if groups and max(map(len, groups)) == 1 else None


def all_reduce_folder(module: Module, second: Instruction, users: Users) -> Replaced | None:
    """AllReduceFolder: an all-reduce over one axis and then another over a second are one over both."""
    outer = _groups(module, second, "all-reduce")
    inner = outer and _groups(module, first := second.operands[0], "all-reduce")
    if not (outer and inner and users.only(first)) or module.reduction(first) != module.reduction(second):
        return None
    home = {device: group for group in inner for device in group}
    groups = tuple(sorted({tuple(sorted(each for device in group for each in home[device])) for group in outer}))
    if sorted(each for group in groups for each in group) != sorted(home) or "use_global" not in second.attributes:
        return None
    return {second: _regrouped(module, second, groups, first.operands[0])}


def _regrouped(module: Module, collective: Instruction, groups: Groups, operand: Instruction) -> Instruction:
    made = module.clone(collective, [operand])
    written = "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"
    made.attributes = _GROUPS.sub(written, collective.attributes, count=1)
    module.graph.groups[made] = groups
    return made


def all_reduce_reassociate(module: Module, add: Instruction, users: Users) -> Replaced | None:
    """AllReduceReassociate and ReduceScatterReassociate: the sum of two sums over the same devices is one."""
    if add.opcode != "add" or add.operands[0] is add.operands[1]:
        return None
    chains = [_back_to_a_sum(module, operand, users) for operand in add.operands]
    if not all(chains):
        return None
    first, second = (chain[-1] for chain in chains)
    if _likeness(module, chains[0]) != _likeness(module, chains[1]):
        return None
    made, terms = module.clone(first, []), [first.operands[0], second.operands[0]]
    made.operands = [module.new(add.parent, "add", terms[0].shape, terms, add.attributes)]
    for step in reversed(chains[0][:-1]):
        made = module.clone(step, [made])
    return {add: made}


def _likeness(module: Module, chain: Sequence[Instruction]) -> tuple:
    steps = [(each.opcode, element_of(each), dims_of(each), each.numbers("dimensions")) for each in chain]
    return module.graph.groups[chain[-1]], steps


def _back_to_a_sum(module: Module, start: Instruction, users: Users) -> list[Instruction]:
    """From `start` back to the sum over devices that it only rearranges, if nothing else uses that sum."""
    chain = [start]
    while chain[-1].opcode in _LINEAR and not element_of(chain[-1]).startswith(("s", "u", "pred")):
        chain.append(chain[-1].operands[0])
    is_sum = _groups(module, chain[-1], *SUMS) and module.reduction(chain[-1]) == "add"
    return chain if is_sum and all(users.only(each) for each in chain) else []


def while_loop_all_reduce_code_motion(module: Module, loop: Instruction) -> None:
    """WhileLoopAllReduceCodeMotion: an all-reduce that a loop only accumulates is done once, after the loop."""
    condition, body = loop.callees
    state, start = body.root, loop.operands[0]
    if not (state and state.opcode == start.opcode == "tuple") or loop is loop.parent.root:
        return
    inside, outside = Users(body), Users(loop.parent)
    if any(user.opcode != "get-tuple-element" for user in outside[loop]):
        return
    tested = {each.index for each in condition.instructions if each.opcode == "get-tuple-element"}
    unsummed, summed = Replaced(), Replaced()
    for index, add in enumerate(state.operands):
        if add.opcode != "add" or inside.only(add) is not state or state.operands.count(add) > 1:
            continue
        total, term = sorted(add.operands, key=lambda operand: operand.opcode != "get-tuple-element")
        chain = _back_to_a_sum(module, term, inside)
        if not chain or chain[-1].opcode != "all-reduce" or index in tested or not _is_own_state(total, index, inside):
            continue
        unsummed[chain[-1]] = chain[-1].operands[0]
        before, parent = start.operands[index], loop.parent
        after = module.clone(chain[-1], [], shaped(element_of(chain[-1]), dims_of(add)))
        after.parent = parent
        after.operands = [module.converted(module.element(loop, index, add.shape), element_of(after))]
        after = module.converted(after, element_of(add))
        if not _is_zero(before):  # Every device starts with the same value, which must count once.
            zero = module.new(parent, "constant", shaped(element_of(add), ()), [])
            zero.arguments = "(0, 0)" if element_of(add).startswith("c") else "0"
            zeros = module.new(parent, "broadcast", add.shape, [zero], ", dimensions={}")
            start.operands = [zeros if number == index else each for number, each in enumerate(start.operands)]
            after = module.new(parent, "add", add.shape, [before, after], add.attributes)
        summed |= {user: after for user in outside[loop] if user.index == index}
    if unsummed:
        settle(body, unsummed)
        settle(loop.parent, summed)


def _is_own_state(total: Instruction, index: int, users: Users) -> bool:
    """Whether it is element `index` of the loop's state, and is read nowhere else."""
    if total.opcode != "get-tuple-element" or total.operands[0].opcode != "parameter" or not users.only(total):
        return False
    return [each for each in users[total.operands[0]] if each.index in (index, None)] == [total]


def _is_zero(instruction: Instruction) -> bool:
    while instruction.opcode in ("copy", "broadcast"):
        instruction = instruction.operands[0]
    return instruction.opcode == "constant" and instruction.arguments == "0"


def reduce_scatter_creator(module: Module, cut: Instruction, users: Users) -> Replaced | None:
    """ReduceScatterCreator: an all-reduce of which each device keeps only its own part is a reduce-scatter."""
    if cut.opcode != "dynamic-slice":
        return None
    whole = total = cut.operands[0]
    while total.opcode in RESHAPES and users.only(total):
        total = total.operands[0]
    groups = _groups(module, total, "all-reduce")
    if not groups or not users.only(total) or (dimension := _own_part(cut, groups)) is None:
        return None
    terms = total.operands[0]
    if whole is not total:
        terms = module.new(cut.parent, "bitcast", whole.shape, [terms], metadata(whole))
    attributes = total.attributes.replace(", to_apply=", f", dimensions={{{dimension}}}, to_apply=", 1)
    made = module.new(cut.parent, "reduce-scatter", cut.shape, [terms], attributes)
    module.graph.groups[made] = groups
    return {cut: made}


def _own_part(cut: Instruction, groups: Groups) -> int | None:
    """The dimension of which the n-th device of each group takes the n-th part, if that is all that `cut` does."""
    whole, part = dims_of(cut.operands[0]), dims_of(cut)
    dimensions = [number for number, (a, b) in enumerate(zip(whole, part, strict=True)) if a != b]
    if len(dimensions) != 1 or {len(group) * part[dimensions[0]] for group in groups} != {whole[dimensions[0]]}:
        return None
    (dimension,) = dimensions
    offsets = _on_each_device(cut.operands[1 + dimension], sum(map(len, groups)))
    wanted = np.arange(0, whole[dimension], part[dimension])
    return dimension if offsets is not None and (offsets[np.array(groups)] == wanted).all() else None


def _on_each_device(instruction: Instruction, devices: int, depth: int = 24) -> np.ndarray | None:
    """A scalar's value on each device. None if it depends on anything but constants and the partition's id."""
    instruction = _maker(instruction)
    opcode, operands = instruction.opcode, instruction.operands
    if size(instruction.shape) != 1 or not instruction.shape.startswith(("s", "u")) or not depth:
        return None
    if opcode == "partition-id":
        return np.arange(devices)
    if opcode == "constant":
        return np.full(devices, int(instruction.arguments.strip("{ }")))
    if opcode == "dynamic-slice" and len(operands) == 2:
        table, at = _table(_maker(operands[0])), _on_each_device(operands[1], devices, depth - 1)
        return None if table is None or at is None else np.take(table, at, mode="clip")
    if opcode not in _ARITHMETIC:
        return None
    values = [value for operand in operands if (value := _on_each_device(operand, devices, depth - 1)) is not None]
    return _ARITHMETIC[opcode](*values) if len(values) == len(operands) else None


def _maker(instruction: Instruction) -> Instruction:
    """An offset may have been worked out before the loop that uses it."""
    found = Dataflow().first_maker(HloValue(instruction))
    return instruction if found.path else found.instruction


def _table(instruction: Instruction) -> np.ndarray | None:
    length = size(instruction.shape)
    if instruction.opcode == "iota":
        return np.arange(length or 0)
    values = integers(instruction.arguments) if instruction.opcode == "constant" else []
    return np.array(values) if values and len(values) == length else None


def all_gather_broadcast_reorder(module: Module, gather: Instruction, users: Users) -> Replaced | None:
    """AllGatherBroadcastReorder: an array is gathered before it is repeated, and not after."""
    if not _groups(module, gather, "all-gather") or (repeat := gather.operands[0]).opcode != "broadcast":
        return None
    kept, (dimension,) = repeat.numbers("dimensions"), gather.numbers("dimensions")
    if dimension not in kept or len(kept) == len(dims_of(repeat)):
        return None
    made = module.clone(gather, repeat.operands, shaped(element_of(gather), [dims_of(gather)[n] for n in kept]))
    made.attributes = made.attributes.replace(f"dimensions={{{dimension}}}", f"dimensions={{{kept.index(dimension)}}}")
    return {gather: module.new(gather.parent, "broadcast", gather.shape, [made], repeat.attributes)}


def all_reduce_blueconnect(module: Module, total: Instruction, users: Users) -> Replaced | None:
    """AllReduceBlueConnect: an all-reduce over several TPU slices sends only one share of the sum between them.

    It is a reduce-scatter within each slice, an all-reduce between slices, and an all-gather within each.
    """
    groups, slice_size = _groups(module, total, "all-reduce"), module.topology.domain_size
    if not groups or "use_global" not in total.attributes:
        return None
    parts = [[tuple(part) for _, part in groupby(sorted(g), lambda device: device // slice_size)] for g in groups]
    within = tuple(part for group in parts for part in group)
    shares, elements = len(within[0]), size_of(total)
    if len(within) == len(groups) or shares == 1 or any(len(part) != shares for part in within):
        return None
    between = tuple(peers for group in parts for peers in zip(*group, strict=True))
    first = _regrouped(module, total, within, total.operands[0])
    second = _regrouped(module, total, between, first)
    if elements % (shares * _TILE):  # It cannot be shared out in whole tiles, so it is summed whole at both levels.
        return {total: second}
    whole, share = shaped(element_of(total), [elements]), shaped(element_of(total), [elements // shares])
    first.operands = [module.new(total.parent, "bitcast", whole, first.operands, metadata(total))]
    third = _regrouped(module, total, within, second)
    first.opcode, third.opcode = "reduce-scatter", "all-gather"
    first.shape, second.shape, third.shape = share, share, whole
    first.attributes = first.attributes.replace(", to_apply=", ", dimensions={0}, to_apply=", 1)
    third.attributes = re.sub(r", to_apply=%[\w.\-]+", ", dimensions={0}", third.attributes, count=1)
    return {total: module.new(total.parent, "bitcast", total.shape, [third], metadata(total))}


def collective_quantizer(module: Module, body: Computation) -> None:
    """CollectiveQuantizer: an array is narrowed before it is sent, and widened only afterwards.

    On a TPU this stands for BFloat16Propagation too: a matmul at the default precision reads float32 as bfloat16.
    """
    users, read_as, replaced = Users(body), dict[Instruction, str](), {}
    for each in reversed(body.instructions):
        own = element_of(each)
        types = {read_as[user] if user.opcode in _MOVES else _reads(user, own, module.topology) for user in users[each]}
        read_as[each] = types.pop() if len(types) == 1 and each is not body.root else own
        if each.opcode not in _SENDS or each.shape.startswith("("):
            continue
        sent = each.operands[0]
        if sent.opcode == "convert" and _is_narrower(element_of(sent.operands[0]), own):
            sent = sent.operands[0]
        if _is_narrower(read_as[each], element_of(sent)):
            sent = module.converted(sent, read_as[each])
        if sent is not each.operands[0]:
            replaced[each] = module.converted(module.clone(each, [sent], shaped(element_of(sent), dims_of(each))), own)
    settle(body, replaced)


def _reads(user: Instruction, own: str, topology: Topology) -> str:
    """The dtype to which `user` rounds an operand of the dtype `own`."""
    if user.opcode == "convert" and _is_narrower(element_of(user), own):
        return element_of(user)
    exact = user.attribute("operand_precision") or user.attribute("algorithm")
    return "bf16" if user.opcode in MATMULS and own == "f32" and not topology.is_gpu and not exact else own


def _is_narrower(element: str, than: str) -> bool:
    return (array_bytes(element, (8,), None) or 0) < (array_bytes(than, (8,), None) or 0)
