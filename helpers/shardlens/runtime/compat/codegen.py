"""Stop XLA's CPU compiler before it makes machine code, which is most of its work and of no use to a report.

No option does that. So a pass after scheduling puts a call of a function that does not exist at the head of the
schedule. It takes no memory, and XLA assigns and dumps the buffers before it meets that call and gives up.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import jax

from shardlens.model.report.memory_use import MemoryUse
from shardlens.runtime.compat.executables import STAND_IN_MARK, hlo_proto, proto_text

KEEPS_DONATION = jax.__version_info__ >= (0, 11)
"""JAX 0.10 forgets which arguments are donated when a pass replaces the module."""

_NAME = "shardlens_stop"
_CALL = f'  %{_NAME} = () custom-call(), custom_call_target="{_NAME}", api_version=API_VERSION_TYPED_FFI\n'
_GOES_ON = re.compile(r" (?:custom-call|ragged-all-to-all|collective-broadcast|send|recv)\(|S\(5\)")
"""Operations that only the code generator can accept or refuse, and host memory, which XLA counts apart."""
_DONATIONS = re.compile(r", input_output_alias=\{ .*? \}(?=, |$)", re.MULTILINE)
_PRINTS_CONSTANTS_BELOW = 32 << 20
"""Bytes of a module. A rewrite reads its tables of offsets, but to print the weights of a model would take minutes."""
_ONE_AT_A_TIME = threading.Lock()


class Stop:
    """`hlo` is the optimized module if the compiler was stopped, and None if it went on to an executable.

    With a `rewrite` of the scheduled module's text, it is always stopped, since the result is not for the CPU.
    """

    def __init__(self, rewrite: Callable[[str], str] | None = None) -> None:
        self.hlo: str | None = None
        self._error: Exception | None = None
        self._rewrite = rewrite

    @contextmanager
    def installed(self) -> Iterator[Self]:
        """A tagged module's compile for the CPU in this block is stopped if it can be. That ends the block."""
        from jax.extend import xla

        stage = xla.PipelineStage.POST_SCHEDULER
        with _ONE_AT_A_TIME:
            xla.register_hlo_module_transformation(self.transform, name=_NAME, stage=stage, platforms="cpu")
            try:
                yield self
            except jax.errors.JaxRuntimeError as error:
                if self._error:
                    raise self._error from None
                if _NAME not in str(error):
                    raise
            finally:
                xla.clear_hlo_module_transformation(_NAME, stage, platforms="cpu")

    def transform(self, proto: bytes) -> bytes | None:
        if (STAND_IN_MARK.encode() if self._rewrite else b"sl#") not in proto:  # Another thread's, which will run.
            return None
        try:
            return self._rewritten(proto, self._rewrite) if self._rewrite else self._unchanged(proto)
        except Exception as error:
            self._error = error
            raise

    def _unchanged(self, proto: bytes) -> bytes | None:
        try:
            text = proto_text(proto)
            if (not KEEPS_DONATION and _DONATIONS.search(text)) or _GOES_ON.search(text):
                return None
            stopped = hlo_proto(_with_the_call(text))
        except RuntimeError:  # XLA cannot read back all that it prints.
            return None
        self.hlo = text
        return stopped

    def _rewritten(self, proto: bytes, rewrite: Callable[[str], str]) -> bytes:
        text = rewrite(proto_text(proto, constants=len(proto) < _PRINTS_CONSTANTS_BELOW))
        self.hlo = proto_text(hlo_proto(text))
        return hlo_proto(_with_the_call(_donated_by_hand(_summed_in_place(self.hlo))))

    def finish(self, dumped: str, buffers: str) -> tuple[str, MemoryUse, str]:
        """The module's text, its memory and its buffers, as they are without the call, from XLA's dumps of them."""
        assert self.hlo
        header = dumped.partition("\n")[0]  # A pass is not told the number of devices.
        if (donations := _DONATIONS.search(self.hlo)) and not _DONATIONS.search(header):
            header += donations[0]
        placed, marker, timed = re.sub(rf"(?m)^.*\b{_NAME}\b.*\n", "", buffers).partition("HloLiveRange")
        timed = re.sub(r"(?m)(?<=^    )\d+(?=:)|(?<=\}:)\d+|(?<=-)\d+$", lambda n: str(max(int(n[0]) - 1, 0)), timed)
        placed = re.sub(r"size \d+(.*preallocated-temp:\n(?: value: .*\n)*)", _just_large_enough, placed)
        allocations = re.findall(r"(?m)^allocation \d+: size (\d++)(?!, color [1-9])(.*)", placed)

        def total(*roles: str) -> int:
            return sum(int(size) for size, flags in allocations if all(role in flags for role in roles))

        argument, output = ", parameter ", "maybe-live-out"
        memory = MemoryUse(total(argument), total(output), total("preallocated-temp"), total(argument, output))
        return header + self.hlo[self.hlo.index("\n") :], memory, placed + marker + timed


def _with_the_call(text: str) -> str:
    return re.sub(r"(?m)^ENTRY .*\n", rf"\g<0>{_CALL}", text)


def _summed_in_place(text: str) -> str:
    """A chip's all-reduce may overwrite its operand. The CPU's may not, so XLA is shown an operation that may."""
    for start in re.findall(r"(?m)^ .*?(%\S+) = [^(]\S* all-reduce-start\(", text):
        text = text.replace(f" all-reduce-done({start})", f" bitcast({start})")
    return re.sub(r"(?m)^( .* = [^(]\S*) all-reduce(?:-start)?\((%[^,)]*)\).*", r"\1 convert(\2)", text)


def _donated_by_hand(text: str) -> str:
    """Give each donated argument one buffer with its result, in a way that every JAX keeps.

    A conditional at the end of the schedule chooses between the two, and XLA puts a conditional's choices in one place.
    """
    if not (donations := _DONATIONS.search(text)):
        return text
    before, entry = re.split(r"(?m)^(?=ENTRY )", text.replace(donations[0], "", 1))
    entry = entry[: entry.index("\n}") + 1]
    root = re.findall(r"(?m)^  ROOT (%\S+)", entry)[0]
    parameters = {n: (name, shape) for name, shape, n in re.findall(r"(%\S+) = (\S+) parameter\((\d+)\)", entry)}
    entry += f"  %{_NAME}.choice = pred[] constant(true)\n"
    for output, number in re.findall(r"\{(\d*)\}: \((\d+), \{\}", donations[0]):
        (argument, shape), stem = parameters[number], f"%{_NAME}.{number}"
        result = f"{stem}.result" if output else root
        if output:
            entry += f"  {result} = {shape} get-tuple-element({root}), index={output}\n"
        before += "".join(f"{stem}.{side} {{\n  ROOT {stem}.{side}.in = {shape} parameter(0)\n}}\n\n" for side in "ab")
        entry += (
            f"  {stem}.either = {shape} conditional(%{_NAME}.choice, {argument}, {result}), "
            f"true_computation={stem}.a, false_computation={stem}.b\n"
        )
    return f"{before}{entry}}}\n"


def _just_large_enough(allocation: re.Match[str]) -> str:
    """The call's empty result is placed after the last array, at an aligned offset, which pads the allocation."""
    ends = (int(size) + int(offset) for size, offset in re.findall(r"\(size=(\d+),offset=(\d+)\)", allocation[1]))
    return f"size {max(ends, default=0)}{allocation[1]}"
