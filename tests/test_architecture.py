import ast
import dataclasses
import graphlib
import os
import subprocess
import sys
import typing

import pytest
from support import ROOT, STAFFEL

from staffel.spec.schema import keys
from staffel.spec.schema.trainer import Spec

PACKAGE = ROOT / "src/staffel"
ORDER = (
    *("cli", "api", "experiments", "submit", "report", "tracking", "supervise", "workloads", "cluster", "train"),
    *("convert", "plan", "models", "data", "storage", "run", "spec", "system", "bundled", "text", "errors"),
)


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield part, node.module.split(".")


def modules_after(code, *flags):
    command = [sys.executable, *flags, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(PACKAGE.parent)}, text=True)
    return {name.partition(".")[0] for name in printed.split()}


def test_imports_point_down_and_only_the_trainer_and_the_converter_have_torch():
    for part, (top, *rest) in imports():
        assert top not in ("torch", "megatron") or part in ("train", "convert")
        if top == "staffel" and rest:
            assert ORDER.index(rest[0]) >= ORDER.index(part), (part, rest)
            assert rest[0] != "train" or part == "train"


def test_no_modules_import_each_other():
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        lines = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        names = {node.module for node in lines} | {f"{node.module}.{it.name}" for node in lines for it in node.names}
        graph[".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)] = names
    assert set(graphlib.TopologicalSorter(graph).static_order()) > set(graph)


def test_the_supervisor_needs_only_the_standard_library():
    assert modules_after("import staffel.supervise.job.supervisor", "-S") - sys.stdlib_module_names == {
        "staffel",
        "__main__",
    }


@pytest.mark.slow
def test_the_trainer_needs_nothing_of_the_login_nodes():
    # megatron imports wandb where that is installed, and wandb imports click.
    loaded = modules_after("import sys; sys.modules['wandb'] = None; import staffel.train.rank")
    assert not loaded & {"omegaconf", "click", "rich"}


def test_submit_never_imports_torch(lab):
    command = [sys.executable, "-X", "importtime", STAFFEL, "submit", lab.spec, "job.setup=exit 1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "small: failed" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "omegaconf" in imported
    assert not imported & {"torch", "megatron"}


def test_the_key_reference_is_the_schemas():
    generated = subprocess.check_output([sys.executable, ROOT / "docs/spec_keys.py"], text=True)
    assert generated == (ROOT / "docs/spec-keys.md").read_text()


def test_no_spec_key_lacks_a_rule_for_changes():
    def fields_of(kind):
        for field in dataclasses.fields(kind):
            child = keys.section_keys(kind)[field.name]
            if not keys.is_section(child):
                yield field
            for section in filter(keys.is_section, (child, *typing.get_args(child))):
                yield from fields_of(section)

    assert {type(field.metadata.get("on_change")) for field in fields_of(Spec)} == {keys.OnChange}
    with pytest.raises(TypeError, match="on_change"):
        keys.key(1, "A key whose author forgot the rule.")
