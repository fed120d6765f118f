"""HLO shapes: `f32[8,4]{1,0}` and tuples of them."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

from shardlens.model.dtypes import array_bytes, jax_type
from shardlens.model.errors import ShardlensError
from shardlens.model.limits import MAX_NESTING

_PART = re.compile(r"([a-z]\w*+)\[([^\]]*+)\](\{(?:[^{}]++|\{[^{}]*+\})*+\})?|/\*[^*]*+\*/|(b?\(|\))|([^\s,])")
_DIM = re.compile(r"\s*+(?:(<=)?\s*+(\d{1,18})|\?)\s*+")
_PACKED = re.compile(r"E\((\d{1,2})\)")
_MAX_RANK = 64


@dataclass(frozen=True)
class Array:
    element: str
    dims: tuple[int | None, ...]
    bytes: int | None
    size: int | None
    """The number of elements."""
    bounded: bool
    """Whether a dimension is only an upper bound."""
    text: str
    """As HLO writes it, with its layout. Empty for a type in MLIR."""

    @classmethod
    def of(cls, element: str, dims: tuple[int | None, ...], text: str = "") -> "Array":
        packed = _PACKED.search(text)
        size = None if None in dims else math.prod(dim or 0 for dim in dims)
        n_bytes = array_bytes(element, dims, int(packed[1]) if packed else None)
        return cls(element, dims, n_bytes, size, "<=" in text, text)

    @cached_property
    def type(self) -> str:
        return jax_type(self.element, self.dims)

    def __str__(self) -> str:
        return self.text or self.type


Shape: TypeAlias = "Array | tuple[Shape, ...] | None"


def _array(match: re.Match[str]) -> Array | None:
    parts = [_DIM.fullmatch(part) for part in match[2].split(",")] if match[2].strip() else []
    if None in parts or len(parts) > _MAX_RANK:
        return None
    found = Array.of(match[1], tuple(int(part[2]) if part[2] else None for part in parts if part), match[0])
    return None if found.size and found.size >> 63 else found


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    """Parse an HLO shape. None if the text is no shape."""
    open_tuples: list[tuple[str, list[Shape]]] = [("", [])]
    for match in _PART.finditer(text):
        if match[1]:
            open_tuples[-1][1].append(_array(match))
        elif match[4] == ")" and len(open_tuples) > 1:
            opener, items = open_tuples.pop()
            open_tuples[-1][1].append(items[0] if opener == "b(" and items else tuple(items))
        elif match[4] in ("(", "b("):
            if len(open_tuples) > MAX_NESTING:
                raise ShardlensError(f"A shape's tuples nest more than {MAX_NESTING} deep, which is the limit.")
            open_tuples.append((match[4], []))
        elif match[4] or match[5]:
            return None
    items = open_tuples[0][1]
    return items[0] if len(open_tuples) == 1 and len(items) == 1 else None


def leaves(shape: Shape) -> list[Array | None]:
    return [leaf for part in shape for leaf in leaves(part)] if isinstance(shape, tuple) else [shape]


def element(shape: Shape, index: int) -> Shape:
    return shape[index] if isinstance(shape, tuple) and index < len(shape) else None


def array(text: str) -> Array | None:
    shape = parse_shape(text)
    return shape if isinstance(shape, Array) else None


def size(text: str) -> int | None:
    """The number of elements, unless it is a tuple."""
    shape = parse_shape(text)
    return shape.size if isinstance(shape, Array) else None
