"""Exercises that JAX and its compiler check, with hints and worked solutions."""

from shardlens.course.base import Custom, Exercise, Wrong
from shardlens.course.catalogue import exercise, exercises, tally
from shardlens.course.inputs import Input
from shardlens.course.meshes import make_mesh
from shardlens.course.prediction import Prediction
from shardlens.course.program import Program, Scale
from shardlens.course.results import Mistake
from shardlens.course.spec import Spec
from shardlens.course.values import require_values

__all__ = [
    "Custom",
    "Exercise",
    "Input",
    "Mistake",
    "Prediction",
    "Program",
    "Scale",
    "Spec",
    "Wrong",
    "exercise",
    "exercises",
    "make_mesh",
    "require_values",
    "tally",
]
