"""The one table of what each operation is, and of its names in JAX, StableHLO and HLO."""

from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "elementwise",
    "rearranging",  # Keeps every element, and computes nothing but a change of type.
    "matmul",  # The only role whose FLOPs are counted.
    "solver",  # The TPU compiler builds it from matmuls, which are not the user's.
    "along",  # Moves or combines elements along some dimensions.
    "lookup",
    "scatter",
    "reduction",
    "reshard",
    "collective",
    "callback",
    "other",
]


@dataclass(frozen=True)
class Operation:
    name: str
    """What a user calls it: a function of `jax.lax` for a collective, and otherwise a noun."""
    role: Role
    opcodes: tuple[str, ...] = ()
    """HLO's names. StableHLO writes those of the collectives with underscores."""
    primitives: tuple[str, ...] = ()
    """JAX's names."""


def _row(name: str, role: Role, opcodes: str, primitives: str = "") -> Operation:
    return Operation(name, role, tuple(opcodes.split()), tuple(primitives.split()))


OPERATIONS = (
    _row("psum", "collective", "all-reduce", "psum psum2 psum_invariant unreduced_psum"),
    _row("pmean", "collective", "all-reduce", "pmean"),
    _row("pmax", "collective", "all-reduce", "pmax unreduced_pmax"),
    _row("pmin", "collective", "all-reduce", "pmin unreduced_pmin"),
    _row("all_gather", "collective", "all-gather", "all_gather all_gather_invariant all_gather_reduced"),
    _row("psum_scatter", "collective", "reduce-scatter", "psum_scatter reduce_scatter unreduced_reduce_scatter"),
    _row("all_to_all", "collective", "all-to-all", "all_to_all"),
    _row("ppermute", "collective", "collective-permute", "ppermute"),
    _row("pbroadcast", "collective", "collective-broadcast", "pbroadcast"),
    _row("reduction to one device", "collective", "collective-reduce"),
    _row("ragged_all_to_all", "collective", "ragged-all-to-all", "ragged_all_to_all"),
    _row("psend", "collective", "send", "psend"),
    _row("precv", "collective", "recv", "precv"),
    _row("matmul", "matmul", "dot ragged-dot scaled-dot", "dot_general ragged_dot ragged_dot_general scaled_dot"),
    _row("convolution", "matmul", "convolution", "conv_general_dilated"),
    _row("Cholesky factorisation", "solver", "cholesky", "cholesky"),
    _row("FFT", "solver", "fft", "fft"),
    _row("LU factorisation", "solver", "", "lu"),
    _row("QR factorisation", "solver", "", "qr geqrf householder_product"),
    _row("eigendecomposition", "solver", "", "eig eigh"),
    _row("SVD", "solver", "", "svd"),
    _row("triangular solve", "solver", "triangular-solve", "triangular_solve"),
    _row("concatenation", "along", "concatenate", "concatenate"),
    _row("cumsum", "along", "", "cumsum"),
    _row("cumprod", "along", "", "cumprod"),
    _row("cummax", "along", "", "cummax"),
    _row("cummin", "along", "", "cummin"),
    _row("cumlogsumexp", "along", "", "cumlogsumexp"),
    _row("padding", "along", "pad", "pad"),
    _row("reversal", "along", "reverse", "rev"),
    _row("roll", "along", "", "roll"),
    _row("slice", "along", "slice dynamic-slice", "slice dynamic_slice"),
    _row("sort", "along", "sort", "sort"),
    _row("split", "along", "", "split unstack"),
    _row("top_k", "along", "topk", "top_k"),
    _row("update", "along", "dynamic-update-slice", "dynamic_update_slice"),
    _row(
        "windowed reduction",
        "along",
        "reduce-window select-and-scatter",
        "reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add",
    ),
    _row("indexing", "lookup", "gather", "gather"),
    _row("update", "scatter", "scatter", "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"),
    _row("reduction", "reduction", "reduce", "reduce reduce_and reduce_or reduce_xor argmax argmin"),
    _row("sum", "reduction", "", "reduce_sum"),
    _row("maximum", "reduction", "", "reduce_max"),
    _row("minimum", "reduction", "", "reduce_min"),
    _row("product", "reduction", "", "reduce_prod"),
    _row("reshard", "reshard", "", "reshard"),
    _row("sharding constraint", "reshard", "", "sharding_constraint"),
    _row("callback", "callback", "", "debug_callback debug_print io_callback pure_callback"),
    _row("reshape", "rearranging", "reshape", "reshape"),
    _row("operation", "rearranging", "bitcast bitcast-convert convert copy reduce-precision transpose"),
    _row(
        "operation",
        "elementwise",
        """
        abs acos acosh add and asin asinh atan2 atanh cbrt ceil clamp compare complex cosh cosine
        count-leading-zeros divide erf exponential exponential-minus-one floor fma imag is-finite log log-plus-one
        logistic maximum minimum multiply negate not or popcnt power real remainder round-nearest-afz
        round-nearest-even rsqrt select shift-left shift-right-arithmetic shift-right-logical sign sine sinh sqrt
        subtract tan tanh xor
        """,
    ),
)
OTHER = Operation("operation", "other")

# Where rows share an opcode, the first stands for it.
_BY_OPCODE = {opcode: row for row in reversed(OPERATIONS) for opcode in row.opcodes}
_BY_PRIMITIVE = {primitive: row for row in OPERATIONS for primitive in row.primitives}


def of_opcode(opcode: str) -> Operation:
    return _BY_OPCODE.get(opcode, OTHER)


def of_primitive(primitive: str) -> Operation:
    """Look up the operation of a JAX primitive. An asynchronous collective is the same operation as the plain one."""
    return _BY_PRIMITIVE.get(primitive.removesuffix("_start"), OTHER)


def opcodes(role: Role) -> frozenset[str]:
    return frozenset(opcode for opcode, row in _BY_OPCODE.items() if row.role == role)


COLLECTIVES = opcodes("collective")
ELEMENTWISE = opcodes("elementwise")
REARRANGING = opcodes("rearranging")
MATMULS = opcodes("matmul")
SUMS = ("all-reduce", "reduce-scatter")
PAIRWISE = ("collective-permute", "send", "recv")
"""Their groups are (source, target) pairs."""
PARTIAL_READS = ("slice", "dynamic-slice", "gather")
"""They read only as much of their first operand as they return."""
UPDATES = ("dynamic-update-slice", "scatter")
"""They write into their first operand, where it lies."""
RESHAPES = ("bitcast", "reshape")
VIEWS = ("bitcast", "get-tuple-element")
ALIASING = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency", "after-all"}
)
"""They name arrays that are in memory already, and move nothing."""
