"""Element types: their sizes, and their names in HLO, MLIR and JAX."""

import math
import re
from collections.abc import Sequence

_FLOAT8 = ("e5m2", "e4m3", "e4m3fn", "e4m3b11fnuz", "e3m4", "e5m2fnuz", "e4m3fnuz", "e8m0fnu")
_WIDTHS = (1, 2, 4, 8, 16, 32, 64)

# HLO's name -> (JAX's name, bits)
_TYPES: dict[str, tuple[str, int]] = {
    "pred": ("bool", 8),
    "token": ("token", 0),
    "opaque": ("opaque", 0),
    "bf16": ("bfloat16", 16),
    "c64": ("complex64", 64),
    "c128": ("complex128", 128),
    "f4e2m1fn": ("float4_e2m1fn", 4),
    "f6e2m3fn": ("float6_e2m3fn", 6),
    "f6e3m2fn": ("float6_e3m2fn", 6),
    **{f"f{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"f8{form}": (f"float8_{form}", 8) for form in _FLOAT8},
    **{f"s{bits}": (f"int{bits}", bits) for bits in _WIDTHS},
    **{f"u{bits}": (f"uint{bits}", bits) for bits in _WIDTHS},
}
_MLIR_NAMES = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128", "tf32": "f32"}


def element_bits(hlo_name: str) -> int | None:
    """The width of one element: 4 for "s4", 8 for "pred"; None for an unknown type."""
    return _TYPES[hlo_name][1] if hlo_name in _TYPES else None


def array_bytes(hlo_name: str, dims: Sequence[int | None], packed_bits: int | None = None) -> int | None:
    """The size of an array. Elements narrower than a byte take a whole one, unless a layout gives `packed_bits`."""
    bits = element_bits(hlo_name)
    sizes = [size for size in dims if size is not None]
    if bits is None or len(sizes) < len(dims):
        return None
    if 0 < bits < 8:
        bits = packed_bits or 8
    return (math.prod(sizes) * bits + 7) // 8


def hlo_name_of(mlir_name: str) -> str:
    """`"ui8"` becomes "u8", and `"i32"` becomes "s32"."""
    return _MLIR_NAMES.get(mlir_name) or re.sub(r"^(u|s?)i(?=\d)", lambda sign: sign[1] or "s", mlir_name).lower()


def jax_name(hlo_name: str) -> str:
    return _TYPES[hlo_name][0] if hlo_name in _TYPES else hlo_name


def jax_type(hlo_name: str, dims: Sequence[int | None]) -> str:
    """`("f32", (4, 2))` becomes "float32[4,2]". A size of None is written "?"."""
    return f"{jax_name(hlo_name)}[{','.join('?' if size is None else str(size) for size in dims)}]"
