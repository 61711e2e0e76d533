"""Structural equality: the same ops on the same operands, whatever the spelling, the names and the order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from fxfusion.dataflow.composite import Composite
from fxfusion.dataflow.reading import Source, check_graph_module, input_vals, is_typed, read
from fxfusion.ir import aliasing, effects
from fxfusion.ir.desc import describe, same_shape
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import op_name, ordered_arguments
from fxfusion.patterns.agreement import agree, val_of
from fxfusion.patterns.state import PatternMatcherConfig, Site, State
from fxfusion.patterns.tree import show
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.support.nests import named_leaves
from fxfusion.support.torch_internals import pytree

_EXACT = PatternMatcherConfig(rtol=0)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class Different(Exception):
    """Says what the first difference is."""


def structural_equal(a: fx.GraphModule, b: fx.GraphModule) -> bool:
    """True if two graphs are the same up to spelling, names and node order. Constants compare by value."""
    return _difference(a, b) is None


def assert_structural_equal(a: fx.GraphModule, b: fx.GraphModule) -> None:
    """Raises an AssertionError that shows the first difference, looking from the outputs backwards."""
    if (difference := _difference(a, b)) is not None:
        raise AssertionError(f"The graphs differ: {difference}")


def _difference(a: fx.GraphModule, b: fx.GraphModule) -> str | None:
    check_graph_module(a)
    check_graph_module(b)
    try:
        _compare_modules(a, b, *(input_vals(gm) for gm in (a, b)))
    except Different as difference:
        return str(difference)
    return None


def _compare_modules(a: fx.GraphModule, b: fx.GraphModule, mine: list[Any], theirs: list[Any]) -> None:
    if len(mine) != len(theirs):
        raise Different(f"the first takes {len(mine)} inputs and the second {len(theirs)}")
    if is_typed(mine) and is_typed(theirs) and not _compatible(mine, theirs):
        raise Different(f"the first is typed for {describe(mine)} and the second for {describe(theirs)}")
    # Types that one graph has serve both, so that sizes and casts come out alike.
    vals = min(filter(is_typed, (mine, theirs)), key=_dynamic_sizes, default=None)
    left, right = (read(gm, typed=False, built_for=vals) for gm in (a, b))
    outputs = _outputs(left), _outputs(right)
    if outputs[0].keys() != outputs[1].keys():
        raise Different(f"the first returns {', '.join(outputs[0])} and the second {', '.join(outputs[1])}")
    _compare_graphs(left.graph, right.graph, [(key, outputs[0][key], outputs[1][key]) for key in outputs[0]])


def _compatible(mine: list[Any], theirs: list[Any]) -> bool:
    """True if some inputs have both types. A dynamic size can be any size."""
    a, b = ([val for val in leaves(vals) if torch.is_tensor(val)] for vals in (mine, theirs))
    return len(a) == len(b) and all(
        (x.ndim, x.dtype, x.device) == (y.ndim, y.dtype, y.device)
        and all(
            isinstance(m, SYMBOLIC) or isinstance(n, SYMBOLIC) or m == n for m, n in zip(x.shape, y.shape)
        )
        for x, y in zip(a, b)
    )


def _dynamic_sizes(vals: list[Any]) -> int:
    return sum(
        isinstance(size, SYMBOLIC) for val in leaves(vals) if torch.is_tensor(val) for size in val.shape
    )


def _outputs(source: Source) -> dict[str, Any]:
    return dict(named_leaves("output", source.module.graph.process_outputs(source.result)))


def _compare_graphs(left: Graph, right: Graph, outputs: Iterable[tuple[str, Any, Any]]) -> None:
    comparison = _Comparison(left, dict(zip(left.placeholders, right.placeholders)), keeps_sharing=True)
    for place, mine, theirs in outputs:
        comparison.run(place, mine, theirs)
    if len(left.barriers) != len(right.barriers):
        counts = f"{len(left.barriers)} and the second {len(right.barriers)}"
        raise Different(f"of calls that write, draw random numbers or are opaque, the first has {counts}")
    for number, pair in enumerate(zip(left.barriers, right.barriers), 1):
        comparison.run(f"side effect {number}", *pair)
    for mine, theirs in comparison.paired.items() if left.written else ():
        if effects.is_call(mine) and _writes_before(left, mine) != _writes_before(right, theirs):
            raise Different(
                f"{show(mine)} and {show(theirs)} are on different sides of a write to an operand"
            )


def _writes_before(graph: Graph, node: fx.Node) -> int:
    read = {buffer for source in node.all_input_nodes for buffer in aliasing.buffers(source)} & graph.written
    earlier = [barrier for barrier in graph.barriers if barrier < node] if read else []
    return sum(not read.isdisjoint(aliasing.written_buffers([barrier])) for barrier in earlier)


def rebuilds_match(rewrite: Rewrite) -> bool:
    """True if a replacement is the expression that it would replace."""
    comparison = _Comparison(rewrite.graph, dict(rewrite.inputs), keeps_sharing=False)
    try:
        for old, new in rewrite.pairs:
            comparison.run("the result", new, old)
    except Different:
        return False
    return all(barrier in comparison.paired for barrier in rewrite.body.barriers)


class _Comparison:
    def __init__(self, graph: Graph, inputs: dict[fx.Node, fx.Node], keeps_sharing: bool) -> None:
        self.state = State(graph, _EXACT)
        self.paired = inputs
        self.taken = set(inputs.values())
        self.keeps_sharing = keeps_sharing
        self.seen: set[tuple[fx.Node, fx.Node]] = set()

    def run(self, place: str, mine: Any, theirs: Any) -> None:
        # An explicit stack, because a graph can be deeper than Python's recursion allows.
        pending = [(place, mine, theirs, Site())]
        while pending:
            pending += reversed(list(self._step(*pending.pop())))

    def _step(self, place: str, mine: Any, theirs: Any, site: Site) -> Iterator[tuple[str, Any, Any, Site]]:
        """Compares two arguments, and gives the pairs that must agree in turn."""

        def differ(how: str = "") -> Different:
            return Different(f"{place} is {show(mine)} in the first and {show(theirs)} in the second{how}")

        if isinstance(mine, fx.Node) and isinstance(theirs, fx.Node):
            if (mine, theirs) in self.seen or self.paired.get(mine) is theirs:
                return
            self.seen.add((mine, theirs))
            if op_name(mine) != op_name(theirs) or mine.op == "placeholder":
                raise differ()
            if "attribute" in mine.meta and (how := _held_difference(mine, theirs)):
                raise differ(f": {how}")
            if mine.op == "get_attr":
                return
            if self.keeps_sharing and (mine in self.paired or theirs in self.taken):
                raise differ(": one graph shares a value that the other computes twice")
            self.paired[mine] = theirs
            self.taken.add(theirs)
            ours, others = _options(mine), _options(theirs)
            if ours.keys() != others.keys() or not _same_function(mine, theirs):
                raise differ(", with other arguments")
            for name in ours:
                yield f"the argument `{name}` of {show(mine)}", ours[name], others[name], Site(mine, name)
        elif not effects.nodes_in((mine, theirs)):
            if not agree(self.state, map_leaves(mine, _plain_size), map_leaves(theirs, _plain_size), site):
                raise differ()
        elif _items(mine) is None or _items(mine).keys() != (_items(theirs) or {}).keys():
            raise differ()
        else:
            others = _items(theirs)
            yield from (
                (f"item {key} of {place}", each, others[key], site) for key, each in _items(mine).items()
            )


def _items(container: Any) -> Any:
    if isinstance(container, slice):
        return {"start": container.start, "stop": container.stop, "step": container.step}
    if isinstance(container, (tuple, list)):
        return dict(enumerate(container))
    return container if isinstance(container, dict) else None


def _plain_size(leaf: Any) -> Any:
    return (
        leaf.node.pytype(leaf.node.expr) if isinstance(leaf, SYMBOLIC) and leaf.node.expr.is_number else leaf
    )


def _same_function(mine: fx.Node, theirs: fx.Node) -> bool:
    """Two functions of the user's may have one name."""
    return mine.op != "call_function" or not effects.is_opaque(mine) or mine.target == theirs.target


