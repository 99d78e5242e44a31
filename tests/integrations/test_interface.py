"""Adapters reach the storage only through its declared interface."""

import ast

from steptally.storage import hosted

from support import TESTS


def test_adapters_import_only_what_the_interface_declares():
    sources = (TESTS.parent / "src/steptally/integrations").rglob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    imported = {
        f"{node.module}.{alias.name}" if type(node) is ast.ImportFrom else alias.name
        for node in nodes
        if type(node) in (ast.Import, ast.ImportFrom)
        for alias in node.names
    }
    insides = ("steptally.storage", "steptally.core", "steptally.rundir")
    declared = {f"{hosted.__name__}.{name}" for name in hosted.__all__}
    assert {name for name in imported if name.startswith(insides)} == declared
