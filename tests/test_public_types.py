"""Editors and type checkers see the public API."""

import ast
from pathlib import Path

import runner
from runner import plugin_api


def test_type_checkers_get_each_name_from_where_it_is_at_run_time():
    tree = ast.parse(Path(runner.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    imported = {alias.name: node.module for node in block.body for alias in node.names}
    assert imported == {name: f"runner.{runner._MODULES[name]}" for name in runner.__all__}
    assert Path(runner.__file__).with_name("py.typed").exists()


def test_the_plugin_api_lists_all_that_it_imports():
    public = {name for name in vars(plugin_api) if not name.startswith("_")}
    assert public == set(plugin_api.__all__)
