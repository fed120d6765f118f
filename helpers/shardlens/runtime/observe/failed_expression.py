"""Find the expression that raised an error, and rewrite it in the ways that may fix it. No code of the user's runs."""

import ast
import builtins
import itertools
import linecache
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any

import jax

from shardlens.model.known_errors import recognise, spell

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript, ast.AugAssign)
_PARTS = (*_OPERATIONS, ast.Name, ast.Attribute, ast.Constant, ast.Tuple, ast.List, ast.Slice, ast.Starred)
_MOST_FIXES = 3
"""Of each kind. Every one is compiled."""


class FailedExpression(ast.NodeTransformer):
    """The operation that a frame stopped at, as `template`, in which each array is a name from `shapes`.

    Only operators and JAX's own functions are evaluated, and only on shapes. Anything else raises `LookupError`.
    """

    def __init__(self, step: TracebackType) -> None:
        frame, node = step.tb_frame, _node_at(step)
        self.scope = {**vars(builtins), **frame.f_globals, **frame.f_locals}
        self.mesh = jax.sharding.get_abstract_mesh()
        self.real_mesh: Any = None
        """The mesh with its devices, unless every operand was being traced."""
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        """Of each operand, on an abstract mesh."""
        self.sources: dict[str, str] = {}
        """The user's own code for each."""
        self._assigns = ""
        if isinstance(node, ast.AugAssign):
            self._assigns = f"{ast.unparse(node.target)} = "
            node = ast.BinOp(ast.parse(ast.unparse(node.target), mode="eval").body, node.op, node.value)
        self.template: Any = self._with_placeholders(node)
        used = [each.id for each in ast.walk(self.template) if isinstance(each, ast.Name)]
        self.shapes = {name: shape for name, shape in self.shapes.items() if name in used}

    def _with_placeholders(self, node: Any) -> Any:
        node = self.generic_visit(node)
        if not isinstance(node, ast.Attribute):
            children = [each.value if isinstance(each, ast.keyword) else each for each in _parts(node)]
            if not all(_is_inert(self._value(child)) for child in children):
                raise LookupError(ast.unparse(node))
        return node

    def visit(self, node: Any) -> Any:
        """Replace an expression by a placeholder if its value is an array."""
        if not isinstance(node, ast.expr):
            return self.generic_visit(node)
        if not isinstance(node, _PARTS):
            raise LookupError(ast.unparse(node))
        if _has_slice(node):  # It has no value outside its brackets.
            return self._with_placeholders(node)
        source = ast.unparse(node)
        value = self._value(node := self._with_placeholders(node))
        if not isinstance(value, jax.Array):
            return node
        aval, name = jax.typeof(value), f"_operand{len(self.shapes)}_"
        self.mesh = self.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
        sharding = None if aval.sharding.mesh.empty else aval.sharding
        self.shapes[name] = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
        self.sources[name] = source
        if sharding and not isinstance(value, jax.core.Tracer):
            self.real_mesh = getattr(value.sharding, "mesh", None)
        return ast.Name(name, ast.Load())

    def _value(self, node: ast.AST) -> Any:
        return self.trace(f"[{ast.unparse(node)}]" if isinstance(node, ast.Starred) else ast.unparse(node))

    def function(self, code: str) -> Any:
        """`code` as a function of the operands."""
        names = {**self.scope, "jax": jax, "jnp": jax.numpy, "P": jax.P}
        sources = [self.sources[name] for name in self.shapes]

        def evaluate(*given: Any) -> Any:
            arrays = [given[sources.index(source)] for source in sources]  # An array that is used twice moves once.
            with jax.sharding.use_abstract_mesh(self.mesh):
                return eval(code, names | dict(zip(self.shapes, arrays, strict=True)))

        return evaluate

    def trace(self, code: str) -> Any:
        """The value of `code`, in which arrays are tracers: they have types, and nothing is computed."""
        values: list[Any] = []
        function = self.function(code)
        jax.eval_shape(lambda *arrays: values.append(function(*arrays)), *self.shapes.values())
        return values[0]

    def as_written(self, code: str) -> str:
        """`code` with the user's own expressions in place of the placeholders."""
        tree = ast.parse(code, mode="eval")
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.Name) and node.id in self.shapes:
                node.id = f"({self.sources[node.id]})"
        written = ast.unparse(ast.parse(ast.unparse(tree)))  # Parsing again drops the needless brackets.
        return self._assigns + (written if '"' in written else written.replace("'", '"'))


def failed_expression(step: TracebackType, error: BaseException) -> FailedExpression | None:
    """The expression at `step`, if it fails again with this error: its variables may have changed since."""
    try:
        failed = FailedExpression(step)
    except Exception:  # It calls the user's code, its source is gone, or a name in it is.
        return None
    try:
        failed.trace(ast.unparse(failed.template))
    except Exception as again:
        # A slice is another operation when it is traced, so there the error must name the operands' types.
        named = recognise(again) and all(str(jax.typeof(shaped)) in str(error) for shaped in failed.shapes.values())
        if (named or str(again) == str(error)) and failed.shapes and not failed.mesh.manual_axes:
            return failed
    return None


def _parts(node: ast.AST) -> list[ast.AST]:
    """The expressions that an operation is applied to. Those in a slice have been looked at already."""
    children = ast.iter_child_nodes(node)
    return [each for each in children if isinstance(each, ast.expr | ast.keyword) and not _has_slice(each)]


def _has_slice(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Slice) for each in getattr(node, "elts", [node]))


