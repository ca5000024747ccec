"""Rules of the source's structure that neither ruff nor the import linter can state."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import vaikit

PACKAGE = Path(vaikit.__file__).parent
# A glob does not follow the links to these two.
SOURCES = [path for folder in (PACKAGE, PACKAGE / "arch", PACKAGE / "transforms") for path in folder.rglob("*.py")]


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("vaikit", cache_dir=None)
    # The top package only names its public functions, and imports them on first use.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"vaikit"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path in SOURCES:
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.ClassDef):
                homes[statement.name].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
