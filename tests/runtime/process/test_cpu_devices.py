"""An answer gets the same verdict on a host with eight chips. The devices of a second CPU client play the chips."""

import dataclasses
import threading

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardlens as sl
from shardlens.api import inspection
from shardlens.course import Custom, Mistake, make_mesh
from shardlens.runtime.compat import backends
from tests.facts import assert_facts

WIRED = [0, 1, 2, 3, 7, 6, 5, 4]
COMMON = {"worked": lambda: 0, "hints": (), "wrong": ()}


@pytest.fixture
def chips(monkeypatch):
    chips, devices, make = backends.new_cpu_devices(8), jax.devices, jax.make_mesh

    def make_mesh(shape, names, axis_types=None, *, devices=None):
        count = int(np.prod(shape))
        order = WIRED if count == 8 else [0, 1, 3, 2][:count]
        return make(shape, names, axis_types, devices=[(devices or chips)[i] for i in order])

    monkeypatch.setattr(jax, "devices", lambda backend=None: devices(backend) if backend else chips)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "make_mesh", make_mesh)
    monkeypatch.setattr(inspection, "inspect", lambda *args, **kwargs: pytest.fail("The chips' compiler was asked."))
    return chips


# The TPU compiler would let a wrong answer of each of these through.
@pytest.mark.parametrize(
    "name",
    ["04-matmul", "07-out-of-the-loop", "08-four-products", "08-one-sum-a-step", "09-fewer-bytes", "10-three-best"],
)
def test_solutions_pass_and_wrong_answers_fail(chips, name):
    exercise = sl.exercise(name)
    result = exercise.check(exercise.solution)
    assert result.passed, result.message
    for wrong in exercise.wrong:
        result = exercise.check(wrong.answer)
        assert not result.passed
        assert_facts(result.message, wrong.says, "CPU devices")


def test_meshes_and_arrays_arrive_as_made_without_chips(chips):
    def judge(answer):
        made, by_hand, x, last = answer
        assert made == make_mesh({"a": 2, "b": 4}) and x.sharding.mesh == made
        shards = {shard.device.id: shard.data.tolist() for shard in x.addressable_shards}
        return repr((by_hand.device_ids.tolist(), shards[4], (x + 1).sum().item(), last == jax.devices()[7]))

    made = make_mesh({"a": 2, "b": 4})
    assert made.device_ids.ravel().tolist() == WIRED
    x = jax.device_put(np.arange(8), NamedSharding(made, P(("a", "b"))))
    answer = made, Mesh(chips[3::-1], "x"), x, chips[7]
    assert (
        Custom("99-arrives", "Arrives", judge=judge, **COMMON).check(answer).message == "([3, 2, 1, 0], [4], 36, True)"
    )


def test_an_abstract_mesh_forgets_its_kind_of_chip(chips):
    plain = make_mesh({"x": 4}).abstract_mesh
    kind = dataclasses.replace(plain.abstract_device, device_kind="TPU v5 lite")
    answer = AbstractMesh(plain.axis_sizes, plain.axis_names, plain.axis_types, abstract_device=kind)
    exercise = Custom("99-kind", "Kind", judge=lambda mesh: repr(mesh == make_mesh({"x": 4}).abstract_mesh), **COMMON)
    assert answer != plain and exercise.check(answer).message == "True"


def test_an_answer_that_cannot_leave_is_told_that_it_ran_on_the_chips(chips):
    def judge(answer):
        raise Mistake("No.")

    result = Custom("99-stays", "Stays", judge=judge, **COMMON).check(threading.Lock())
    assert_facts(result.message, "No.", "checked on your chips")


def test_a_jax_that_was_started_without_cpu_devices_can_check(chips, monkeypatch):
    def devices(backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return chips

    monkeypatch.setattr(jax, "devices", devices)
    monkeypatch.setattr(backends, "devices_by_backend", lambda: {"tpu": chips})
    exercise = Custom("99-alone", "Alone", judge=lambda mesh: repr(mesh.device_ids.tolist()), **COMMON)
    assert exercise.check(make_mesh({"x": 4})).message == "[0, 1, 2, 3]"
