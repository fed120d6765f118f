"""Where each array in a collective comes from, and what becomes of it."""

from typing import NamedTuple

from shardlens.model.flow import Flow
from shardlens.model.source import Source
from shardlens.readers.hlo.dataflow import Dataflow
from shardlens.readers.hlo.metadata import Metadata
from shardlens.readers.hlo.schedule import Schedule
from shardlens.readers.hlo.syntax import Module
from shardlens.readers.hlo.transfers import Transfer


class Traced(NamedTuple):
    source: Source | None
    backward: bool | None
    flow: Flow


class Tracer:
    def __init__(self, module: Module, flow: Dataflow, schedule: Schedule, metadata: Metadata) -> None:
        self._metadata = metadata

    def trace(self, transfer: Transfer, operands: int, group_size: int) -> list[Traced]:
        origin = self._metadata.of(transfer.site.instruction)
        return [Traced(origin.source, origin.backward, Flow(origin.primitive))] * operands