def _options(node: fx.Node) -> dict[str, Any]:
    options = {name: item for name, item in ordered_arguments(node).items() if not name.startswith("cudnn_")}
    val = val_of(node)
    if op_name(node) == "reshape" and torch.is_tensor(val):
        options["shape"] = list(val.shape)  # -1 is a spelling of the size that it stands for
    if effects.is_aten(node) and effects.written_operands(node):
        options["in place"] = True
    return options


def _held_difference(mine: fx.Node, theirs: fx.Node) -> str | None:
    a, b = mine.meta["attribute"], theirs.meta["attribute"]
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return _tensor_difference(a, b)
    if isinstance(a, Graph) and isinstance(b, Graph):
        _compare_graphs(a, b, [("the branch's result", a.output.args[0], b.output.args[0])])
    elif isinstance(a, Composite) and isinstance(b, Composite):
        if a.attrs != b.attrs:
            return f"their attributes are {a.attrs} and {b.attrs}"
        _compare_modules(a, b, *([None] * len(input_vals(gm)) for gm in (a, b)))
    elif isinstance(a, nn.Module) and isinstance(b, nn.Module):
        return _module_difference(a, b)
    elif a is not b:
        return "they are different objects"
    return None


def _tensor_difference(a: torch.Tensor, b: torch.Tensor) -> str | None:
    if a is b:
        return None
    if not same_shape(a.shape, b.shape) or (a.dtype, a.device) != (b.dtype, b.device):
        return f"their types are {describe(a)} and {describe(b)}"
    if a.is_meta:
        return None
    a, b = (each.detach().dequantize() if each.is_quantized else each.detach().to_dense() for each in (a, b))
    unequal = (a != b) & ~(a.isnan() & b.isnan())
    if not unequal.any():
        return None
    index = tuple(unequal.nonzero()[0].tolist())
    return f"at {list(index)} their values are {a[index].item()} and {b[index].item()}"


def _module_difference(a: nn.Module, b: nn.Module) -> str | None:
    """For the modules that stay whole, which are compared by class, settings, hooks and weights."""
    mine, theirs = _contents(a), _contents(b)
    for name in mine | theirs:
        x, y = mine.get(name), theirs.get(name)
        tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
        if _tensor_difference(x, y) if tensors else x is not y and (type(x) is not type(y) or x != y):  # type: ignore[arg-type]
            return f"the modules differ in {name}"
    return None


def _contents(module: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, part in module.named_modules():
        held = {name: item for name, item in vars(part).items() if name not in _MODULE_INTERNALS}
        held = {name: item for name, item in held.items() if not name.startswith("_")}
        held |= {"class": type(part), **part._parameters, **part._buffers}
        held["hooks"] = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        for keys, leaf in pytree.tree_flatten_with_path(held)[0]:
            found[f"{path}.{keys[0].key}{pytree.keystr(keys[1:])}".lstrip(".")] = leaf  # type: ignore[attr-defined]
    return found
