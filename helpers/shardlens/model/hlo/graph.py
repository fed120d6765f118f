"""A module's computations and instructions. Attributes stay text until one is asked for, since few ever are."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from shardlens.model.domains import Domains
from shardlens.model.hlo.operations import COLLECTIVES
from shardlens.model.hlo.origin import Origin
from shardlens.model.hlo.sharding import Sharding
from shardlens.model.mesh import Groups, Mesh

UNDEFINED = "undefined"
"""The opcode of an operand whose own line is not in the text."""
NAME = r"[\w.\-]++"
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

_WORD = re.compile(rf'["%]?({NAME})')
_BRACED = re.compile(r"\{([^{}]*+)\}")
_UNNAMED = re.compile(r"Arg_\d+(?:\.\d+)?")
_WORDS = re.compile(NAME)
_INTEGER = re.compile(r"-?\d{1,19}(?!\d)")


def without_strings(text: str) -> str:
    """`text` with every quoted string blanked, so that positions stay as they were."""
    return STRING.sub(lambda string: " " * len(string[0]), text) if '"' in text else text


def integers(text: str) -> list[int]:
    return list(map(int, _INTEGER.findall(text)))


def integer(text: str | None) -> int | None:
    match = _INTEGER.fullmatch(text or "")
    return int(match[0]) if match else None


@cache
def _key_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"{key}(?<![\w.-]{key})\s*+=\s*+")


def attribute(text: str, key: str) -> str | None:
    """What follows `key=` in a list of attributes, to the list's end. Keys in strings and braces do not count."""
    if key not in text:
        return None
    pattern = _key_pattern(key)
    first = pattern.search(text)
    if first is None:
        return None
    before = text[: first.start()] + " ."
    if '"' in before:
        before = STRING.sub("", before)  # An open string would swallow the full stop.
    if before.endswith(" .") and before.count("{") == before.count("}"):
        return text[first.end() :]
    plain = without_strings(text)
    depth = position = 0
    for match in pattern.finditer(plain):
        depth += plain.count("{", position, match.start()) - plain.count("}", position, match.start())
        position = match.start()
        if depth <= 0:
            return text[plain.index("=", position) + 1 :].lstrip()
    return None


def word(text: str, key: str) -> str | None:
    """An attribute that is one name or number."""
    value = attribute(text, key)
    match = _WORD.match(value) if value else None
    return match[1] if match else None


@dataclass(slots=True, eq=False, repr=False)
class Instruction:
    """`name = shape opcode(arguments), attributes`."""

    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str
    line: int
    parent: "Computation"
    operands: "Sequence[Instruction]" = ()
    callees: "tuple[Computation, ...]" = ()
    """What it runs; for a loop, the condition and then the body. A reduction's combiner does not count."""

    def attribute(self, key: str) -> str | None:
        return attribute(self.attributes, key)

    def word(self, key: str) -> str | None:
        return word(self.attributes, key)

    def words(self, key: str) -> list[str]:
        """An attribute that is a list in braces, or one name."""
        value = self.attribute(key) or ""
        braced = _BRACED.match(value)
        return _WORDS.findall(braced[1]) if braced else [match[1] for match in [_WORD.match(value)] if match]

    def numbers(self, key: str) -> list[int]:
        return integers(" ".join(self.words(key)))

    @property
    def index(self) -> int | None:
        """Which parameter it is, or which element of a tuple it takes."""
        text = self.arguments.strip() if self.opcode == "parameter" else self.word("index") or ""
        return int(text) if len(text) < 10 and text.isdecimal() else integer(text)

    @property
    def kind(self) -> str | None:
        """The collective that it runs or starts, if any."""
        opcode = self.opcode.removesuffix("-start")
        return opcode if opcode in COLLECTIVES else None


@dataclass(slots=True, eq=False, repr=False)
class Computation:
    name: str
    """Empty for loose instructions, whose computation's first line is not in the text."""
    line: int
    instructions: list[Instruction] = field(default_factory=list)
    """In the order of the text, which in a compiled module is the schedule."""
    marked_root: Instruction | None = None
    callers: list[Instruction] = field(default_factory=list)
    steps: list[Instruction] = field(default_factory=list)
    """Its instructions but for parameters, constants, and those that work element by element or rearrange."""
    closed: bool = False

    @property
    def root(self) -> Instruction | None:
        return self.marked_root or (self.instructions[-1] if self.closed and self.instructions else None)


@dataclass(eq=False, repr=False)
class Graph:
    """One module of HLO, or a fragment of one."""

    name: str = ""
    header: str | None = None
    """The attributes after `HloModule name`; None for a fragment."""
    computations: list[Computation] = field(default_factory=list)
    entry: Computation | None = None
    problems: list[str] = field(default_factory=list)
    """Why what is read from it may be short or wrong; each names its line."""
    cut_off: bool = False
    devices: int | None = None
    meshes: tuple[Mesh, ...] = ()
    platform: str | None = None
    partitioned: bool = True
    groups: dict[Instruction, Groups | None] = field(default_factory=dict)
    """The devices that each collective instruction joins."""
    domains: Domains | None = None
    """If it runs on several TPU slices. The compiler has then dropped the metadata of all its collectives."""
    assumes_order: bool = False
    """Whether the mesh is only taken to lie on those slices in the order of their devices."""
    former_names: dict[Instruction, str] = field(default_factory=dict)
    """For each transfer between slices, the name of the collective that it was made from."""
    marks_generated: bool = False
    """Whether the compiler marks the collectives that it adds. One that does also names them after their operands."""
    has_metadata: bool = False
    forward_only: bool = False
    """Whether JAX wrote it, with metadata, and named no backward pass."""
    origin: Callable[[Instruction], Origin] = lambda instruction: Origin()
    within: Callable[[Origin, Origin], Origin] = lambda origin, call: origin
    """An operation of a function with several callers, as one of those calls reaches it."""
    inputs: Callable[[Origin], list[Origin]] = lambda origin: []
    """The operations that made an operation's operands, before the compiler changed anything. It takes tags to tell."""
    constraints: Callable[[Origin], list[tuple[int | None, Origin]]] = lambda origin: []
    """The sharding constraints that were written on an operation's operands, by position, or on its result (None)."""
    sharding: Callable[[Instruction, int], Sharding | None] = lambda instruction, element: None
    """Of an instruction's result, or of that element if it is a tuple. None where none is stated."""

    def __del__(self) -> None:
        """Undo the cycles between computations and instructions, so that their memory is freed at once."""
        for computation in self.computations:
            computation.instructions, computation.steps, computation.callers, computation.marked_root = [], [], [], None

    def argument_name(self, parameter: Instruction) -> str:
        """JAX passes the large arrays that a function closes over before its arguments, and leaves them unnamed."""
        name = self.origin(parameter).path
        return "a constant" if _UNNAMED.fullmatch(name) and self._names_arguments else name

    @cached_property
    def _names_arguments(self) -> bool:
        return any(o.from_jax and o.path and not _UNNAMED.fullmatch(o.path) for o in map(self.origin, self.parameters))

    @property
    def parameters(self) -> list[Instruction]:
        """The entry's, in the order of the text."""
        return [i for i in self.entry.instructions if i.opcode == "parameter"] if self.entry else []

    @property
    def printed(self) -> bool:
        """Whether XLA printed it. People leave out much that XLA never does."""
        return "entry_computation_layout" in (self.header or "")


@dataclass(frozen=True)
class Graphs:
    """A program at the stages that reports are drawn from. A dump from elsewhere has only the last."""

    optimized: Graph
    partitioned: Callable[[], Graph] | None = None
    propagated: Callable[[], Graph] | None = None
