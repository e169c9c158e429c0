"""Every module imports, which on the oldest Python also checks its syntax and annotations."""

import importlib
import pkgutil
from importlib import metadata

import pytest

import fhjax as fh

MODULES = [
    module.name
    for package in ("fhjax", "benchmarks", "experiments")
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    if not module.name.endswith("__main__") and "maze_figure." not in module.name  # scripts
]


def test_every_module_imports():
    pytest.importorskip("cuda.core")
    modules = [importlib.import_module(name) for name in MODULES]
    assert "fhjax.execution.compiler.cuda" in {module.__name__ for module in modules}


def test_version_matches_the_package_metadata():
    assert fh.__version__ == metadata.version("fhjax")


def test_dir_lists_public_names_and_no_submodules():
    assert "gridworld" in dir(fh.envs)
    assert not {"maze", "grid", "linear"} & {*dir(fh.envs), *dir(fh.dp)}
