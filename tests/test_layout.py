"""Imports point one way, private names stay in their modules, and the core stays small."""

import ast
import re

import pytest
from support import ROOT

FOLDERS = ("baselines", "bench", "common", "envs", "lab", "tools")
SOURCES = sorted([*ROOT.glob("*.py"), *(file for folder in FOLDERS for file in ROOT.glob(f"{folder}/**/*.py"))])
MODULES = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in SOURCES}
SCRIPTS = {name for name, file in MODULES.items() if file.parent in (ROOT, ROOT / "baselines")} - {"baselines"}
# A module may import from its own layer and from those before it.
LAYERS = ["envs", "common", "common.run", "common.privileged", "scripts", "commands"]
INTERFACE = {
    "envs",
    "envs.pool",
    "envs.mix",
    "envs.tools",
}  # all that common/ may know of envs/: none holds a benchmark
OF_LIBRARIES = {  # private attributes of other people's objects, whose names we also use
    "_exit",  # os
    "_result",  # pymysql
}


def layer(module):
    if module in SCRIPTS or module == "baselines":
        return LAYERS.index("scripts")
    inside = [number for number, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")]
    return max(inside, default=LAYERS.index("commands"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def imports(tree):
    """(module, name) for each import of ours, with no name if it is the module itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            for alias in node.names:
                if f"{node.module}.{alias.name}" in MODULES:
                    yield f"{node.module}.{alias.name}", None
                elif node.module.partition(".")[0] in MODULES:
                    yield node.module, alias.name


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


TREES = {module: ast.parse(file.read_text()) for module, file in MODULES.items()}
OUR_PRIVATE_NAMES = {name for tree in TREES.values() for name in defined_in(tree) if is_private(name)} - OF_LIBRARIES


def offences(module, tree):
    found = []
    for target, name in imports(tree):
        if target not in MODULES:
            found.append(f"{target} is an old path")
        elif layer(target) > layer(module):
            found.append(f"{target} is above it")
        elif module in SCRIPTS and target in SCRIPTS:
            found.append(f"{target} is another method")
        elif module.startswith("common") and target.startswith("envs") and target not in INTERFACE:
            found.append(f"{target} is not the interface")
        elif name and is_private(name):
            found.append(f"{name} is private")
        elif "._" in target and not f"{module}.".startswith(target.partition("._")[0] + "."):
            found.append(f"{target} is private to its package")
    foreign = OUR_PRIVATE_NAMES - set(defined_in(tree))
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return found + [f"{name} is private" for name in sorted(attributes & foreign)]


def test_imports_point_one_way_and_no_private_name_crosses_a_module():
    assert {module: found for module, tree in TREES.items() if (found := offences(module, tree))} == {}


@pytest.mark.parametrize(
    ("module", "source", "offence"),
    [
        ("common.policy", "from common.run import folder", "common.run.folder is above it"),
        ("common.run.loop", "def f():\n import tools.report", "tools.report is above it"),
        ("common.run.loop", "from common.privileged.memory import Memory", "common.privileged.memory is above it"),
        ("envs.chores", "from common import ranks", "common.ranks is above it"),
        ("common.rollouts", "from envs import alfworld", "envs.alfworld is not the interface"),
        ("gats", "from baselines.grpo import grpo_loss", "baselines.grpo is another method"),
        ("gats", "from common.folder import write", "common.folder is an old path"),
        ("gats", "from common.policy import _whole", "_whole is private"),
        ("gats", "student._shards()", "_shards is private"),
        ("gats", "from common.run import _logs", "common.run._logs is private to its package"),
    ],
)
def test_each_offence_is_found(module, source, offence):
    assert offences(module, ast.parse(source)) == [offence]


def test_the_core_is_small_and_its_map_names_every_file():
    files = list(ROOT.glob("common/*.py"))
    assert sum(file.read_text().count("\n") for file in files) <= 2200
    mapped = set(re.findall(r"\w+\.py", ast.get_docstring(TREES["common"])))
    assert mapped == {file.name for file in files if not file.name.startswith("_")}


def test_the_hint_paper_comes_first():
    (train,) = (node for node in TREES["pi_selection"].body if getattr(node, "name", "") == "train")
    assert train.end_lineno <= 450


@pytest.mark.parametrize("module", ["gats", "ovcsd", "pi_selection", "opd_evolver", "baselines.grpo"])
def test_a_method_restates_its_papers_hyperparameters(module):
    (config,) = (node for node in TREES[module].body if getattr(node, "name", "") == "Config")
    assert {"lr", "tasks_per_update", "group_size", "max_new_tokens"} <= set(defined_in(config))
