"""The module that `build()` returns."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

from torch import fx, nn

from fxfusion.editor.containers import Container
from fxfusion.editor.nodes import map_leaves
from fxfusion.editor.runtime import address_of, function_at
from fxfusion.support.safe_code import SafeGraph


class EditedModule(Container, fx.GraphModule):
    """A `GraphModule` whose copies are exact.

    A plain one is traced again on loading, which fixes its mode and undoes `+=`, and its deep copy loses
    hooks and the weights that the graph does not name.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_records, ([_record(node) for node in self.graph.nodes],), _state_of(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> EditedModule:
        graph = SafeGraph()
        graph.output(graph.graph_copy(self.graph, {}))
        memo[id(self)] = duplicate = _without_state(graph)
        vars(duplicate).update(copy.deepcopy(_state_of(self), memo))
        return duplicate

    def __copy__(self) -> EditedModule:
        return assemble(self, copy.deepcopy(self.graph))


class HookedModule(Container):
    """The result for a model with hooks of its own, which `torch.export` skips on any `GraphModule`."""

    _body: EditedModule

    def __init__(self, edited: EditedModule) -> None:
        super().__init__()
        vars(self).update(_state_of(edited), _body=_without_state(edited.graph))

    @property
    def graph(self) -> fx.Graph:
        return self._body.graph

    @property
    def code(self) -> str:
        return self._body.code

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._body).forward(self, *args, **kwargs)


def _without_state(graph: fx.Graph) -> EditedModule:
    # Given the real graph, the constructor would rebuild the hierarchy with only what the graph names.
    module = EditedModule(nn.Module(), fx.Graph(), "EditedModule")
    module.graph = graph
    return module


@functools.cache
def reserved_names() -> set[str]:
    """The attributes that a `GraphModule` has and an `nn.Module` has not."""
    return set(dir(_without_state(fx.Graph()))) - set(dir(Container()))


def _state_of(module: nn.Module) -> dict[str, Any]:
    reserved = reserved_names() - {"meta"} if isinstance(module, EditedModule) else reserved_names()
    return {name: value for name, value in vars(module).items() if name not in reserved}


def assemble(root: nn.Module, graph: fx.Graph) -> EditedModule:
    """Takes over the layers, weights and hooks of `root`."""
    module = _without_state(graph)
    vars(module).update(_state_of(root))
    return module


class _Reference:
    def __init__(self, name: str) -> None:
        self.name = name


class _Record(NamedTuple):
    name: str
    op: str
    target: Any
    arguments: Any


def _record(node: fx.Node) -> _Record:
    target = (address_of(node.target) or node.target) if callable(node.target) else node.target
    arguments = map_leaves(
        (node.args, node.kwargs), lambda leaf: _Reference(leaf.name) if isinstance(leaf, fx.Node) else leaf
    )
    return _Record(node.name, node.op, target, arguments)


def _from_records(records: list[_Record]) -> EditedModule:
    graph = SafeGraph()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, arguments in records:
        if op == "call_function" and isinstance(target, str):
            target = function_at(target)
        args, kwargs = map_leaves(
            arguments, lambda leaf: nodes[leaf.name] if isinstance(leaf, _Reference) else leaf
        )
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
    return _without_state(graph)
