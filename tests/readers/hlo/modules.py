"""Small HLO modules to build tests from."""

import warnings

import shardlens as sl

ADD = """%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(%a, %b)
}
"""
PAIRS = "channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true"
SUM = f"{PAIRS}, to_apply=%add"


def computation(name, *lines, entry=False):
    """Its last line is its root."""
    body = "".join(f"  {line}\n" for line in (*lines[:-1], f"ROOT {lines[-1]}"))
    return f"{'ENTRY ' * entry}%{name} {{\n{body}}}\n"


def module(*lines, before=(), header="num_partitions=4", shape="f32[6,4]"):
    """An entry of `lines`, which may use the parameter %x, after the computations `before`."""
    entry = computation("main", f"%x = {shape} parameter(0)", *lines, entry=True)
    return "\n".join([f"HloModule m, is_scheduled=true, {header}\n", ADD, *before, entry])


def loop(name, *body, start="0", test="LT", bound="5", step="1", counter="s32", stated=""):
    """The computations and the lines of a loop over (counter, %x). `body` gets %v and must define %next."""
    state = f"({counter}[], f32[6,4])"
    opening = f"%s = {state} parameter(0)", f"%i = {counter}[] get-tuple-element(%s), index=0"
    condition = computation(
        f"{name}.test",
        *opening,
        f"%n = {counter}[] constant({bound})",
        f"%go = pred[] compare(%i, %n), direction={test}",
    )
    trip = computation(
        f"{name}.body",
        *opening,
        "%v = f32[6,4] get-tuple-element(%s), index=1",
        f"%step = {counter}[] constant({step})",
        f"%j = {counter}[] add(%i, %step)",
        *body,
        f"%t = {state} tuple(%j, %next)",
    )
    lines = (
        f"%start = {counter}[] constant({start})",
        f"%first = {state} tuple(%start, %x)",
        f"%{name} = {state} while(%first), condition=%{name}.test, body=%{name}.body{stated}",
    )
    return (condition, trip), lines


def read(text, **options):
    """Fails on a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return sl.read(text, **options)


def only(text):
    (collective,) = read(text).collectives
    return collective


def traffic(report):
    return [(c.kind, c.operand_bytes, c.result_bytes, c.count) for c in report.collectives]
