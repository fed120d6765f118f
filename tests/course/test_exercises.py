"""What must hold for every exercise. Select one lesson with `-k "01-"`."""

import ast
import inspect
import re
from pathlib import Path

import jax
import pytest

import shardlens as sl
from shardlens.course import Program, Spec, make_mesh
from shardlens.course.catalogue import lesson_modules

ROOT = Path(__file__).parents[2]


def load():
    """Every exercise that loads. `test_lesson_and_exercises_agree` fails for a lesson that does not."""
    for lesson in lesson_modules():
        try:
            yield from sl.exercises(lesson)
        except Exception:
            continue


ALL = list(load())


def each(exercises):
    return pytest.mark.parametrize("exercise", exercises, ids=lambda exercise: exercise.id)


@each(ALL)
def test_solution_passes_under_a_foreign_mesh(exercise):
    with jax.set_mesh(make_mesh({"foreign": 2}, "explicit")):
        result = exercise.check(exercise.solution)
    assert result.passed, result.message


@each(ALL)
def test_wrong_answers_fail_for_their_reason(exercise):
    assert exercise.wrong
    for wrong in exercise.wrong:
        result = exercise.check(wrong.answer)
        assert result.status == "not yet", result.message
        assert wrong.says and wrong.says in result.message


@each(ALL)
def test_junk_fails_without_raising(exercise):
    for junk in (object(), "<b>$junk$", lambda *arguments: 1 / 0):
        result = exercise.check(junk)
        assert result.status == "not yet" and result.message
    assert "not attempted" in exercise.check(...).message


@each([exercise for exercise in ALL if isinstance(exercise, Program) and exercise.harness is None])
def test_a_constant_fails(exercise):
    assert exercise.check(lambda *arguments: 1.0).status == "not yet"


@each(ALL)
def test_help_is_complete_and_hidden(exercise):
    assert len(exercise.hints) >= 2 and not isinstance(exercise.hints, str)
    assert inspect.getdoc(exercise.worked)
    assert ast.parse(exercise.solution_code()).body
    assert exercise.solution_code() in exercise.explain().text
    assert repr(exercise) == f"<Exercise {exercise.id}: {exercise.title}>"
    if isinstance(exercise, Program):
        assert exercise.reference or exercise.verify
        assert exercise.draws >= 2


@each([exercise for exercise in ALL if isinstance(exercise, Spec)])
def test_target_does_not_give_the_spec_away(exercise):
    assert not re.search(r"@|P\(", str(exercise.target()))


@pytest.mark.tpu
@each([exercise for exercise in ALL if isinstance(exercise, Program)])
def test_solution_keeps_its_budget_on_tpu(exercise):
    target = {1: "v5e:2x2", 2: "v5e:2x2", 4: "v5e:2x2", 8: "v5e:2x4"}[exercise.devices]
    told = exercise.check_traffic(exercise.solution, target)
    assert "sends" in told or exercise.budget is None


@pytest.mark.parametrize("lesson", lesson_modules(), ids=lambda lesson: f"{lesson}-lesson")
def test_lesson_and_exercises_agree(lesson):
    exercises = sl.exercises(lesson)
    assert all(re.fullmatch(rf"{lesson}(-[a-z0-9]+)+", exercise.id) for exercise in exercises)
    assert len({exercise.id for exercise in exercises}) == len(exercises)
    (script,) = (ROOT / "notebooks/src").glob(f"{lesson}_*.py")
    text = script.read_text(encoding="utf-8")
    headings = re.findall(r"^# ### Exercise (\d+\.\d+: .*)$", text, re.MULTILINE)
    assert headings == [f"{int(lesson)}.{k}: {exercise.title}" for k, exercise in enumerate(exercises, 1)]
    cells = [cell.strip() for cell in re.split(r"^# %%", text, flags=re.MULTILINE) if '"exercise"' in cell.split("\n")[0]]
    names = [inspect.getsource(exercise.worked).rpartition("return ")[2].strip() for exercise in exercises]
    checks = [f'sl.exercise("{exercise.id}").check({name})' for exercise, name in zip(exercises, names, strict=True)]
    assert [cell.splitlines()[-1] for cell in cells] == checks
    assert f'sl.tally("{lesson}")' in text
    assert max(exercise.devices for exercise in exercises) <= int(re.search(r"sl\.setup\(devices=(\d+)", text)[1])


def test_no_lesson_checks_another_lessons_exercise():
    for script in (ROOT / "notebooks/src").glob("[0-9]*.py"):
        checked = re.findall(r'^sl\.exercise\("(\d\d)-[^"]*"\)\.check', script.read_text(encoding="utf-8"), re.MULTILINE)
        assert set(checked) <= {script.name[:2]}, script.name
