"""The pattern tree that traced and dataflow patterns compile to. Each node yields every way that it can bind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.binding import kind_of
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.constants import constant_of
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.traits import ops
from fxfusion.patterns.agreement import agree, is_exempt, scalar_operand
from fxfusion.patterns.outline import DEPTH, Outline, of_call, passes_through
from fxfusion.patterns.state import Site, State

# These choose a kernel and never change a result.
_IGNORED = frozenset({"cudnn_enabled", "cudnn_enable", "non_blocking", "pin_memory", "layout", "implicit"})
_ALWAYS_COMPARED = frozenset({"input", "other"})
NOWHERE = Site()


def show(subject: Any) -> str:
    if versions.is_update(subject):
        return f"`{aliasing.label(subject)}` as {show(versions.writer_of(subject))} leaves it"
    if isinstance(subject, fx.Node) and aliasing.label(subject) != subject.name:
        return f"result {subject.args[1]} of {show(subject.args[0])}"
    if isinstance(subject, fx.Node):
        return (
            f"`{op_name(subject)}` ({subject.name})"
            if effects.is_call(subject)
            else f"the tensor `{subject.name}`"
        )
    return repr(list(subject) if isinstance(subject, (tuple, list)) else subject)


class Pattern:
    """Subclasses implement ``bind``. Everyone calls ``match``."""

    remembers = True  # a sub-pattern that is used twice must bind one node
    is_op = False  # it stands for one call
    varies = False  # its matches can have different lengths, of which the longest is wanted

    def match(self, subject: Any, state: State, site: Site = NOWHERE) -> Iterator[State]:
        if self not in state.bound:
            for bound in self.bind(subject, state, site):
                # It has bound itself already if it looked through the subject to a node behind it.
                yield bound.binding(self, subject) if self.remembers and self not in bound.bound else bound
            return
        earlier = state.bound[self]
        while not (same := agree(state, earlier, subject, site)) and passes_through(subject):
            subject, state = subject.args[0], state.taking(subject)
        if same:
            yield state
        else:
            state.miss(
                site.node, lambda: f"expected {self} to be {show(earlier)} here too, found {show(subject)}"
            )

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        raise NotImplementedError

    def root_ops(self) -> Sequence[str] | None:
        """The op names that a matching node can have, best first. None if it could be any."""
        return None

    def children(self) -> Sequence[Pattern]:
        return ()

    def outline(self, depth: int = DEPTH) -> Outline | None:
        """What every node that it matches looks like, down to this many calls."""
        if depth not in self._outlines:
            self._outlines[depth] = None  # for a chain, whose step may lead straight back to it
            self._outlines[depth] = self.new_outline(depth) if depth else None
        return self._outlines[depth]

    @cached_property
    def _outlines(self) -> dict[int, Outline | None]:
        return {}

    def new_outline(self, depth: int) -> Outline | None:
        return None

    def walk(self) -> list[Pattern]:
        """This pattern and all below it, each once."""
        found = {self: None}
        pending = [self]
        while pending:
            fresh = [child for child in pending.pop().children() if child not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return list(found)


class Wrapper(Pattern):
    """Stands for ``part`` in the tree, and differs from it only in how it binds."""

    def __init__(self, part: Pattern) -> None:
        self.part = part

    def root_ops(self) -> Sequence[str] | None:
        return self.part.root_ops()

    def children(self) -> Sequence[Pattern]:
        return [self.part]

    def __str__(self) -> str:
        return str(self.part)


def match_all(pairs: Sequence[tuple[Pattern, Any, Site]], state: State) -> Iterator[State]:
    """Every way to match each pattern with its subject."""
    if not pairs:
        yield state
        return
    # An explicit stack, because a list argument can be longer than Python's recursion allows.
    stack = [pairs[0][0].match(pairs[0][1], state, pairs[0][2])]
    while stack:
        reached = next(stack[-1], None)
        if reached is None:
            stack.pop()
        elif len(stack) == len(pairs):
            yield reached
        else:
            pattern, subject, site = pairs[len(stack)]
            stack.append(pattern.match(subject, reached, site))


def mismatch(site: Site, expected: Any, found: Any) -> str:
    name = op_name(site.node) if site.node else ""
    if name == "getitem" and site.argument == "index":
        return f"expected result {expected}, found {show(site.node)}"
    return f"expected `{name}` with {site.argument}={expected}, found {site.argument}={show(found)}"


class Parameter(Pattern):
    """A boundary input. ``kinds`` are those of ``kind_of``; None binds anything."""

    def __init__(
        self, name: str, kinds: frozenset[str] | None, constant: bool = False, each: bool = False
    ) -> None:
        self.name = name
        self.kinds = kinds
        self.constant = constant  # a tensor that it binds must be frozen
        self.each = each  # siblings may differ in it

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        kind = kind_of(subject)
        if not (
            self.kinds is None
            or kind in self.kinds
            or (kind == "any" and not self.kinds.isdisjoint({"tensor", "tensors"}))
            or (kind == "anys" and "tensors" in self.kinds)
        ):
            wanted = " or ".join(sorted(self.kinds))
            state.miss(site.node, lambda: mismatch(site, f"`{self.name}` ({wanted})", subject))
        elif not self.constant or (varying := _first_varying(state, subject)) is None:
            yield state
        elif varying.op == "get_attr":
            # A weight where a constant is wanted is the match that was meant, so the report should have it.
            yield state.marking(objections=[f"`{varying.name}` is not a frozen constant"])
        else:
            state.miss(site.node, lambda: mismatch(site, f"`{self.name}` (a frozen constant)", subject))

    def root_ops(self) -> Sequence[str] | None:
        return []

    def match(self, subject: Any, state: State, site: Site = NOWHERE) -> Iterator[State]:
        if self.kinds and "tensor" not in self.kinds:
            subject = scalar_operand(state, subject, site)
        return super().match(subject, state, site)

    def __str__(self) -> str:
        return f"`{self.name}`"


def _first_varying(state: State, subject: Any) -> fx.Node | None:
    return next((node for node in effects.nodes_in(subject) if constant_of(state.graph, node) is None), None)


class Literal(Pattern):
    remembers = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if isinstance(subject, fx.Node) and isinstance(self.value, (int, float)):
            subject = scalar_operand(state, subject, site)
        ignored = is_exempt(state, site) and not effects.nodes_in(subject)
        if ignored or agree(state, self.value, subject, site):
            yield state
        else:
            state.miss(site.node, lambda: mismatch(site, self.value, subject))


class Constant(Pattern):
    """A real tensor in a pattern matches a constant with the same contents."""

    remembers = False

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if not isinstance(subject, fx.Node) and self.tensor.ndim == 0:
            yield from Literal(self.tensor.item()).bind(subject, state, site)
            return
        known = constant_of(state.graph, subject) if isinstance(subject, fx.Node) else None
        if isinstance(known, torch.Tensor) and (
            not state.config.match_constants or self.equals(known, state)
        ):
            yield state
        else:
            state.miss(site.node, lambda: mismatch(site, "the pattern's constant", subject))

    def equals(self, known: torch.Tensor, state: State) -> bool:
        if (known.shape, known.dtype) != (self.tensor.shape, self.tensor.dtype):
            return False
        rtol = state.config.rtol if known.is_floating_point() else 0
        return torch.allclose(known.cpu(), self.tensor.cpu(), rtol=rtol, atol=0, equal_nan=True)


class Items(Pattern):
    """A list argument."""

    remembers = False

    def __init__(self, items: Sequence[Pattern]) -> None:
        self.items = items

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if isinstance(subject, (tuple, list)) and len(subject) == len(self.items):
            yield from match_all([(item, each, site) for item, each in zip(self.items, subject)], state)
        else:
            state.miss(site.node, lambda: mismatch(site, f"a list of {len(self.items)}", subject))

    def children(self) -> Sequence[Pattern]:
        return self.items


class Computed(Pattern):
    """An argument such as ``x.shape[-1] // 2``, which is evaluated once everything else is bound."""

    remembers = False

    def __init__(self, evaluate: Callable[[State], Any], written: Pattern) -> None:
        self.evaluate = evaluate
        self.written = written  # what to look for in a graph that still computes its sizes

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if effects.nodes_in(subject) and kind_of(subject) != "tensor":
            yield from self.written.match(subject, state, site)
            return
        found = scalar_operand(state, subject, site)

        def check(final: State) -> bool:
            expected = self.evaluate(final)
            return agree(final, expected, found, site) or final.miss(
                site.node, lambda: mismatch(site, expected, found)
            )

        yield state.checking(check)


