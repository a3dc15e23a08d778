"""What pip builds and installs, from a copy of the sources and away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.workers import ROOT, Bus, ProcessWorker

FOLDERS = ("harness", "plugins", "templates")
LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", ".*")


def run(*command, **options):
    done = subprocess.run(command, text=True, capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(kind, source, **environment):
    hook = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", hook, cwd=source, env=os.environ | environment)
    [built] = (source / "dist").iterdir()
    return built


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that .dockerignore lets through, so that this tests that list too."""
    copy = tmp_path_factory.mktemp("source")
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    for name in (line[1:] for line in lines if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=LEFTOVERS)
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(build("sdist", source)) as archive:
        archive.extractall(folder, filter="data")
    [unpacked] = folder.iterdir()
    return unpacked


@pytest.fixture(scope="module")
def installed(sdist, tmp_path_factory):
    """The wheel that the sdist gives on a machine with no C compiler, unpacked."""
    folder = tmp_path_factory.mktemp("installed")
    with zipfile.ZipFile(build("wheel", sdist, CC=str(folder / "no-compiler"))) as wheel:
        wheel.extractall(folder)
    return folder


def test_the_sdist_holds_the_c_sources(source, sdist):
    kernels = "harness/llmbus/kernels/c"
    assert "module.c" in files_in(source / kernels)
    assert files_in(sdist / kernels) == files_in(source / kernels)


def test_the_wheel_holds_every_module_and_data_file(source, installed):
    wanted = {name for folder in FOLDERS for name in files_in(source / folder)}
    wanted = {name for name in wanted if "/kernels/c/" not in name and ".egg-info/" not in name}
    assert {".py", ".toml", ".lua"} <= {Path(name).suffix for name in wanted}
    assert wanted - files_in(installed) == set()


def pulled_in(distribution, extras):
    names = set()
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            if requirement.name != distribution.name:
                names.add(canonicalize_name(requirement.name))
                names |= pulled_in(metadata.distribution(requirement.name), requirement.extras)
            else:
                names |= pulled_in(distribution, requirement.extras)
    return names


@pytest.mark.parametrize(("extra", "torch"), [("", False), ("gateway", False), ("worker", True)])
def test_only_the_worker_pulls_torch(installed, extra, torch):
    [llmbus] = metadata.distributions(path=[str(installed)])
    assert ("torch" in pulled_in(llmbus, [extra])) == torch


@pytest.mark.extended
def test_a_wheel_without_kernels_serves_and_says_that_it_is_slower(installed, server, tiny):
    # -S leaves out .pth files, and with them the editable install of the checkout.
    command = [sys.executable, "-S", "-c", "from llmbus.cli import main; main()", "serve"]
    path = os.pathsep.join([str(installed), sysconfig.get_path("purelib")])
    bus = Bus(server.url)
    flags = [tiny, *bus.flags, "--device", "cpu", "--prompt-template", "raw"]
    options = {"cwd": installed, "env": os.environ | {"PYTHONPATH": path}}
    with ProcessWorker(*flags, command=command, **options) as worker:
        assert "slower path" in worker.ready().log
        [reply] = bus.ask_all([{"prompt": "Hello", "max_new_tokens": 3, "ignore_eos": True}])
    assert reply["usage"]["completion_tokens"] == 3


@pytest.fixture
def prefer_cpu_torch(tmp_path):
    """Runs the script on a made-up machine, whose pip only notes what it is to install."""

    def prefer(system="Linux", gpu=False, has_torch=False, reachable=True, **variables):
        pip = f"""case $1 in
            config) exec "{sys.executable}" -m pip "$@" ;;
            show) exit {int(not has_torch)} ;;
            install) echo "$@"; exit {int(not reachable)} ;;
        esac"""
        programs = {"uname": f"echo {system}", "nvidia-smi": f"exit {int(not gpu)}", "pip": pip}
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        machine = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
        script = ROOT / "scripts/prefer-cpu-torch"
        return run(script, tmp_path / "pip", env=machine | variables).stderr

    return prefer


@pytest.mark.parametrize("reachable", [True, False])
def test_linux_without_a_gpu_tries_the_cpu_build_of_torch(prefer_cpu_torch, reachable):
    said = prefer_cpu_torch(reachable=reachable)
    assert "--index-url https://download.pytorch.org/whl/cpu" in said
    assert ("default index" in said) != reachable


@pytest.mark.extended
@pytest.mark.parametrize(
    "machine",
    [
        {"gpu": True},
        {"system": "Darwin"},
        {"has_torch": True},
        {"PIP_FIND_LINKS": "/wheels"},
        {"PIP_INDEX_URL": "file:///mirror"},
        {"PIP_EXTRA_INDEX_URL": "file:///mirror"},
    ],
    ids=str,
)
def test_other_machines_get_the_torch_that_pip_chooses(prefer_cpu_torch, machine):
    assert prefer_cpu_torch(**machine) == ""
