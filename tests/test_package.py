"""Rules on the package's shape that ruff and import-linter cannot state."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import tfbayes as tb
from tests.problems import two_bumps

ROOT = Path(tb.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree, defined):
    """The private attributes that a module sets or defines, or else those that it reads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) == defined:
            yield node.attr
        elif defined and isinstance(node, ast.FunctionDef):
            yield node.name
        elif defined and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def test_no_subclass_reads_a_private_member_of_another_packages_class():
    by_package = {}
    for path, tree in TREES.items():
        by_package.setdefault(path.parts[0], set()).update(private_names(tree, defined=True))
    # Named tuples and Keras layers, whose private members are there for subclasses.
    inherited = {"_asdict", "_replace", "_fields", "_non_trainable_variables"}
    foreign = [
        (str(path), name)
        for path, tree in TREES.items()
        for name in private_names(tree, defined=False)
        if is_private(name) and name not in by_package[path.parts[0]] | inherited
    ]
    assert foreign == []


def test_no_module_imports_a_private_name_or_needs_another_librarys_internals():
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom | ast.Import):
                names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                parts = {part for name in names for part in name.split(".")}
                own = path.parts[0] in parts
                assert own or not any(map(is_private, parts)), path
                assert not parts & {"src", "python", "compiler"}, path


def test_a_keras_module_that_has_moved_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras.src.optimizers.base_optimizer", None)
    with pytest.raises(ImportError, match="BaseOptimizer.*keras has moved.*Upgrade tfbayes"):
        tb.fit_vi(two_bumps, optimizer=keras.optimizers.SGD(), init_scale=1.0)


@pytest.mark.slow
def test_another_keras_backend_leaves_the_rest_working():
    script = """
import pytest, tfbayes as tb
assert abs(tb.fit_laplace(lambda x: -((x - 2) ** 2), jit_compile=False).mean() - 2) < 0.01
for use in (lambda: tb.fit_vi(abs), lambda: tb.neural_network(0, 0), lambda: tb.layers.Dense):
    with pytest.raises(tb.ModelError, match="KERAS_BACKEND=tensorflow"):
        use()
"""
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_no_modules_import_one_another_in_a_cycle():
    modules = {".".join(("tfbayes", *k.with_suffix("").parts)): v for k, v in TREES.items()}
    modules = {name.removesuffix(".__init__"): tree for name, tree in modules.items()}

    def imported(tree):
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in modules else node.module

    graph = {name: set(imported(tree)) & modules.keys() - {name} for name, tree in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
