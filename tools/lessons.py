"""Where the lessons are, what they hold, and how to run one."""

import hashlib
import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = ROOT / "notebooks"
SCRIPTS = NOTEBOOKS / "src"


def lesson_names(prefixes: list[str] | None = None) -> list[str]:
    """The names of the lessons that start with one of `prefixes`, or of all."""
    names = sorted({path.stem for path in [*SCRIPTS.glob("[0-9]*.py"), *NOTEBOOKS.glob("[0-9]*.ipynb")]})
    for prefix in prefixes or ():
        if not any(name.startswith(prefix) for name in names):
            sys.exit(f"No lesson starts with {prefix}. The lessons are {', '.join(names)}.")
    return [name for name in names if not prefixes or name.startswith(tuple(prefixes))]


def cells_of(notebook: nbformat.NotebookNode) -> list[tuple[str, str, list[str]]]:
    """What an author writes: each cell's type, text and tags."""
    return [(cell.cell_type, cell.source, list(cell.metadata.get("tags", []))) for cell in notebook.cells]


def digest(notebook: nbformat.NotebookNode) -> str:
    return hashlib.sha256(repr(cells_of(notebook)).encode()).hexdigest()[:16]


def execute(notebook: nbformat.NotebookNode, **environment: str) -> None:
    """Run every cell in a fresh kernel of this Python, in place."""
    client = NotebookClient(notebook, timeout=900, kernel_name="python3", record_timing=False, store_widget_state=False)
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
    client.execute(cwd=str(NOTEBOOKS), env=os.environ | environment)
