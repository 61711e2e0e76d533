"""The object that hooks see: a node to inspect, which also goes straight into torch calls."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxfusion.errors import FxFusionError, Refused, did_you_mean
from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import constant_of, read_only
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import arguments, op_name
from fxfusion.support.torch_internals import DisableTorchFunction

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph

# The Recorder that torch calls on values go to, while a model, a pattern or a replacement is being recorded.
active_recorder: ContextVar[Any] = ContextVar("active_recorder", default=None)


class NotKnown(FxFusionError):
    """Python asked for something about a value that only exists when the graph runs."""


def _recorder() -> Any:
    recorder = active_recorder.get()
    if recorder is None:
        raise NotKnown(
            "Graph values can be computed with only in a pattern or a replacement. "
            "Elsewhere, read their .shape, .dtype or .constant."
        )
    return recorder


class _Call:
    """A node's arguments by name, which passes ask for again and again."""

    def __init__(self, node: fx.Node) -> None:
        self.target, self.args, self.kwargs = node.target, node.args, node.kwargs
        self.bound = arguments(node)

    @cached_property
    def key(self) -> Hashable:
        return exact_key(self.bound)


class Value:
    """A node of the graph and the value that it computes. There is one for each node, so ``is`` compares them."""

    __slots__ = ("__weakref__", "_call", "graph", "node")
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to us

    def __init__(self, node: fx.Node, graph: Graph) -> None:
        self.node = node
        self.graph = graph
        self._call: _Call | None = None

    def _current_call(self) -> _Call:
        # fx makes new args and kwargs for each change of an operand.
        call, node = self._call, self.node
        if call is None or not (
            call.args is node.args and call.kwargs is node.kwargs and call.target is node.target
        ):
            call = self._call = _Call(node)
        return call

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> str:
        """The op's canonical name, or ``placeholder``, ``get_attr`` or ``output``."""
        return op_name(self.node)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by its schema name."""
        return self.graph.wrap(self._current_call().bound)

    @property
    def args(self) -> tuple[Any, ...]:
        return self.graph.wrap(self.node.args)

    @property
    def inputs(self) -> list[Value]:
        return [*map(self.graph.value, self.node.all_input_nodes)]

    @property
    def users(self) -> list[Value]:
        return [*map(self.graph.value, sorted(self.node.users))]

    @property
    def erased(self) -> bool:
        """True once a rewrite has removed this node."""
        return self.node not in self.graph

    @property
    def is_pure(self) -> bool:
        """True for a call that is known to do nothing but compute the same result from the same operands."""
        return effects.is_repeatable(self.node)

    @property
    def is_written(self) -> bool:
        """True if some node may write to this value's memory."""
        return bool(self.graph.written) and not self.graph.written.isdisjoint(aliasing.buffers(self.node))

    @property
    def is_tensor(self) -> bool:
        """True if the value is one tensor whose shape and dtype are known."""
        return isinstance(self.node.meta.get("val"), torch.Tensor)

    @property
    def call_key(self) -> Any:
        """Hashable, and equal for two nodes that make the same call on the same operands."""
        return self.op, self._current_call().key

    @property
    def constant(self) -> torch.Tensor | None:
        """A read-only tensor if the value is known now, otherwise None."""
        with DisableTorchFunction():
            known = constant_of(self.graph, self.node)
        return read_only(known) if isinstance(known, torch.Tensor) else None

    @property
    def shape(self) -> Any:
        return self._metadata("shape")

    @property
    def dtype(self) -> Any:
        return self._metadata("dtype")

    @property
    def device(self) -> Any:
        return self._metadata("device")

    @property
    def ndim(self) -> Any:
        return self._metadata("ndim")

    @property
    def desc(self) -> TensorDesc:
        assert self.graph.inference or self.fake() is None
        return TensorDesc.of(self.fake(), self.graph.inference.symbols.names if self.graph.inference else {})

    def fake(self) -> torch.Tensor:
        """The fake tensor that stands for this value."""
        session, recorder = self.graph.active_session, active_recorder.get()
        if session and not session.shapes_visible and not (recorder and recorder.inside_torch):
            raise NotKnown(
                f"The shape and dtype of {self.name} are not known in the stage BEFORE_INFER_SHAPE. "
                "Register the pass with stage=CustomPassStage.AFTER_INFER_SHAPE."
            )
        val = self.node.meta.get("val")
        if not isinstance(val, torch.Tensor):
            problem = "is not one tensor" if val is not None else "has a shape that could not be inferred"
            raise Refused(f"{self.name} {problem}")
        return val

    def _metadata(self, name: str) -> Any:
        recorder = active_recorder.get()
        return recorder.attribute(self, name) if recorder else getattr(self.fake(), name)

    def with_args(self, **changes: Any) -> Any:
        """In a replacement: the same call, with these arguments changed."""
        return _recorder().call_again(self, changes)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return _recorder().call(operator.getitem, (self, key), {})
        bound = self._current_call().bound
        if key not in bound:
            raise KeyError(
                f"{self.op} has no argument {key!r}, only {', '.join(bound)}.{did_you_mean(key, bound)}"
            )
        return self.graph.wrap(bound[key])

    def __setitem__(self, key: Any, item: Any) -> None:
        _recorder().call(operator.setitem, (self, key, item), {})

    def __getattr__(self, name: str) -> Any:
        recorder = active_recorder.get()
        if name.startswith("__") or not (hasattr(torch.Tensor, name) or (recorder and name == "index")):
            raise AttributeError(f"Neither a graph value nor a tensor has the attribute {name!r}")
        if name in _METADATA_METHODS and recorder is None:
            return getattr(self.fake(), name)
        if callable(getattr(torch.Tensor, name, None)):
            return partial(_recorder().method, name, self)
        return self._metadata(name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _recorder().call(func, tuple(args), kwargs or {})

    def __iter__(self) -> Iterator[Any]:
        # Without shapes, only the unpacking statement itself says how many items there are.
        frame = sys._getframe(1)
        instruction = next(i for i in dis.get_instructions(frame.f_code) if i.offset >= frame.f_lasti)
        return iter(_recorder().unpack(self, instruction.opname, instruction.argval))

    def __len__(self) -> int:
        if "val" not in self.node.meta and self.graph.active_session is None:
            # A TypeError, because *value asks for a length only as a hint.
            raise TypeError(f"The length of {self.name} is not known until the graph runs")
        return self.shape[0] if self.fake().ndim else len(self.fake())  # type: ignore[no-any-return]

    def _number(self) -> Any:
        known = self.constant
        if known is None:
            raise NotKnown(f"The contents of {self.name} are not known until the graph runs")
        return known.item()

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __eq__(self, other: object) -> Any:
        recorder = active_recorder.get()
        return recorder.call(operator.eq, (self, other), {}) if recorder else self is other

    def __ne__(self, other: object) -> Any:
        recorder = active_recorder.get()
        return recorder.call(operator.ne, (self, other), {}) if recorder else self is not other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    if TYPE_CHECKING:
        __add__: Any
        __radd__: Any
        __sub__: Any
        __rsub__: Any
        __mul__: Any
        __rmul__: Any
        __truediv__: Any
        __rtruediv__: Any
        __matmul__: Any
        __pow__: Any
        __neg__: Any


_METADATA_METHODS = frozenset(
    {"size", "dim", "numel", "is_floating_point", "is_complex", "element_size", "is_contiguous", "stride"}
)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return _recorder().call(function, operands[::-1] if reflected else operands, {})

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "lshift", "rshift"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))
