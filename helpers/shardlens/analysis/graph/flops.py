"""The floating-point operations of matmuls and convolutions."""

import math
import re
from collections.abc import Callable
from functools import lru_cache

from shardlens.analysis.graph.calls import CallGraph, times
from shardlens.analysis.graph.kernel_work import attention_flops, is_flash_attention, stated_cost
from shardlens.model.hlo.graph import Computation, Instruction, integers
from shardlens.model.hlo.operations import MATMULS
from shardlens.model.hlo.shapes import array, leaves, parse_shape
from shardlens.model.report.traffic import total

_LIBRARY_MATMUL = re.compile(r'custom_call_target="[^"]*?(?:gemm|matmul|conv(?:[A-Z"]|olution)|fmha)')
_CONTRACTED = re.compile(r'lhs_contracting_dimensions\\?":\[([^\]]*+)\]')
_LABELS = re.compile(r"([\w?]+)_([\w?]+)->([\w?]+)")
_RAGGED = re.compile(r'"num_groups_in_ragged_dot":"([1-9]\d{0,8})"')
"""The TPU compiler writes a ragged matmul as every row times every group, under a mask by which it skips the rest."""
_WIDEST_WINDOW = 1 << 17


def _stated_flops(instruction: Instruction) -> int:
    return stated.flops if (stated := stated_cost(instruction)) else 0


def is_matmul(instruction: Instruction) -> bool:
    """Whether it multiplies matrices or convolves, by itself or in a vendor's library."""
    opcode = instruction.opcode
    if opcode == "custom-call":
        return bool(_LIBRARY_MATMUL.search(instruction.attributes) or _stated_flops(instruction))
    return opcode in MATMULS


Known = dict[Computation, int | None]
Weight = Callable[[Instruction], float]
"""How many times a matmul's FLOPs count."""


def flops(calls: CallGraph, counts: Weight | None = None) -> int | None:
    """Count the FLOPs of all matmuls and convolutions, each weighted by `counts`.

    A conditional counts as its most expensive branch.
    """
    known: Known = {}
    return total(times(_inside(root, calls, known, counts), count) for root, count in calls.roots.items())


def _inside(computation: Computation, calls: CallGraph, known: Known, counts: Weight | None) -> int | None:
    if computation not in known:
        steps = (step for step in computation.steps if step.callees or is_matmul(step))
        known[computation] = total(flops_of(step, calls, known, counts) for step in steps)
    return known[computation]


def flops_of(instruction: Instruction, calls: CallGraph, known: Known, counts: Weight | None = None) -> int | None:
    if not instruction.callees or is_flash_attention(instruction):  # Its callee only modifies the scores.
        weight = is_matmul(instruction) and (counts(instruction) if counts else 1)
        own = matmul_flops(instruction) if weight else 0
        return own if weight == 1 or not own else round(own * weight)
    if instruction.opcode == "fusion":
        body = instruction.callees[0]
        dense = _inside(body, calls, known, counts)
        groups = _RAGGED.search(instruction.attributes) if dense else None
        # The fusions around that one repeat its attributes.
        return dense // int(groups[1]) if dense and groups and any(map(is_matmul, body.steps)) else dense
    parts = [_inside(callee, calls, known, counts) for callee in instruction.callees]
    if instruction.opcode == "conditional":
        return None if None in parts else max(part or 0 for part in parts)
    return total(part != 0 and times(part, calls.runs(instruction, i)) for i, part in enumerate(parts))


def _sizes(text: str) -> tuple[int, ...] | None:
    shape = next(iter(leaves(parse_shape(text))), None)
    return None if shape is None or shape.size is None else tuple(dim or 0 for dim in shape.dims)


def matmul_flops(matmul: Instruction) -> int | None:
    if stated := _stated_flops(matmul):
        return stated
    if is_flash_attention(matmul):
        return (found := attention_flops(matmul)) and found.total
    if len(matmul.operands) < 2 or not array(matmul.operands[0].shape):
        return None
    left, right, result = (_sizes(i.shape) for i in (*matmul.operands[:2], matmul))
    if left is None or right is None or result is None:
        return None
    if matmul.opcode == "convolution" or "__cudnn$conv" in matmul.attributes:
        # cuDNN's gradients carry the window and labels of the forward convolution, whose FLOPs they have.
        if "$convBackwardInput" in matmul.attributes:
            left, result = result, left
        elif "$convBackwardFilter" in matmul.attributes:
            right, result = result, right
        window = (matmul.attribute("window") or "").partition("}")[0]
        labels = _LABELS.match(matmul.attribute("dim_labels") or "")
        return _convolution_flops(labels.groups(), window, left, right, result) if labels else None
    if matmul.opcode in ("dot", "ragged-dot", "scaled-dot"):
        contracted = matmul.numbers("lhs_contracting_dims")
        if set(contracted) & set(matmul.numbers("lhs_ragged_dims")):
            result = result[1:]  # The groups share out the contracted dimension, and each has a result of its own.
    elif match := _CONTRACTED.search(matmul.attributes):
        contracted = integers(match[1])
    else:
        return None
    if not all(0 <= dim < len(left) for dim in contracted):
        return None
    return 2 * math.prod(result) * math.prod(left[dim] for dim in set(contracted))


@lru_cache(maxsize=256)
def _convolution_flops(labels: tuple[str, ...], window: str, *shapes: tuple[int, ...]) -> int | None:
    """The TPU compiler writes matmuls as convolutions, whose padding and holes cost nothing."""
    if list(map(len, labels)) != list(map(len, shapes)):
        return None
    image, kernel, out = (dict(zip(*pair, strict=True)) for pair in zip(labels, shapes, strict=True))
    fields = dict(re.findall(r"(?<!\w)(\w+)=([-\dx_]+)", window))

    def field(name: str, label: str, default: int) -> int:
        values = fields.get(name, "").split("x")
        return next(iter(integers(values[int(label)])), default) if int(label) < len(values) else default

    count = 2 * out.get("b", 1) * out.get("f", 1) * kernel.get("i", 1)
    for label in (label for label in out if label in "0123456789"):
        stride, holes, spread = (max(1, field(name, label, 1)) for name in ("stride", "lhs_dilate", "rhs_dilate"))
        if kernel.get(label, 1) > _WIDEST_WINDOW:
            return None
        starts = (tap * spread - field("pad", label, 0) for tap in range(kernel.get(label, 1)))
        count *= sum(_hits(start, stride, out[label], holes, image.get(label, 1)) for start in starts)
    return count


def _hits(start: int, stride: int, steps: int, spacing: int, points: int) -> int:
    """How many of `start + i * stride`, for i below `steps`, are among `j * spacing`, for j below `points`."""
    common = math.gcd(stride, spacing)
    if start % common:
        return 0
    period = spacing // common
    phase = -start // common * pow(stride // common, -1, period) % period
    low, high = max(0, -(start // stride)), min(steps - 1, ((points - 1) * spacing - start) // stride)
    return max(0, (high - phase) // period - (low - 1 - phase) // period)
