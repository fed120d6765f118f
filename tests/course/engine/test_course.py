"""What all kinds of exercise share: stubs, hints, solutions, the tally, the list, and how they display."""

import functools
import os
import subprocess
import sys

import jax
import pytest
from IPython.core.formatters import DisplayFormatter
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.course import Custom, Mistake
from shardlens.course.checks.verdicts import Result
from shardlens.course.engine import catalogue


def worked():
    """Twice is `x + x`."""

    # No product is needed.
    def double(x):
        return x + x

    return double


def judge(double):
    if double(2) != 4:
        raise Mistake("That is not twice.")
    return "That is twice."


@pytest.fixture
def exercise():
    return Custom("99-double", "Double it", worked=worked, hints=("Add.", "To itself."), wrong=(), judge=judge)


def only_dots(x): ...


def only_words(x):
    """To do."""


def a_blank_argument(x):
    return max(x, ...)


def calls_a_stub(x):
    return 2 * only_dots(x)


def not_implemented(x):
    raise NotImplementedError


@pytest.mark.parametrize(
    "stub",
    [
        ...,
        {"a": 1, "b": (2, ...)},
        P("x", ...),
        only_dots,
        only_words,
        a_blank_argument,
        calls_a_stub,
        not_implemented,
        lambda x: max(x, ...),
        functools.partial(max, ...),
        jax.jit(a_blank_argument),
        jax.shard_map(only_dots, in_specs=P(), out_specs=P()),
    ],
)
def test_an_untouched_stub_is_not_attempted(exercise, stub):
    result = exercise.check(stub)
    assert not result.passed
    assert repr(result) == (
        '○ Not attempted\nReplace each `...` and run the cell again. Stuck? Run `sl.exercise("99-double").hint()`.'
    )
    assert "not attempted" in result.message


def test_dots_in_an_index_are_no_blank(exercise):
    def double(x):
        return 2 * jax.numpy.array([x])[..., 0]

    assert repr(exercise.check(double)) == "✓ Passed\nThat is twice."


def test_an_answer_that_holds_itself_or_exits_is_only_wrong(exercise):
    endless = []
    endless.append(endless)
    assert exercise.check(endless).status == "not yet"
    assert "SystemExit" in exercise.check(lambda x: sys.exit()).message


def test_a_long_error_is_cut_short(exercise):
    def shout(x):
        raise ValueError(("a" * 5000 + "\n") * 500)

    assert len(exercise.check(shout).message) < 8000


def test_hints_come_one_at_a_time_and_end_by_naming_the_solution(exercise):
    assert exercise.hint().text == '**Hint 1 of 2.** Add.\n\nFor the next hint, run `sl.exercise("99-double").hint(2)`.'
    second = exercise.hint().text
    assert "Add." in second and "To itself." in second and second.endswith('`sl.exercise("99-double").explain()`.')
    assert exercise.hint().text == second


def test_running_a_check_and_its_hint_again_uses_up_no_hint(exercise):
    for _ in range(3):
        exercise.check(abs)
        assert "To itself." not in exercise.hint().text
    assert "To itself." in exercise.hint(2).text and "To itself." not in exercise.hint(1).text
    with pytest.raises(sl.ShardlensError, match="from 1 to 2"):
        exercise.hint(0)


def test_the_worked_solution_is_its_code_and_then_its_reasoning(exercise):
    code = "# No product is needed.\ndef double(x):\n    return x + x"
    assert exercise.explain().text == f"**Double it**\n\n```python\n{code}\n```\n\nTwice is `x + x`."
    assert exercise.check(exercise.solution).passed


@pytest.fixture
def displayed(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda thing, **options: shown.append(thing))
    return shown


def test_a_verdict_shows_a_learners_text_as_text_and_then_its_picture(displayed):
    Result("not yet", "<script>$x$\x1b[2J `a<b`\n    code <i>", lambda: "picture")._ipython_display_()
    card, picture = displayed
    assert "<script>" not in card["text/html"] and "<i>" not in card["text/html"]
    assert "<code>a&lt;b</code>" in card["text/html"]
    assert "\x1b" not in card["text/plain"] and picture == "picture"


def test_a_picture_that_cannot_be_drawn_does_not_stop_the_notebook(displayed, capsys):
    Result("not yet", "Wrong.", lambda: 1 / 0)._ipython_display_()
    assert len(displayed) == 1 and "There is no picture of this answer" in capsys.readouterr().out


def test_the_tally_keeps_a_pass_and_else_follows_the_latest_check():
    first, second, *rest = sl.exercises("01")
    for each, answer in [(first, first.solution), (first, None), (second, None), *((e, ...) for e in rest)]:
        each.check(answer)
    assert repr(sl.tally(1)).splitlines()[:4] == [
        "○ Lesson 1: 1 of 7 exercises passed",
        "✓ 1.1 Predict a shard: passed",
        "✗ 1.2 Four tiles: not yet",
        "○ 1.3 Four stripes: not attempted",
    ]


def test_the_list_shows_ids_and_titles_and_no_answer():
    listed = sl.exercises()
    shown, _ = DisplayFormatter().format(listed)
    assert len(shown["text/plain"].splitlines()) == len(listed)
    assert all(each.id in shown[form] for each in listed for form in ("text/plain", "text/html"))
    assert not any(each.solution_code() in text for each in listed for text in shown.values())


@pytest.mark.parametrize(
    ("id", "says"),
    [("01-four-tile", "Did you mean '01-four-tiles'"), ("1.2", "Did you mean '01-four-tiles'?"), (None, "lists them")],
)
def test_an_unknown_id_gets_a_suggestion(id, says):
    with pytest.raises(sl.ShardlensError, match="There is no exercise") as error:
        sl.exercise(id)
    assert says in str(error.value)


def test_an_unknown_lesson_is_told_the_known_ones():
    with pytest.raises(sl.ShardlensError, match=r"Lesson '98' has no exercises\. These lessons do: .*01, 02"):
        sl.tally(98)


def test_a_lesson_that_fails_to_load_is_named_and_the_others_are_listed(monkeypatch):
    modules = {"01": catalogue.lesson_modules()["01"], "02": "shardlens.course.lessons.missing"}
    monkeypatch.setattr(catalogue, "lesson_modules", lambda: modules)
    with pytest.warns(sl.ShardlensWarning, match="Lesson 02 is left out"):
        assert sl.exercises() == sl.exercises("01")


def test_a_bare_script_lists_without_starting_jax_and_checks_without_setup():
    script = """
import sys
import shardlens as sl
from shardlens.runtime.compat.backends import jax_has_started
sl.exercises()
repr(sl.progress())
assert not jax_has_started() and "optax" not in sys.modules
exercise = sl.exercise("02-centre-a-batch")
print(exercise.check(exercise.solution).passed)
"""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.returncode) == ("True\n", 0), done.stderr
