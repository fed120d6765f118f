"""Sync each lesson's script and notebook, run it, and store its outputs: `python -m tools.notebooks [NN ...]`."""

import re
import sys
from pathlib import Path

import jax
import jupytext
import nbformat
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_notebook

from tools.lessons import NOTEBOOKS, SCRIPTS, digest, execute, lesson_names

WRITER = "0.10.2"
"""The JAX that writes the stored outputs: the one version that every supported Python can install."""

_FORMAT = {"extension": ".py", "format_name": "percent"}
_FILTERS = {"notebook_metadata_filter": "-all", "cell_metadata_filter": "tags,-all"}
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_VOLATILE = [
    (re.compile(r"[^\s\"'(]*/ipykernel_\d+/\d+\.py"), "<cell>"),
    (re.compile(r"[^\s\"'(]*/site-packages/"), "site-packages/"),
    (re.compile(r"[^\s\"'(]*/helpers/shardlens/"), "shardlens/"),
    (re.compile(r"(?<= at 0x)[0-9a-f]+"), "..."),
]


def sync(script: Path, stored: Path) -> nbformat.NotebookNode:
    """The lesson as last edited, in either file; the script is brought up to date.

    The notebook remembers a digest of its cells, which tells which side changed where file times cannot.
    """
    from_script = jupytext.read(script, fmt="py:percent") if script.exists() else None
    notebook = nbformat.read(stored, 4) if stored.exists() else None
    if from_script and (not notebook or digest(from_script) == digest(notebook)):
        return from_script
    last = notebook.metadata.get("shardlens", {}).get("synced")
    if from_script and digest(notebook) == last:
        return from_script
    if from_script and digest(from_script) != last:
        sys.exit(
            f"{stored.name} and {script.name} have both been edited. Put your changes in one and delete the other."
        )
    bare = new_notebook(cells=notebook.cells, metadata={"jupytext": dict(_FILTERS)})
    script.write_text(jupytext.writes(bare, fmt=dict(_FORMAT)), "utf-8")
    return jupytext.read(script, fmt="py:percent")


def _scrub(text: str) -> str:
    for pattern, replacement in _VOLATILE:
        text = pattern.sub(replacement, text)
    return text


def normalise(notebook: nbformat.NotebookNode) -> None:
    """Remove whatever differs from run to run."""
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number:03}"
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if cell.metadata.get("tags") else {})
        outputs = []
        for output in cell.get("outputs", ()):
            if output.output_type == "stream" and outputs and outputs[-1].get("name") == output.name:
                outputs[-1].text += output.text
            else:
                outputs.append(output)
        for output in outputs:
            if "text" in output:
                output.text = _scrub(output.text)
            data = output.get("data", {})
            data.pop(_WIDGET_VIEW, None)  # Its model dies with the kernel; the picture beside it stays.
            data.update({kind: _scrub(value) for kind, value in data.items() if kind.startswith("text/")})
        if outputs:
            cell.outputs = outputs
    notebook.metadata = nbformat.from_dict(
        {
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "language_info": {"name": "python", "pygments_lexer": "ipython3"},
            "shardlens": {"jax": jax.__version__, "synced": digest(notebook)},
        }
    )


def keep_timings(notebook: nbformat.NotebookNode, before: nbformat.NotebookNode) -> None:
    """No two runs take equally long, so a cell tagged `timing` keeps its stored output until its code changes."""
    stored = {cell.source: cell.outputs for cell in before.cells if cell.get("outputs")}
    for cell in notebook.cells:
        if "timing" in cell.metadata.get("tags", ()):
            cell.outputs = stored.get(cell.source, cell.outputs)


def main(prefixes: list[str]) -> None:
    if jax.__version__ != WRITER:
        sys.exit(f"JAX {WRITER} writes the notebooks, and this is JAX {jax.__version__}. Run `make notebooks`.")
    for name in lesson_names(prefixes):
        stored = NOTEBOOKS / f"{name}.ipynb"
        notebook = sync(SCRIPTS / f"{name}.py", stored)
        try:
            execute(notebook, JAX_PLATFORMS="cpu")
        except CellExecutionError as error:
            sys.exit(f"{name} failed, and its notebook is left as it was.\n{error}")
        if stored.exists():
            keep_timings(notebook, nbformat.read(stored, 4))
        normalise(notebook)
        nbformat.write(notebook, stored)
        print(f"wrote {stored.name} ({stored.stat().st_size // 1000} kB)")


if __name__ == "__main__":
    main(sys.argv[1:])
