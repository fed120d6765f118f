"""JAX and libtpu as hosts ship them, played by their metadata alone."""

import shutil
import subprocess
import sys

import pytest

import shardlens as sl
from shardlens.model.topology import Topology
from shardlens.runtime import requirements
from shardlens.runtime.compile.xla import CompileError, CompileJob
from shardlens.runtime.targets import target_compilers
from tests.facts import facts
from tools import colab

PINS = {"0.7.2": "0.0.23", "0.10.2": "0.0.42.*", "0.11.2": "0.0.48.*"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Puts packages of these versions first on the path, and gives the list of what pip is asked to install."""

    def install(jax, libtpu, pip_fails=False):
        pin = f'Requires-Dist: libtpu=={PINS[jax]}; extra == "tpu"\n'
        for name, version, more in (("jax", jax, pin), ("libtpu", libtpu, "")):
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}")
        asked = []

        def pip(command, **options):
            asked.append(command[-1])
            if command[-1].startswith("jax") and not pip_fails:  # That leaves the JAX which runs these tests.
                shutil.rmtree(tmp_path / f"jax-{jax}.dist-info")
            return subprocess.CompletedProcess(command, pip_fails, "", "no route to the index")

        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
        monkeypatch.setattr(subprocess, "run", pip)
        return asked

    return install


@pytest.mark.parametrize(
    ("jax", "libtpu", "installs"),
    [
        ("0.7.2", "0.0.17", ["jax[tpu]==0.10.2"]),  # Kaggle pins libtpu, and takes the JAX of the day.
        ("0.11.2", "0.0.17", ["libtpu==0.0.48.*"]),
        ("0.11.2", "0.0.50", []),  # Colab.
        ("0.10.2", "0.0.42.1", []),
    ],
)
def test_a_notebook_replaces_only_what_is_too_old(host, monkeypatch, jax, libtpu, installs):
    asked = host(jax, libtpu)
    monkeypatch.delitem(sys.modules, "jax")
    exec(colab.install_code("owner/name", "main"), {})
    assert asked == installs and "jax" not in sys.modules


def test_setup_gives_the_command_and_goes_on(host, capsys):
    host("0.11.2", "0.0.17")
    with pytest.warns(
        sl.ShardlensWarning, match=facts("0.0.17", "0.11.2", 'pip install "libtpu==0.0.48.*"', "restart")
    ):
        sl.setup(devices=8)
    assert capsys.readouterr().out == "Running on 8 CPU devices.\n"


def test_a_program_that_an_old_libtpu_refuses_gets_the_command_too(host, monkeypatch):
    def refuse(job):
        raise CompileError("Unsupported version")

    host("0.11.2", "0.0.17")
    monkeypatch.setattr(target_compilers, "compile_job", refuse)
    with pytest.raises(sl.ShardlensError, match=facts("Unsupported version", "libtpu==0.0.48.*")):
        target_compilers._compile(CompileJob("", None, None), Topology.parse("v5e:2x2"))


def test_a_library_of_the_users_own_is_not_judged_by_the_package(host, monkeypatch, tmp_path):
    host("0.11.2", "0.0.17")
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu" / "libtpu.so"))
    assert requirements.old_libtpu()
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "built" / "libtpu.so"))
    assert requirements.old_libtpu() is None


@pytest.mark.parametrize(("pip_fails", "says"), [(True, ("Internet", "no route")), (False, ("Restart",))])
def test_what_the_install_cell_cannot_fix_is_said(host, pip_fails, says):
    host("0.11.2", "0.0.17", pip_fails)
    with pytest.raises(sl.ShardlensError, match=facts(*says)):
        requirements.mend()
