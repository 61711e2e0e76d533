"""Other ways to write a part of a user's pattern, which take other ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from fxfusion.ir.desc import same_shape
from fxfusion.ir.ops import arguments, op_name
from fxfusion.patterns.agreement import val_of
from fxfusion.patterns.state import Site, State
from fxfusion.patterns.tree import Items, Literal, Op, Pattern, Wrapper

Compile = Callable[[Any], Pattern]


class Respelt(Wrapper):
    """``part`` as it is written, or one of ``others``. Only ``part`` is spoken of in a near miss."""

    def __init__(self, part: Pattern, others: Sequence[Pattern]) -> None:
        super().__init__(part)
        self.others = others

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for option in (self.part, *self.others):
            if option is not self.part and not (
                isinstance(subject, fx.Node) and op_name(subject) in (option.root_ops() or ())
            ):
                continue
            yield from option.match(subject, state, site)

    def root_ops(self) -> Sequence[str] | None:
        return list({name: None for option in (self.part, *self.others) for name in option.root_ops() or ()})


class _Transposed(Wrapper):
    """A matrix with its two axes swapped, by any op."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if isinstance(subject, fx.Node) and _swaps_matrix(subject, val_of(subject)):
            taken = state.taking(subject).marking(outliving=[subject])
            yield from self.part.match(subject.args[0], taken, Site(subject, "input"))


class _Matrix(Wrapper):
    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if getattr(val_of(subject), "ndim", None) == 2:
            yield from self.part.match(subject, state, site)


class _Axis(Wrapper):
    """The one axis of ``max``, where the pattern has a list of them."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        yield from self.part.match([subject], state, site)
        if not isinstance(self.part, (Literal, Items)):
            yield from self.part.match(subject, state, site)


def _swaps_matrix(node: fx.Node, val: Any) -> bool:
    name, given = op_name(node), arguments(node)
    if val is not None and getattr(val, "ndim", None) != 2:
        return False
    if name in ("transpose", "permute"):
        axes = given["dims"] if name == "permute" else [given["dim0"], given["dim1"]]
        if not isinstance(axes, (list, tuple)) or not all(type(axis) is int for axis in axes):
            return False
        order = [axis % 2 for axis in axes]
        return all(-2 <= axis < 2 for axis in axes) and (
            order == [1, 0] or (name == "transpose" and order == [0, 1])
        )
    return name in ("t", "numpy_T", "mT")


def _is_inner(node: Any, *names: str) -> bool:
    """True for such a call if the pattern uses it once and gives it no name."""
    return (
        isinstance(node, fx.Node)
        and op_name(node) in names
        and len(node.users) == 1
        and "returned" not in node.meta
    )


def _product_with_transpose(node: Any) -> tuple[Any, Any] | None:
    if op_name(node) != "matmul" or not _is_inner(
        other := node.args[1], "t", "numpy_T", "mT", "transpose", "permute"
    ):
        return None
    return (node.args[0], other.args[0]) if _swaps_matrix(other, None) else None


def _linear(compile: Compile, x: Any, weight: Any, bias: Any) -> Pattern:
    return Op("linear", {"input": compile(x), "weight": _Matrix(compile(weight)), "bias": compile(bias)})


def other_spellings(node: fx.Node, compile: Compile) -> Iterator[Pattern]:
    name, given, nothing = op_name(node), arguments(node), Literal(None)
    if name in ("clamp_min", "clamp_max"):
        yield Op(
            "clamp",
            {"input": nothing, "min": nothing, "max": nothing} | {k: compile(v) for k, v in given.items()},
        )
    elif name == "clamp":
        for bound, other in (("min", "max"), ("max", "min")):
            if given[other] is None:
                yield Op(f"clamp_{bound}", {"input": compile(given["input"]), bound: compile(given[bound])})
    elif name in ("amax", "amin"):
        pair = Op(name[1:], {k: compile(v) for k, v in given.items()} | {"dim": _Axis(compile(given["dim"]))})
        yield Op("getitem", {"input": pair, "index": Literal(0)})
    elif (
        node.target is operator.getitem
        and given["index"] == 0
        and op_name(both := given["input"]) in ("max", "min")
    ):
        if not any(user.users or "returned" in user.meta for user in both.users if user is not node):
            found = {k: compile(v) for k, v in arguments(both).items()}
            yield Op(f"a{op_name(both)}", found | {"dim": Items([found["dim"]])})
    elif name == "mul" and given["input"] is given["other"]:
        yield Op("pow", {"input": compile(given["input"]), "exponent": Literal(2)})
    elif name == "pow" and type(given["exponent"]) in (int, float) and given["exponent"] == 2:
        yield Op("mul", {"input": compile(given["input"]), "other": compile(given["input"])})
    elif name == "linear":
        product = Op(
            "matmul", {"input": compile(given["input"]), "other": _Transposed(compile(given["weight"]))}
        )
        yield _WithoutBias(product, compile(given["bias"]))
        if given["bias"] is not None:
            yield Op("add", {"input": product, "other": _Bias(compile(given["bias"])), "alpha": Literal(1)})
    elif operands := _product_with_transpose(node):
        yield _linear(compile, *operands, None)
    elif name == "add" and given.get("alpha") == 1:
        for term, bias in (node.args, node.args[::-1]) if len(node.args) == 2 else ():
            if _is_inner(term, "matmul") and (operands := _product_with_transpose(term)):
                yield _linear(compile, *operands, bias)


class _WithoutBias(Wrapper):
    """A product, where the pattern's linear may have None for a bias."""

    def __init__(self, product: Pattern, bias: Pattern) -> None:
        super().__init__(product)
        self.bias = bias

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for bound in self.part.match(subject, state, site):
            yield from self.bias.match(None, bound, Site(subject, "bias"))


class _Bias(Wrapper):
    """What is added to a product is a linear's bias if it has one value for each column, in the product's dtype."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        bias, total = val_of(subject), val_of(site.node)
        operands = [val_of(each) for each in site.node.all_input_nodes] if site.node else []
        if getattr(bias, "ndim", None) != 1 or total is None:
            return
        if all(same_shape(val.shape[-1:], total.shape[-1:]) and val.dtype == total.dtype for val in operands):
            yield from self.part.match(subject, state, site)
