"""One plain function out of the many that a pattern with open calls, arms, chains or siblings stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from random import Random
from typing import Any

from torch import fx

from fxfusion.capturing.binding import bind, result_kind
from fxfusion.ir import effects, ops
from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import map_leaves
from fxfusion.patterns import language
from fxfusion.patterns.traced import TracedPattern
from fxfusion.patterns.tree import Parameter
from fxfusion.support.torch_internals import OpOverload
from fxfusion.testing.operands import Slot
from fxfusion.testing.subjects import Subject, slot_for_argument, slot_for_parameter, start_for

Scope = dict[fx.Node, Any]


class NoVariant(Exception):
    """The op that was chosen has no form that takes the pattern's arguments."""


def has_variants(pattern: TracedPattern) -> bool:
    words = {
        node.target for result in pattern.results[:1] for node in result.graph.nodes if "form" in node.meta
    }
    return pattern.has_siblings or bool(words - {language.capture})


class Variant:
    """``chosen`` counts the choices of earlier variants, so that each arm and each op gets its turn."""

    def __init__(self, pattern: TracedPattern, random: Random, chosen: Counter[Hashable]) -> None:
        self.pattern, self.random, self.chosen = pattern, random, chosen
        self.graph = fx.Graph()
        self.inputs: dict[str, fx.Node] = {}
        self.slots: dict[str, Slot] = {}
        self.parameters: dict[str, Parameter] = {}
        self.picks: dict[Hashable, Any] = {}  # siblings make the same choices
        self.sibling = ""
        self.results = []
        for number in range(random.choice((2, 3)) if pattern.has_siblings else 1):
            self.sibling, scope = f"_{number}" * pattern.has_siblings, Scope()
            self.results += [self._copy(result, scope) for result in pattern.results]

    def subject(self) -> Subject:
        calls = [node for node in self.graph.nodes if effects.is_call(node)]
        starts = {
            item: start
            for node in calls
            for argument, item in ops.arguments(node).items()
            if isinstance(item, fx.Node) and (start := start_for(ops.op_name(node), argument))
        }
        slots = {
            name: self.slots.get(name) or slot_for_parameter(self.parameters[name], starts.get(node, ()))
            for name, node in self.inputs.items()
        }
        listing = "; ".join(f"{node.name} = {ops.op_name(node)}{node.args}" for node in calls)
        return Subject(self.pattern.name, self._run, slots, listing)

    def _run(self, **arguments: Any) -> Any:
        known = {node: arguments[name] for name, node in self.inputs.items()}

        def load(item: Any) -> Any:
            if isinstance(item, (tuple, list)):
                spread = (
                    load(x) if isinstance(x, fx.Node) and "starred" in x.meta else [load(x)] for x in item
                )
                return [each for part in spread for each in part]
            return map_leaves(item, lambda leaf: known[leaf] if isinstance(leaf, fx.Node) else leaf)

        for node in self.graph.nodes:
            if node.op == "get_attr":
                known[node] = node.meta["attribute"]
            elif effects.is_call(node):
                args, kwargs = load(node.args), {name: load(item) for name, item in node.kwargs.items()}
                function: Any = (
                    getattr(args.pop(0), str(node.target)) if node.op == "call_method" else node.target
                )
                known[node] = function(*args, **kwargs)
        return load(self.results)

    def _pick(self, key: Hashable, options: Sequence[Any]) -> Any:
        if key not in self.picks:
            place = min(range(len(options)), key=lambda i: self.chosen[key, i] + 2 * self.random.random())
            self.chosen[key, place] += 1
            self.picks[key] = options[place]
        return self.picks[key]

    def _copy(self, item: Any, scope: Scope) -> Any:
        return map_leaves(item, lambda leaf: self._node(leaf, scope) if isinstance(leaf, fx.Node) else leaf)

    def _node(self, node: fx.Node, scope: Scope) -> Any:
        if node not in scope:
            if node.op == "placeholder":
                parameter = self.pattern.parameters[str(node.target)]
                assert isinstance(parameter, Parameter)
                name = parameter.name + self.sibling * parameter.each
                self.parameters[name] = parameter
                scope[node] = self._input(name, node.meta["kind"])
            elif "form" in node.meta:
                scope[node] = self._form(node, scope)
            else:
                scope[node] = self._add(
                    node.op, node.target, *self._copy((node.args, dict(node.kwargs)), scope)
                )
                scope[node].meta = dict(node.meta)
        return scope[node]

    def _add(self, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        return create_node(self.graph, op, target, tuple(args), kwargs, None)

    def _input(self, name: str, kind: str) -> fx.Node:
        if name not in self.inputs:
            self.inputs[name] = self.graph.placeholder(name)
            self.inputs[name].meta["kind"] = kind
        return self.inputs[name]

    def _form(self, node: fx.Node, scope: Scope) -> Any:
        key = node, scope.get(_LINK)
        if node.target is language.one_of:
            return self._copy(self._pick(key, node.args), scope)
        if node.target is language.call:
            return self._call(node, self._pick(key, node.meta["form"][1]), scope)
        if node.target is not language.chain:
            return self._copy(node.args[0], scope)
        (start, link, step), (own, at_least, at_most) = node.args, node.meta["form"]
        value = self._copy(start, scope)
        for number in range(self._pick(key, range(at_least, min(at_most, at_least + 2) + 1))):
            inner: Scope = scope | {link: value, _LINK: (key, number)}  # type: ignore[operator]
            value = self._copy(step, inner)
            scope |= {old: new for old, new in inner.items() if old not in own and old is not _LINK}
        return value

    def _call(self, node: fx.Node, kind: ops.OpType, scope: Scope) -> fx.Node:
        operands, keywords = self._copy((node.args, dict(node.kwargs)), scope)
        forms = list(ops.overloads_named(kind.spelling))
        self.random.shuffle(forms)
        for overload in forms:
            names = ops.argument_names(overload)
            given = dict(zip(names, operands)) | keywords
            fits = len(operands) <= len(names) and given.keys() <= set(names)
            if fits and (call := self._with_open_arguments(overload, given)):
                made = self._add("call_function", *call)
                # Of a family, only some ops may give a list, and no op that wants a tensor can follow those.
                made.meta["kind"] = "tensors" if result_kind(overload) == "tensors" else node.meta["kind"]
                return made
        raise NoVariant

    def _with_open_arguments(self, overload: OpOverload, given: dict[str, Any]) -> Any:
        opened, arguments = {}, {}
        for name, parameter in zip(ops.argument_names(overload), ops.parameters(overload)):
            name = parameter.name if parameter.keyword_only else name
            if name in given:
                arguments[parameter.name] = given[name]
            elif slot := slot_for_argument(overload, parameter):
                opened[parameter.name] = slot
            elif not parameter.has_default:
                return None
        # A node of no known kind stands in for each open argument, until the form is known to fit.
        anything = fx.Graph().placeholder("open")
        if bind(overload, (), arguments | dict.fromkeys(opened, anything)) is None:
            return None
        for name, slot in opened.items():
            label = f"{overload.overloadpacket.__name__}{len(self.graph.nodes)}_{name}"
            self.slots[label], arguments[name] = slot, self._input(label, "any")
        return bind(overload, (), arguments)


# The key under which a scope says which link of which chain it is for.
_LINK: Any = object()