class Op(Pattern):
    """A call to one op, with a pattern for each argument."""

    is_op = True

    def __init__(self, name: str, expected: dict[str, Pattern]) -> None:
        self.name = name
        self.expected = expected

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if isinstance(subject, fx.Node) and op_name(subject) == self.name:
            yield from self.bind_arguments(subject, state.taking(subject))
        elif site.node is not None and passes_through(subject):
            while passes_through(subject) and op_name(subject) != self.name:
                subject, state = subject.args[0], state.taking(subject)
            yield from self.match(subject, state, site)
        else:
            state.miss(site.node, lambda: f"expected {self} as {place_of(site)}, found {show(subject)}")

    def bind_arguments(self, node: fx.Node, state: State, ignored: Sequence[str] = ()) -> Iterator[State]:
        found = arguments(node)
        skipped = _IGNORED.union(ignored, _unused_arguments(self.name, found))
        names = [name for name in self.expected if name not in skipped]
        if set(names) != found.keys() - skipped:
            state.miss(
                node, lambda: f"expected {self} with ({', '.join(self.expected)}), found ({', '.join(found)})"
            )
            return
        for given in operand_orders(self.name, found, state):
            yield from match_all(
                [(self.expected[name], given[name], Site(node, name)) for name in names], state
            )

    def root_ops(self) -> Sequence[str] | None:
        return [self.name]

    def children(self) -> Sequence[Pattern]:
        return list(self.expected.values())

    def new_outline(self, depth: int) -> Outline | None:
        if type(self) is not Op:  # a subclass also matches other spellings, or nothing
            return None
        operands = (part for name, part in self.expected.items() if name in _ALWAYS_COMPARED)
        return of_call([self.name], (part.outline(depth - 1) for part in operands))

    def __str__(self) -> str:
        return f"a result of {self.expected['input']}" if self.name == "getitem" else f"`{self.name}`"


def operand_orders(name: str, found: dict[str, Any], state: State) -> Iterator[dict[str, Any]]:
    """The arguments as they stand, and then with the operands of a commutative op the other way round."""
    yield found
    if name not in ops.COMMUTATIVE or not state.config.commutative:
        return
    first, second = list(found)[:2]
    if (
        found[first] is not found[second]
        and type(alpha := found.get("alpha", 1)) in (int, float)
        and alpha == 1
    ):
        state.effort.spend()
        yield found | {first: found[second], second: found[first]}


def place_of(site: Site) -> str:
    if site.node is not None and op_name(site.node) == "getitem":
        return "the call that gives that result"
    return f"{site.argument} of `{op_name(site.node)}`" if site.node else "the result"


def _unused_arguments(name: str, found: dict[str, Any]) -> frozenset[str]:
    if name == "batch_norm" and found["training"] is False:
        return frozenset({"momentum"})
    return frozenset({"p"}) if name in ops.DROPOUT and found["train"] is False else frozenset()
