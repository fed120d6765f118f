"""Each lesson keeps its claims, is solved by its solutions, and survives reruns and edits. Select one with `-k 01-`.

A target is compiled by its own compiler where that is installed, and else by the stand-in.
"""

import copy
import re

import jupytext
import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_notebook

import shardlens as sl
from tools.lessons import (
    CLAIM,
    EDIT,
    NOTEBOOKS,
    UNINVITED,
    code_of,
    differs_from_stored,
    edited,
    edits_in,
    execute,
    lesson_names,
    script_cells,
    tags,
    without,
)
from tools.notebooks import normalise

NAMES = lesson_names()[::-1]
"""The later lessons take longest, so they start first."""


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


def shown(cell):
    return printed(cell), [output.data.get("image/png") for output in cell.outputs if "data" in output]


def steady(cell):
    """Whether it is a learner's cell whose output does not depend on the clock or on the exercises."""
    return bool(without([cell], CLAIM, EDIT, "exercise", "timing")) and "sl.tally(" not in cell.source


def edited_runs(code, each_alone):
    """The edits of each run, and its cells by their position."""

    def tagged(edit, tag):
        return tag in tags(code[edit.position])

    edits = [edit for edit in edits_in(code) if each_alone or not tagged(edit, "slow")]
    alone = [edit for edit in edits if each_alone or tagged(edit, "alone")]
    together = [edit for edit in edits if edit not in alone]
    groups = [[edit for edit in together if tagged(edit, UNINVITED) == uninvited] for uninvited in (False, True)]
    start = len(code)
    for group in filter(None, [*groups, *([edit] for edit in alone)]):
        start = min(start, *(edit.start for edit in group))  # Also undoes the edits of the run before.
        declared = {edit.position for edit in group}
        end = max(declared) + 1 if tagged(group[0], UNINVITED) else len(code)
        cells = list(enumerate(edited(code, group)))[start:end]
        yield group, {at: cell for at, cell in cells if at in declared or without([cell], CLAIM, EDIT)}


def run_solved(code, progress, each_alone=False):
    """Returns the cells of the run with the solutions."""
    first = [solved(cell) for cell in code]
    again = {at: copy.deepcopy(cell) for at, cell in enumerate(code) if without([cell], CLAIM, EDIT)}
    runs = list(edited_runs(code, each_alone))
    # From the last cell to the first, so that every cell meets the names that later cells have bound.
    cells = [*without(first, EDIT), *reversed(again.values()), *(cell for _, run in runs for cell in run.values())]
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    notebook = new_notebook()
    notebook.cells.extend(cells)
    quick = {} if each_alone else {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # The same HLO, with slower machine code.
    execute(notebook, JAX_PLATFORMS="cpu", SHARDLENS_PROGRESS=str(progress), **quick)

    for at, twice in again.items():
        once = first[at]
        if "exercise" in tags(once):
            assert "✓ Passed" in printed(once), f"{once.source}\n{printed(once)}"
            assert "○ Not attempted" in printed(twice), f"{twice.source}\n{printed(twice)}"
        elif steady(once) and "nbval-ignore-output" not in tags(once):
            assert printed(twice) == printed(once), f"This cell prints something else when run again:\n{once.source}"
    for edits, run in runs:
        for edit in edits:
            watched = [at for at in range(edit.start, edit.position) if steady(code[at])]
            changed = [shown(run[at]) not in (shown(first[at]), shown(again[at])) for at in watched]
            assert any(changed), f"No output changes: {edit.changes}"
    return first


def assert_as_stored(name, cells):
    """What does not depend on the exercises prints what the notebook stores, on every JAX."""
    ran = new_notebook()
    ran.cells.extend(without(cells, CLAIM, EDIT))
    normalise(ran)
    stored = code_of(nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells)
    for now, then in zip(ran.cells, stored, strict=True):
        if steady(then) and "nbval-ignore-output" not in tags(then) and ".port()" not in then.source:
            assert printed(now) == printed(then), f"This cell prints something else than is stored:\n{now.source}"


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.replace("_", "-"))
def test_claims_solutions_reruns_and_edits(name, tmp_path):
    cells = run_solved(code_of(script_cells(name)), tmp_path / "progress")
    if own := sum("exercise" in tags(cell) for cell in cells):
        assert any(re.search(rf": {own} of \d+ \w+ passed", printed(cell)) for cell in cells)
    if not differs_from_stored(str(cells)):
        assert_as_stored(name, cells)


def names_a_gpu(name):
    return any(re.search(r'"(?:a100|h100|h200|b200)[:"]', cell.source) for cell in code_of(script_cells(name)))


@pytest.mark.gpu
@pytest.mark.gpu_lesson
@pytest.mark.parametrize("name", list(filter(names_a_gpu, NAMES)), ids=lambda name: name.replace("_", "-"))
def test_claims_and_solutions_with_the_gpus_compiler(name):
    notebook = new_notebook()
    notebook.cells.extend(map(solved, without(code_of(script_cells(name)), EDIT)))
    execute(notebook, JAX_PLATFORMS="cpu", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    for cell in notebook.cells:
        assert "exercise" not in tags(cell) or "✓ Passed" in printed(cell), f"{cell.source}\n{printed(cell)}"


@pytest.mark.edits
@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.replace("_", "-"))
def test_each_edit_alone(name, tmp_path):
    run_solved(code_of(script_cells(name)), tmp_path / "progress", each_alone=True)


@pytest.mark.parametrize(
    ("tag", "cell", "error", "says"),
    [
        (CLAIM, "assert size == 3", CellExecutionError, "size == 3"),
        (EDIT, '{"size = 2": "size = 0"}', CellExecutionError, "ZeroDivisionError"),
        (EDIT, '{"size = 2": "size = 1 + 1"}', AssertionError, "No output changes"),
        (EDIT, '{"width = 2": "width = 3"}', ValueError, "not 0 times"),
        (f'{EDIT}", "{UNINVITED}', '{"size = 2": "size = 4"}\nassert size == 2', CellExecutionError, "size == 2"),
    ],
)
def test_a_false_claim_or_a_broken_edit_fails(tmp_path, tag, cell, error, says):
    script = f'# %%\nsize = 2\nprint(8 / size)\n\n# %% tags=["{tag}"]\n{cell}\n'
    with pytest.raises(error, match=says):
        run_solved(jupytext.reads(script, fmt="py:percent").cells, tmp_path / "progress")
