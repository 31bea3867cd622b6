"""Only train/patches/ may change a library, or use its private names."""

import ast

import pytest
from support import ROOT

SOURCE = ROOT / "src/staffel"
# Python means these to be changed: the environment, the search path and the standard streams.
SETTINGS = ("os.environ", "sys.path", "sys")


def library_names(tree):
    """Return the names that a module binds to other projects' modules, or to anything that it imports from them."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if not (getattr(node, "module", None) or alias.name).startswith("staffel"):
                    names.add(alias.asname or alias.name.partition(".")[0])
    return names


def root_name(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def assigned(node):
    """Return the object whose attribute or item this node sets or deletes, or None."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
        return node.args[0]
    if isinstance(node, ast.Attribute) and node.attr == "update" and ast.unparse(node.value).startswith("vars("):
        return getattr(node.value, "args", [None])[0]
    return None


def assignments(source):
    tree = ast.parse(source)
    libraries = library_names(tree)
    owners = [owner for owner in map(assigned, ast.walk(tree)) if root_name(owner) in libraries]
    return [f"line {owner.lineno}: {ast.unparse(owner)}" for owner in owners if ast.unparse(owner) not in SETTINGS]


def private_names(source):
    """Return the names with one leading underscore that a module imports, or takes from anything but itself."""
    nodes = list(ast.walk(ast.parse(source)))
    used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    used += [node.attr for node in nodes if isinstance(node, ast.Attribute) and root_name(node) not in ("self", "os")]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    words = {word for text in used for word in text.replace(".", " ").split()}
    return sorted(word for word in words - defined if word.startswith("_") and not word.startswith("__"))


def found_outside_patches(find, directory):
    paths = [path for path in directory.rglob("*.py") if path.parent != SOURCE / "train/patches"]
    return {str(path): found for path in paths if (found := find(path.read_text()))}


@pytest.mark.slow
def test_no_other_code_assigns_to_a_library():
    assert found_outside_patches(assignments, SOURCE) == {}


@pytest.mark.slow
def test_the_trainer_uses_private_names_only_in_its_patches():
    assert found_outside_patches(private_names, SOURCE / "train") == {}


@pytest.mark.parametrize(
    ("find", "source"),
    [
        (assignments, "import torch.cuda\ntorch.cuda.synchronize = None"),
        (assignments, "def f():\n    from megatron.core import utils as u\n    a = u.flag = True"),
        (assignments, "from torch import Tensor\nsetattr(Tensor, 'cuda', None)"),
        (assignments, "import torch\nvars(torch).update(zeros=None)"),
        (assignments, "import sys\nsys.modules['apex'] = None"),
        (private_names, "from torch._C import Graph"),
        (private_names, "optimizer._get_model_param_range_map(parameter)"),
    ],
)
def test_each_kind_of_patch_is_noticed(find, source):
    assert find(source)