def _is_inert(value: Any) -> bool:
    """Whether calling or indexing this value can run none of the user's code."""
    owner = getattr(value, "__self__", None)
    module = str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
    if module in ("jax", "jaxlib") or isinstance(owner, jax.Array):
        return True
    plain = not callable(value) or isinstance(value, type) or value is len
    return plain and module in ("builtins", "numpy", "ml_dtypes") and not hasattr(value, "__next__")


def _node_at(step: TracebackType) -> Any:
    """The smallest operation in the source that ends where the failing instruction does, and holds all of it."""
    code = step.tb_frame.f_code
    line, end_line, column, end = next(itertools.islice(code.co_positions(), step.tb_lasti // 2, None))
    tree = ast.parse("".join(linecache.getlines(code.co_filename, step.tb_frame.f_globals)))
    nodes = [node for node in ast.walk(tree) if isinstance(node, _OPERATIONS)]
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end)]
    return [node for node in ending if (node.lineno, node.col_offset) <= (line, column)][-1]


def _entries(shaped: Any) -> list[tuple[str, ...]]:
    """The mesh axes of each dimension."""
    given = shaped.sharding.spec.partitions if shaped.sharding else ()
    entries = [each if isinstance(each, tuple) else (each,) if each else () for each in given]
    return entries + [()] * (len(shaped.shape) - len(entries))


def _operand_specs(shaped: Any, operands: list[Any]) -> Iterator[str]:
    """Other specs for one operand: its sum finished, a split removed, like another operand, or a split moved."""
    own = _entries(shaped)
    yield spell(own)
    for dim in (dim for dim, axes in enumerate(own) if axes):
        without = [() if each == dim else axes for each, axes in enumerate(own)]
        yield spell(without)
        for to in range(0 if operands[1:] else len(own)):
            yield spell([axes + own[dim] if each == to else axes for each, axes in enumerate(without)])
    for other in operands:
        reduced = sorted(other.sharding.spec.reduced) if other.sharding else []
        yield spell(([()] * len(own) + _entries(other))[len(other.shape) :], reduced=reduced)
    yield "P()"


def _result_specs(failed: FailedExpression, result: Any) -> list[str]:
    """The spec of `result`, and then the ways to split it further that are most like the operands'."""
    operands = failed.shapes.values()
    splits = [each for shaped in operands for each in zip(shaped.shape, _entries(shaped), strict=True) if each[1]]
    own, known = _entries(result), list(dict.fromkeys(axes for _, axes in splits))
    found: list[Any] = []
    for entries in itertools.islice(itertools.product(*([axes] if axes else [*known, ()] for axes in own)), 4096):
        names, dims = sum(entries, ()), list(zip(result.shape, entries, strict=True))
        even = all(size % math.prod(failed.mesh.shape[axis] for axis in axes) == 0 for size, axes in dims)
        if even and len(set(names)) == len(names):
            found.append((-sum(dim in splits for dim in dims), -len(names), len(found), spell(list(entries))))
    return list(dict.fromkeys([spell(own), *(spec for *_, spec in sorted(found))]))[:_MOST_FIXES]


def _with_out_sharding(node: ast.expr, spec: str) -> str:
    code = ast.unparse
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return f"jnp.matmul({code(node.left)}, {code(node.right)}, out_sharding={spec})"
    if isinstance(node, ast.Subscript):
        return f"{code(node.value)}.at[{code(node).partition('[')[2]}.get(out_sharding={spec})"
    if isinstance(node, ast.Call):
        return code(ast.Call(node.func, node.args, [*node.keywords, ast.keyword("out_sharding", ast.Name(spec))]))
    return code(node)


def rewritten(failed: FailedExpression, kinds: Collection[str]) -> dict[str, list[tuple[str, Any]]]:
    """For each kind of fix, the code that traces without an error, with the type of its result."""

    def accepted(codes: list[str]) -> list[tuple[str, Any]]:
        found = []
        for code in dict.fromkeys(codes):
            with suppress(Exception):  # JAX refuses with errors of many classes.
                found.append((code, jax.typeof(jax.tree.leaves(failed.trace(code))[0])))
        return found

    def resharding(specs: dict[str, str]) -> str:
        code = original
        for name, spec in specs.items():
            code = code.replace(name, f"jax.reshard({name}, {spec})")
        return code

    original, shapes, operands = ast.unparse(failed.template), failed.shapes, list(failed.shapes.values())
    one = [{name: spec} for name, shaped in shapes.items() for spec in _operand_specs(shaped, operands)]
    every = [{name: spell(_entries(shaped)) for name, shaped in shapes.items()}, dict.fromkeys(shapes, "P()")]
    reshards = accepted(list(map(resharding, one))) or accepted(list(map(resharding, every)))[:1]
    if not reshards:  # The other fixes start from the type of a reshard's result.
        return {}
    result = reshards[0][1]
    specs = _result_specs(failed, result)
    gone = {axis for shaped in operands for axes in _entries(shaped) for axis in axes}
    unreduced = spell(_entries(result), unreduced=sorted(gone - set(sum(_entries(result), ()))))
    like = spell(_entries(operands[0])) if operands[0].shape == result.shape else "P()"
    inside = re.sub(r"_operand(\d+)_", r"arg\1", f"lambda {', '.join(shapes)}: {original}")
    codes = {
        "out_sharding": [_with_out_sharding(failed.template, spec) for spec in specs],
        "unreduced": [_with_out_sharding(failed.template, unreduced)] if unreduced not in specs else [],
        "auto_axes": [f"jax.sharding.auto_axes({inside}, out_sharding={like})({', '.join(shapes)})"],
    }
    return {kind: reshards[: 2 * _MOST_FIXES] if kind == "reshard" else accepted(codes[kind]) for kind in kinds}
