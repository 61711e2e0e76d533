import ast
from pathlib import Path

import fxfusion
from fxfusion.ir.meta import ModuleMeta, NodeMeta


def is_meta(node):
    return getattr(node, "attr", getattr(node, "id", None)) in ("meta", "marks")


def key_expressions(node):
    """What this piece of syntax uses as keys of a meta dict."""
    if isinstance(node, ast.Subscript) and is_meta(node.value):
        return [node.slice]
    if isinstance(node, ast.Compare) and is_meta(node.comparators[0]):
        return [node.left]
    if isinstance(node, ast.Call) and is_meta(getattr(node.func, "value", None)):
        return node.args[:1]
    targets = getattr(node, "targets", [getattr(node, "target", getattr(node, "left", None))])
    written = getattr(node, "value", getattr(node, "right", None))
    return written.keys if any(map(is_meta, targets)) and isinstance(written, ast.Dict) else []


def test_the_declared_keys_are_those_that_the_source_uses():
    used = {
        key.value
        for file in Path(fxfusion.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        for key in key_expressions(node)
        if isinstance(key, ast.Constant)
    }
    assert used == NodeMeta.__annotations__.keys() | ModuleMeta.__annotations__.keys()
