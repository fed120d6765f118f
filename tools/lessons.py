"""Where the lessons are, what they hold, and how to run one."""

import ast
import copy
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from shardlens.course.engine.manifest import SEQUENCE
from shardlens.runtime.devices import has_cuda_plugin, has_libtpu

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = ROOT / "notebooks"
SCRIPTS = NOTEBOOKS / "src"

CLAIM, EDIT, LINKS = "claim", "edit", "links"
"""Tags. Claims and edits stand only in a script, and links only in a notebook."""
UNINVITED = "uninvited"
"""Tags an edit that the prose does not ask for."""


def lesson_names(prefixes: list[str] | None = None) -> list[str]:
    """The names of the manifest's notebooks that start with one of `prefixes`, or of all."""
    names = [notebook.name for notebook in SEQUENCE]
    for prefix in prefixes or ():
        if not any(name.startswith(prefix) for name in names):
            sys.exit(f"No notebook in the manifest starts with {prefix}. It lists {', '.join(names)}.")
    return [name for name in names if not prefixes or name.startswith(tuple(prefixes))]


def names_a_target(text: str) -> bool:
    """Whether a lesson's reports depend on which compilers are installed."""
    return "target=" in text or "sl.sweep(" in text


def differs_from_stored(text: str) -> bool:
    """Whether a real compiler in this environment changes a lesson's outputs, which are stored from a plain install."""
    return names_a_target(text) and (has_libtpu() or has_cuda_plugin())


def script_cells(name: str) -> list[NotebookNode]:
    return jupytext.read(SCRIPTS / f"{name}.py", fmt="py:percent").cells


def tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", ()))


def without(cells: list[NotebookNode], *unwanted: str) -> list[NotebookNode]:
    """The cells that have none of these tags."""
    return [cell for cell in cells if set(unwanted).isdisjoint(tags(cell))]


def code_of(cells: list[NotebookNode]) -> list[NotebookNode]:
    return [cell for cell in cells if cell.cell_type == "code"]


def cells_of(cells: list[NotebookNode]) -> list[tuple[str, str, list[str]]]:
    """What an author writes: each cell's type, text and tags."""
    return [(cell.cell_type, cell.source, tags(cell)) for cell in cells]


@dataclass(frozen=True)
class Edit:
    """A change that a learner may make. Positions count the code cells of its notebook."""

    changes: tuple[tuple[int, str, str], ...]
    """The position of a cell, a text in it, and what replaces that text."""
    position: int
    """Of the cell that declares it."""

    @property
    def start(self) -> int:
        return min(position for position, _, _ in self.changes)


def edits_in(code: list[NotebookNode]) -> list[Edit]:
    edits = []
    for position, cell in enumerate(code):
        if EDIT in tags(cell):
            above = [(at, each.source) for at, each in enumerate(code[:position]) if without([each], CLAIM, EDIT)]
            changes = []
            for old, new in ast.literal_eval(ast.parse(cell.source).body[0].value).items():
                found = [at for at, source in above for _ in range(source.count(old))]
                if len(found) != 1:
                    raise ValueError(f"{old!r} must stand once in the code above its edit, not {len(found)} times.")
                changes.append((found[0], old, new))
            edits.append(Edit(tuple(changes), position))
    return edits


def edited(code: list[NotebookNode], edits: list[Edit]) -> list[NotebookNode]:
    """A copy of the cells with these edits made."""
    code = copy.deepcopy(code)
    for edit in edits:
        for position, old, new in edit.changes:
            if code[position].source.count(old) != 1:
                raise ValueError(f"{old!r} no longer stands once in its cell after the other changes.")
            code[position].source = code[position].source.replace(old, new)
    return code


def execute(notebook: nbformat.NotebookNode, **environment: str) -> None:
    """Run every cell in a fresh kernel of this Python, in place, as a learner who has made no progress yet."""
    client = NotebookClient(notebook, timeout=900, kernel_name="python3", record_timing=False, store_widget_state=False)
    client.shutdown_kernel = "immediate"
    client.km = client.create_kernel_manager()
    # A kernel named python3 that is installed for the user may belong to another Python.
    client.km.kernel_spec.argv = [
        sys.executable,
        "-m",
        "ipykernel_launcher",
        "--log-level=ERROR",
        "-f",
        "{connection_file}",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        progress = {"SHARDLENS_PROGRESS": str(Path(scratch, "progress"))}
        no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(scratch, "hub"))}  # Nor a model from an earlier run.
        client.execute(cwd=str(NOTEBOOKS), env=os.environ | progress | no_hub | environment)
