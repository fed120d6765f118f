"""What is known of a program from before the compiler saw it: its early stages, its JAX types and its Python code."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardlens.model.report.values import Declarations
from shardlens.model.source import Source
from shardlens.runtime.compat import stages


@dataclass(frozen=True)
class StoredFrontend:
    """As plain data, for a module that came as text, a recording, or a report that is sent to another process."""

    texts: Mapping[str, str] = field(default_factory=dict)
    """By stage."""
    code: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The lines of each file that may be quoted."""
    source: Source | None = None
    """Where the traced function is defined."""
    declared: Declarations = field(default_factory=dict)
    offloads: bool = False
    """Whether the traced function keeps any array in the host's memory."""
    kernels: tuple[str, ...] = ()
    """The traced kernels that send data to other devices."""

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(self.texts)

    def text(self, stage: str) -> str:
        return self.texts[stage]

    def lines(self, file: str) -> list[str]:
        return list(self.code.get(file, ()))


@dataclass(frozen=True)
class JaxFrontend:
    """The same answers from JAX's own objects, each worked out when it is first asked for."""

    lowered: Any = None
    jaxpr: Any = None
    has_foreign_code: bool = False
    """Whether it calls a module from elsewhere, which may name any file. A jaxpr tells which files are the user's."""

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(name for name, kept in (("jaxpr", self.jaxpr), ("stablehlo", self.lowered)) if kept is not None)

    def text(self, stage: str) -> str:
        # In a kernel, str() would colour the jaxpr with escape codes.
        return self.jaxpr.pretty_print(use_color=False) if stage == "jaxpr" else self.lowered.as_text()

    def lines(self, file: str) -> list[str]:
        is_own = not self.has_foreign_code if self.jaxpr is None else file in self._traced_files
        return [line.rstrip("\r\n") for line in linecache.getlines(file)] if is_own else []

    @cached_property
    def source(self) -> Source | None:
        return None if self.jaxpr is None else stages.defined_at(self.jaxpr)

    @cached_property
    def declared(self) -> Declarations:
        return {} if self.jaxpr is None else stages.declared_types(self.jaxpr)

    @cached_property
    def offloads(self) -> bool:
        return self.jaxpr is not None and stages.uses_host_memory(self.jaxpr)

    @cached_property
    def kernels(self) -> tuple[str, ...]:
        return () if self.jaxpr is None else stages.sending_kernels(self.jaxpr)

    @cached_property
    def _traced_files(self) -> set[str]:
        return stages.traced_files(self.jaxpr)
