"""Text reads the same however it was pasted, and its lines keep their numbers."""

import html
import json
import pprint
import re
import textwrap

import pytest

import shardlens as sl
from shardlens.readers import load_module
from shardlens.runtime.compat.executables import ParsedModule
from tests.facts import facts
from tests.readers.sample_modules import HLO, MLIR, TRAFFIC, read_program, traffic

pytestmark = pytest.mark.filterwarnings("error::shardlens.ShardlensWarning")
both = pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])


def prefixed(prefix):
    return lambda text: "".join(f"{prefix.format(n=n)}{line}\n" for n, line in enumerate(text.splitlines(), 1))


def wrapped_at(width):
    return lambda text: "".join(
        line[start : start + width] + "\n" for line in text.splitlines() for start in range(0, len(line) or 1, width)
    )


def after_line_3(extra):
    return lambda text: re.sub(r"\A(?:.*\n){3}", lambda match: match[0] + extra, text)


def at_once(*texts):
    logs = [prefixed(f"12:00:{{n:02}} (pid={70 + pid}) ")(text).splitlines(True) for pid, text in enumerate(texts)]
    return "".join(line for lines in zip(*logs, strict=True) for line in lines)


PROSE = "Hi! My module {is slow}, and I don't see why. The HloModule is below:\n\n"
MORE_PROSE = '\nThe "x = f(y)" call takes ages }.\nconstant = x[3]\nfor i in range(3): {\nThanks\n'
WAYS = {
    "prose": lambda text: PROSE + text + MORE_PROSE,
    "fence": lambda text: f"{PROSE}```text\n{text}```\n{MORE_PROSE}",
    "tight fence": lambda text: f"```{text.strip()}```",
    "python source": lambda text: f'import jax\nTEXT = """{text.strip()}"""\nprint(TEXT)\n',
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", text),
    "indented": prefixed("\t"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "curly quotes": lambda text: re.sub(r'"([^"\n]*)"', r"“\1”", text),
    "colours": lambda text: re.sub(r"(%\w+)", "\x1b[1;32m\\1\x1b[0m", text),
    "html": lambda text: f"<p>Look:</p><pre><code>{html.escape(text.strip())}</code></pre>",
    "quoted": lambda text: "On Monday you wrote:\n" + re.sub(r" +\n", "\n", prefixed("> ")(text)) + "Any idea?",
    "quoted twice": prefixed("> > "),
    "commented out": prefixed("# "),
    "slashed out": prefixed("// "),
    "diff": prefixed("+"),
    "pytest": prefixed("E       "),
    "glog": prefixed("I0102 12:00:{n:02}.123456    4711 compiler.cc:88] "),
    "logging": prefixed("2026-01-02 12:00:{n:02},117 - train - INFO - "),
    "ci": prefixed("2026-01-02T12:00:{n:02}.1234567Z "),
    "ray": prefixed("(Worker pid=4711, ip=10.0.0.{n}) "),
    "compose": prefixed("worker-1  | [rank0]: "),
    "cat -n": prefixed("{n:6}\t"),
    "editor": prefixed("{n:>3} │ "),
    "grep -n": prefixed("dump/step.txt:{n}:"),
    "one log call": lambda text: f"INFO:root:starting\nINFO:root:compiled: {text}INFO:root:done\n",
    "log between": after_line_3("W0102 12:00:00.1 47 memory.cc:9] low on memory {\n"),
    "wrapped": wrapped_at(80),
    "wrapped before a brace": wrapped_at(len(HLO.splitlines()[9]) - 1),
    "repr": repr,
    "repr with prose": lambda text: repr(f"""It's "slow", and 'big':\n{text}"""),
    "notebook output": lambda text: f"In [3]: compiled.as_text()\nOut[3]: {text!r}\n",
    "repr without quotes": lambda text: repr(text)[1:-1],
    "json": lambda text: json.dumps({"step": 1, "text": text, "next": "it's\n"}, indent=1),
    "repr in json": lambda text: json.dumps(repr(text)),
    "notebook file": lambda text: json.dumps({"outputs": [{"text": text.splitlines(True)}]}, indent=1),
    "pprint": pprint.pformat,
    "in quotes": lambda text: f'"{text.strip()}"',
    "c++ raw string": lambda text: f'const char* kText = R"({text.strip()})";\n',
    "csv cell": lambda text: 'run,text\n1,"' + text.replace('"', '""') + '"\n',
    "html breaks": lambda text: html.escape(text).replace("  ", "&nbsp;&nbsp;").replace("\n", "<br>"),
    "panel": lambda text: "".join(f"│ {line:400} │\n" for line in text.splitlines()),
    "list": lambda text: repr(text.splitlines()),
    "list with line ends": lambda text: f"Out[2]: {text.splitlines(True)}",
    "list after a comment": lambda text: repr(["// first\n", "\n", *text.splitlines(True)]),
    "json list": lambda text: json.dumps(text.splitlines(), indent=2),
    "json log": lambda text: "".join(
        json.dumps({"time": n, "message": line, "level": "info"}) + "\n" for n, line in enumerate(text.splitlines())
    ),
    "each line in quotes": lambda text: "".join(f'"{line}"\n' for line in text.splitlines()),
    "wrapped repr": lambda text: wrapped_at(100)(repr(text)),
    "wrapped, then quoted": lambda text: prefixed("> ")(wrapped_at(80)(text)),
    "two hosts in turn": lambda text: prefixed("[rank0]: ")(text) + prefixed("[rank1]: ")(text),
    "two hosts at once": lambda text: at_once(text, text),
    "twice": lambda text: f"{text}\nand again:\n{text}",
}


@both
@pytest.mark.parametrize("way", WAYS)
def test_pasted_text_reads_like_clean_text(text, way):
    assert traffic(read_program(WAYS[way](text))) == TRAFFIC


@both
@pytest.mark.parametrize("way", ["prose", "fence", "crlf", "quoted", "glog", "cat -n", "log between", "wrapped"])
def test_line_numbers_are_those_of_the_pasted_text(text, way):
    pasted = WAYS[way](text)
    for collective in read_program(pasted).collectives:
        assert re.search(collective.kind.replace("-", "[-_]"), pasted.splitlines()[collective.text_line - 1])


@pytest.mark.parametrize("way", WAYS)
def test_mlirs_own_parser_accepts_what_is_loaded(way):
    language, text = load_module(WAYS[way](MLIR))
    assert language == "mlir"
    assert ParsedModule(text).argument_types()


@both
def test_mixed_lines_of_different_modules_are_refused(text):
    with pytest.raises(sl.ShardlensError, match=r"several processes.* line [24] differs"):
        read_program(at_once(text, text.replace("4x8", "4x9").replace("[4,8]", "[4,9]")))


def test_a_repeated_line_of_mlir_is_not_counted_twice_in_silence():
    line = line_with(MLIR, "all_gather")
    with pytest.warns(sl.ShardlensWarning, match="Line 7 defines %1 again"):
        read_program(MLIR.replace(line, f"{line}\n{line}"))


def test_an_escaped_fragment_in_a_log_keeps_its_first_line():
    fragment = "\\n".join(line_with(HLO, words).partition(", metadata")[0] for words in ("all-gather(", "all-reduce("))
    assert [each.kind for each in read_program(f"worker-1 | {fragment}").collectives] == ["all-gather", "all-reduce"]


def test_a_module_cut_after_its_header_is_not_closed_by_prose():
    with pytest.warns(sl.ShardlensWarning, match="truncated|out of place"):
        read_program(line_with(MLIR, "module @") + "\nIt ends there }.\n")


@both
def test_clean_text_is_not_copied(text):
    assert load_module(text)[1] is text


def test_mlir_may_be_broken_at_any_space_outside_strings():
    broken = re.sub(r'("[^"\n]*")| ', lambda match: match[1] or "\n", MLIR.split("\n", 1)[1].rsplit("\n#loc2")[0])
    assert [row[:4] for row in traffic(read_program(broken))] == [row[:4] for row in TRAFFIC]


def test_functions_without_a_module_keep_their_comments_and_wrapped_lines():
    functions = MLIR[MLIR.index("  sdy.mesh") : MLIR.index("} loc(#loc1)")]
    checked = re.sub(r"(?m)^(.*= .*)$", r"// CHECK: \1\n\1", functions.replace(" manual_axes", "\n\n manual_axes"))
    program = read_program(f"{PROSE}{checked}{MORE_PROSE.replace('}', '')}")
    assert [row[:4] for row in traffic(program)] == [row[:4] for row in TRAFFIC]


def line_with(text, words):
    return next(line for line in text.splitlines() if words in line)


@pytest.mark.parametrize("line", [line_with(HLO, " all-gather("), line_with(MLIR, "all_gather")], ids=["hlo", "mlir"])
@pytest.mark.parametrize("frame", ["{}", "I see\n{}\nand wonder why.", "`{}`", "step.txt:41:{}", "It is this one: {}"])
def test_one_line_is_a_fragment(line, frame):
    program = read_program(frame.format(line.strip()))
    assert [row[:4] for row in traffic(program)] == [TRAFFIC[0][:4]]
    assert "fragment" in program.notes[0]


@both
def test_a_line_quoted_after_its_module_counts_once(text):
    quoted = line_with(text, "replica_groups=[2,2]" if text is HLO else "all_gather")
    assert traffic(read_program(f"{text}\nThe slow one is\n{quoted}\nWhy?")) == TRAFFIC


@both
def test_a_collective_outside_the_module_is_not_lost_in_silence(text):
    stray = "And also all-to-all(%z), replica_groups={{0,1,2,3}}"
    with pytest.warns(sl.ShardlensWarning, match=facts(f"Line {text.count(chr(10)) + 1}", "collective", "left out")):
        assert traffic(read_program(text + stray)) == TRAFFIC


def test_of_several_modules_the_compiled_one_is_read_and_the_others_are_named():
    line = MLIR.count("\n") + 1
    with pytest.warns(sl.ShardlensWarning, match=facts("2 modules", "only", f"line {line}", "line 2")):
        program = read_program(MLIR + HLO)
    assert (program.language, traffic(program)) == ("hlo", TRAFFIC)
    assert "2 modules" in program.notes[-1]


def test_each_of_two_mlir_modules_keeps_its_own_locations():
    other = MLIR.replace("modèle.py", "other.py")
    with pytest.warns(sl.ShardlensWarning, match="2 modules"):
        assert traffic(read_program(other + MLIR)) == TRAFFIC


def test_a_module_quoted_in_an_hlo_header_is_no_second_module():
    table = ', origin_recovery_table={\n  {"a"} : {"b"},\n  "\n    HloModule inner, x=1\n' + textwrap.indent(
        'ENTRY %r (p: f32[2]) -> f32[2] {\n  ROOT %p = f32[2]{0} parameter(0)\n}\n"\n}', "  "
    )
    assert traffic(read_program(HLO.replace("num_partitions=4", "num_partitions=4" + table))) == TRAFFIC


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("Is an all-reduce(x) in this module {slow}?\nThe HloModule is long.", "holds no HLO or MLIR"),
        ("import jax\nx = jax.numpy.ones(3)\ny = f(x)\n", "holds no HLO or MLIR"),
        ("{ lambda ; a:f32[4]. let b:f32[4] = psum[axes=('i',)] a in (b,) }", "holds no HLO or MLIR"),
    ],
)
def test_text_with_no_program_is_refused(text, says):
    with pytest.raises(sl.ShardlensError, match=says):
        read_program(text)
