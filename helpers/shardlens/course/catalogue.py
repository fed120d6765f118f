"""Finding exercises. A lesson's file is loaded only when one of its exercises is asked for."""

import difflib
import importlib
import re
from functools import cache
from pathlib import Path

from shardlens.course.base import Exercise
from shardlens.course.results import Tally
from shardlens.model.errors import ShardlensError


def exercise(id: str) -> Exercise:
    """The exercise with this id, such as "01-split-rows". It has `.check(answer)`, `.hint()` and `.explain()`."""
    name = str(id)
    lesson = name.partition("-")[0].zfill(2)
    known = {each.id: each for each in exercises(lesson if lesson in lesson_modules() else None)}
    if name in known:
        return known[name]
    near = difflib.get_close_matches(name, known, cutoff=0.5)
    cure = f"Did you mean {' or '.join(map(repr, near))}?" if near else "sl.exercises() lists them all."
    raise ShardlensError(f"There is no exercise {id!r}. {cure}")


def exercises(lesson: str | int | None = None) -> list[Exercise]:
    """Every exercise in the order of the course, or those of one lesson."""
    modules = lesson_modules()
    if lesson is None:
        return [each for number in modules for each in exercises(number)]
    number = str(lesson).zfill(2)
    if number not in modules:
        raise ShardlensError(f"Lesson {lesson!r} has no exercises. These lessons do: {', '.join(modules)}.")
    return list(importlib.import_module(modules[number]).EXERCISES)


def tally(lesson: str | int) -> Tally:
    """Which of a lesson's exercises passed their latest check in this process."""
    number = str(lesson).zfill(2)
    listed = enumerate(exercises(number), 1)
    return Tally(number, tuple((each.status, f"{int(number)}.{k} {each.title}") for k, each in listed))


@cache
def lesson_modules() -> dict[str, str]:
    """The module of each lesson, by its number, found without importing any."""
    found = {}
    for path in (Path(__file__).parent / "lessons").glob("*.py"):
        if match := re.search(r'^LESSON = "(\d\d)"', path.read_text(encoding="utf-8"), re.MULTILINE):
            found[match[1]] = f"shardlens.course.lessons.{path.stem}"
    return dict(sorted(found.items()))
