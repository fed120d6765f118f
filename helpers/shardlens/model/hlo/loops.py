"""The arithmetic of a loop that steps a counter towards a bound, in HLO and MLIR alike."""

MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}
"""For each direction of a `compare`, the one that means the same with the operands swapped."""


def iterations(direction: str, distance: int, step: int) -> int | None:
    """Count how long `k * step` compares so with `distance`, from k = 0. None if it does for ever."""
    if direction in ("GT", "GE"):
        direction, distance, step = MIRRORED[direction], -distance, -step
    if direction == "EQ":
        return 0 if distance else 1 if step else None
    if direction == "NE":
        reached = step and distance % step == 0 and distance * step > 0
        return distance // step if reached else None if distance else 0
    distance += direction == "LE"
    return 0 if distance <= 0 else -(-distance // step) if step > 0 else None


def fits_integer(number: int, bits: int, *, unsigned: bool) -> bool:
    """Whether an integer type holds `number` without wrapping round."""
    size = 1 << bits
    return 0 <= number < size if unsigned else -size <= 2 * number < size
