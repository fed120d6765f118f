"""Each lesson runs with its worked solutions pasted in, and survives being run again. Select one with `-k "01-"`."""

import copy
import re

import jupytext
import pytest
from nbformat.v4 import new_notebook

import shardlens as sl
from shardlens.course.catalogue import lesson_modules
from tools.lessons import SCRIPTS, execute, lesson_names


def tags(cell):
    return cell.metadata.get("tags", ())


def solved(cell):
    """An exercise's cell with the code that `.explain()` shows pasted above its last line, the check."""
    cell = copy.deepcopy(cell)
    if "exercise" in tags(cell):
        stub, _, check = cell.source.rpartition("\n")
        explained = sl.exercise(re.match(r'sl\.exercise\("(.*?)"\)', check)[1]).explain().text
        cell.source = "\n".join([stub, re.search(r"```python\n(.*?)\n```", explained, re.DOTALL)[1], check])
    return cell


def printed(cell):
    return "".join(output.get("text", output.get("data", {}).get("text/plain", "")) for output in cell.outputs)


@pytest.mark.parametrize("name", lesson_names(), ids=lambda name: name.replace("_", "-"))
def test_lesson_is_solved_by_its_solutions_and_can_be_run_again(name):
    cells = [cell for cell in jupytext.read(SCRIPTS / f"{name}.py", fmt="py:percent").cells if cell.cell_type == "code"]
    first, again = [solved(cell) for cell in cells], copy.deepcopy(cells)
    # From the last cell to the first, so that every cell meets the names that later cells have bound.
    for cell in again:
        cell.id += "-again"
    notebook = new_notebook(cells=first + again[::-1])
    execute(notebook, JAX_PLATFORMS="cpu")

    first, again = notebook.cells[: len(cells)], notebook.cells[len(cells) :][::-1]
    for once, twice in zip(first, again, strict=True):
        if "exercise" in tags(once):
            assert "✓ Passed" in printed(once), f"{once.source}\n{printed(once)}"
            assert "○ Not attempted" in printed(twice), f"{twice.source}\n{printed(twice)}"
        elif "nbval-ignore-output" not in tags(once):
            assert printed(twice) == printed(once), f"This cell prints something else when run again:\n{once.source}"
    if name[:2] in lesson_modules():
        total = len(sl.exercises(name[:2]))
        assert any(f"{total} of {total} exercises passed" in printed(cell) for cell in first)
