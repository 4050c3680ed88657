"""The package's shape: which way imports run, and what signatures show."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import tf_embag

PACKAGE = Path(tf_embag.__file__).parent
# A module imports only from its own folder, from those before it, and from `_*.py`.
ORDER = [
    "ids",
    "quantization",
    "initializers",
    "text",
    "backends",
    "distribute",
    "keys",
    "tables",
    "lookup",
    "optimizers",
    "tpu",
    "layers",
    "data",
    "retraining",
    "checkpoints",
    "exporting",
    "training",
    "monitoring",
    "callbacks",
    "compat",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_between_folders():
    against = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if own.startswith("_"):
            continue
        for name in imports(path):
            package, _, folder = ".".join(name.split(".")[:2]).partition(".")
            ours = package == "tf_embag" and not folder.startswith("_")
            if ours and ORDER.index(folder) > ORDER.index(own):
                against.append((path.name, name))
    assert against == []


def test_private_modules_of_tensorflow_and_keras_are_imported_in_one_folder():
    private = re.compile(r"keras\.src|tensorflow\.(python|core|lite\.python)")
    users = [path for path in PACKAGE.rglob("*.py") if any(map(private.match, imports(path)))]
    assert {path.parent.name for path in users} == {"_internals"}


@pytest.mark.parametrize("cls", [tf_embag.Table, tf_embag.layers.EmbeddingBag])
def test_a_signature_lists_every_lookup_option_with_the_combiner_first(cls):
    def options(function):
        parameters = inspect.signature(function).parameters.values()
        return [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]

    assert options(cls.__init__)[0] == "combiner"
    assert set(options(tf_embag.embedding_bag)) - set(options(cls.__init__)) == {"offsets"}
