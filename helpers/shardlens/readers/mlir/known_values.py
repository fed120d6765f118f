"""What is known of a value: its sharding, or the whole number that it holds."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from shardlens.model.hlo.loops import MIRRORED, fits_integer, iterations
from shardlens.model.limits import MAX_NESTING
from shardlens.readers.mlir.module import MlirModule
from shardlens.readers.mlir.shardy import ShardySharding
from shardlens.readers.mlir.syntax import Op, Region, Use

_CONSTANT = re.compile(r"dense<\[*(-?\d{1,19})\]*>\s*:\s*tensor<(?:1x)*[su]?i\d\d?>")
_WHOLE_RESULT = re.compile(r"tensor<(?:1x)*[su]?i(?:32|64)>\s*(?:loc\(.*)?\Z", re.DOTALL)
_UNCHANGED = ("convert", "reshape", "broadcast_in_dim", "broadcast", "copy", "sharding_constraint", "reshard")


@dataclass(frozen=True)
class Term:
    """`offset`, plus what slot `slot` of the loop under study holds at the start of an iteration."""

    offset: int
    slot: int | None = None


Terms = Callable[[int, int], Term | None]
"""The term of each argument or operand, from its index and how deep the search has gone."""


@dataclass
class Scope:
    """One region as it is entered from one place."""

    module: MlirModule
    region: Region
    parent: "Scope | None" = None
    """The region around it, whose values it may name."""
    argument_term: Terms = lambda index, depth: None
    argument_sharding: Callable[[int], ShardySharding | None] = lambda index: None
    _terms: dict[Use, Term | None] = field(default_factory=dict)

    @cached_property
    def _definitions(self) -> dict[str, tuple[Op | None, int]]:
        defined: dict[str, tuple[Op | None, int]] = {name: (None, i) for i, name in enumerate(self.region.arguments)}
        return defined | {name: (op, index) for op in self.region.ops for name, index in op.result_names()}

    def find(self, use: Use) -> "tuple[Scope, Op | None, int] | None":
        """Where a value is defined: by which result of an operation, or by which argument."""
        scope: Scope | None = self
        while scope and use[0] not in scope._definitions:
            scope = scope.parent
        if scope is None:
            return None
        op, index = scope._definitions[use[0]]
        return scope, op, index + use[1]

    def returned(self, index: int) -> Use | None:
        last = self.region.ops[-1] if self.region.ops else None
        uses = last.uses if last and last.kind == "return" else []
        return uses[index] if index < len(uses) else None

    def passed(self, op: Op) -> Terms:
        """The terms of `op`'s operands."""
        uses = op.uses
        return lambda index, depth: self.term(uses[index], depth + 1) if index < len(uses) else None

    def enter(self, call: Op, callee: Op) -> "Scope":
        shardings = partial(self.module.argument_sharding, callee)
        return Scope(self.module, callee.regions[0], None, self.passed(call), shardings)

    def term(self, use: Use | None, depth: int = 0) -> Term | None:
        found = self.find(use) if use and depth < MAX_NESTING else None
        if use is None or found is None:
            return None
        scope, op, index = found
        if use not in scope._terms:
            scope._terms[use] = None
            scope._terms[use] = scope._result(op, index, depth + 1) if op else scope.argument_term(index, depth)
        return scope._terms[use]

    def _result(self, op: Op, index: int, depth: int) -> Term | None:
        if op.kind == "constant":
            match = _CONSTANT.search(op.text)
            return Term(int(match[1])) if match else None
        operand = self.passed(op)
        if op.kind in _UNCHANGED and _WHOLE_RESULT.search(op.text):
            return operand(0, depth)
        if op.kind in ("add", "subtract", "multiply"):
            return _combine(op.kind, operand(0, depth), operand(1, depth))
        callee = self.module.functions.get("".join(self.module.callees(op))) if op.kind == "call" else None
        if callee and callee.regions and self.module.calls_left:
            self.module.calls_left -= 1
            inner = self.enter(op, callee)
            return inner.term(inner.returned(index), depth)
        return None

    def sharding(self, use: Use) -> ShardySharding | None:
        found = self.find(use)
        if found is None:
            return None
        scope, op, index = found
        return self.module.result_sharding(op, index) if op else scope.argument_sharding(index)


def _combine(kind: str, left: Term | None, right: Term | None) -> Term | None:
    if left is None or right is None:
        return None
    if kind == "add" and left.slot is None:
        left, right = right, left
    if right.slot is not None or (kind == "multiply" and left.slot is not None):
        return None
    a, b = left.offset, right.offset
    value = a + b if kind == "add" else a - b if kind == "subtract" else a * b
    return Term(value, left.slot) if abs(value) < 1 << 63 else None


def enter_loop(op: Op, scope: Scope) -> tuple[Scope, Scope]:
    """The condition and the body of a `while`. An argument is known if no iteration changes it."""
    module, start = scope.module, scope.passed(op)
    once = Scope(module, op.regions[1], scope, lambda index, depth: Term(0, index))

    def unchanged(index: int, depth: int) -> Term | None:
        return start(index, depth) if once.term(once.returned(index), depth + 1) == Term(0, index) else None

    condition, body = (Scope(module, r, scope, unchanged, partial(module.result_sharding, op)) for r in op.regions)
    return condition, body


def count_iterations(op: Op, scope: Scope, body: Scope) -> int | None:
    """How often a `while` runs `body`, if it compares a counter with a fixed bound and adds a fixed step to it."""

    def counter_or_fixed(index: int, depth: int) -> Term:
        return body.argument_term(index, depth) or Term(0, index)

    condition, body_again = (Scope(scope.module, region, scope, counter_or_fixed) for region in op.regions)
    answer = condition.returned(0)
    found = condition.find(answer) if answer else None
    compare = found[1] if found else None
    direction = re.search(r"\b(LT|LE|GT|GE|NE|EQ)\b", compare.text) if compare else None
    if not (compare and direction and compare.kind == "compare"):
        return None
    relation, (counter, bound) = direction[1], (condition.passed(compare)(side, 0) for side in (0, 1))
    if counter and counter.slot is None:
        relation, counter, bound = MIRRORED[relation], bound, counter
    if counter is None or bound is None or bound.slot is not None:
        return None
    if counter.slot is None:
        return iterations(relation, bound.offset - counter.offset, 0)
    first, step = scope.passed(op)(counter.slot, 0), body_again.term(body_again.returned(counter.slot))
    if first is None or first.slot is not None or step is None or step.slot != counter.slot:
        return None
    start = first.offset + counter.offset
    count = iterations(relation, bound.offset - start, step.offset)
    return count if count is not None and _holds(compare.text, start + count * step.offset) else None


def _holds(type_: str, number: int) -> bool:
    """Whether the first integer type in the text holds `number` without wrapping round."""
    match = re.search(r"tensor<(?:1x)*(u?)s?i([1-9]\d?)>", type_)
    return match is not None and fits_integer(number, int(match[2]), unsigned=bool(match[1]))
