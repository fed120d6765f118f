"""Families of XLA's opcodes, written with hyphens, and of JAX's primitives, written with underscores."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


REARRANGING = _words("bitcast bitcast-convert convert copy reduce-precision reshape transpose")
"""They keep every element, and compute nothing but a change of type."""

ELEMENTWISE = _words(
    """
    abs acos acosh add and asin asinh atan2 atanh cbrt ceil clamp compare complex cosh cosine
    count-leading-zeros divide erf exponential exponential-minus-one floor imag is-finite log log-plus-one
    logistic maximum minimum multiply negate not or popcnt power real remainder round-nearest-afz
    round-nearest-even rsqrt select shift-left shift-right-arithmetic shift-right-logical sign sine sinh sqrt
    subtract tan tanh xor
    """
)

PRODUCT_PRIMITIVES = _words("dot_general conv_general_dilated ragged_dot ragged_dot_general scaled_dot")
SOLVERS = _words("cholesky eig eigh fft geqrf householder_product lu qr svd triangular_solve")
"""The TPU compiler builds them from matrix products, which are not the user's."""

ALONG_PRIMITIVES = _words(
    """
    concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice dynamic_update_slice pad reduce_window
    reduce_window_max reduce_window_min reduce_window_sum reshape rev scatter
    scatter-add scatter-max scatter-min scatter-mul scatter-sub
    select_and_scatter_add slice sort
    split top_k
    """
)
"""They move or combine elements along a dimension."""

WRITTEN = {
    "all-reduce": _words("psum psum2 psum_invariant unreduced_psum pmax pmin unreduced_pmax unreduced_pmin"),
    "all-gather": _words("all_gather all_gather_invariant all_gather_reduced"),
    "reduce-scatter": _words("reduce_scatter psum_scatter unreduced_reduce_scatter"),
    "all-to-all": _words("all_to_all"),
    "ragged-all-to-all": _words("ragged_all_to_all"),
    "collective-permute": _words("ppermute"),
    "collective-broadcast": _words("pbroadcast"),
    "send": _words("psend"),
    "recv": _words("precv"),
}
"""The primitives with which users ask for each kind of collective."""
