"""The torch calls that a model makes while it is traced, and what it asks about tensors."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from fxfusion.capturing.python_state import Question
from fxfusion.capturing.terms import Autograd
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.support.interrupts import interruption_point
from fxfusion.support.torch_internals import DisableTorchFunction, is_fake

SHAPE_QUESTIONS = frozenset({"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"})
_STRIDE_QUESTIONS = frozenset({"stride", "storage_offset", "dim_order"})
_QUESTIONS = SHAPE_QUESTIONS | {"is_floating_point", "is_complex", "element_size", "type", "get_device"}
_ALIAS_QUESTIONS = frozenset(
    {"_base", "_is_view", "untyped_storage", "storage", "is_set_to", "_version", "is_inference"}
)
_TENSOR_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_AUTOGRAD_QUESTIONS = frozenset({"requires_grad", "is_leaf", "grad_fn"})
HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "retain_grad"})
_READS_VALUES = frozenset({"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__"})
_LIFT = torch.ops.aten.lift_fresh_copy.default
# Export's part in torch.from_numpy.
_FAKING = (
    _LIFT,
    torch.ops.aten.detach.default,
    torch.empty_strided,
    torch.device,
)
_STOP_GRADIENTS = ("detach", "data", "new_", "zeros_like", "ones_like", "full_like", "empty_like", "rand")
_PLUMBING = frozenset({
    "torch", "torch._ops", "torch._tensor", "torch.overrides", "torch.utils._device", "torch._export.non_strict_utils",
    "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording",
})  # fmt: skip
# The last two are for Dynamo in a torch.cond.
_RUNS_MODELS = (
    "torch.nn.",
    "torch.distributions.",
    "torch._dynamo.variables.tensor",
    "torch._dynamo.symbolic_convert",
)
INPUTS = 1  # a bit among those that say what a tensor is computed from. Each weight has a higher one.


class Call(NamedTuple):
    func: Any
    name: str
    operands: Any
    result: Any
    has_gradients: bool

    @property
    def has_effect(self) -> bool:
        results = [x for x in leaves(self.result) if torch.is_tensor(x)]
        args, kwargs = self.operands
        writes = self.name.endswith("_") and not self.name.endswith("__")
        return (
            not results
            or writes
            or bool(kwargs.get("inplace") or kwargs.get("training"))
            or "out" in kwargs
            or hasattr(self.func, "namespace")  # an op from torch.ops may do anything
            or (self.name.startswith("__i") and results[0] is args[0])
        )


def is_asked_by_the_model(frame: Any) -> bool:
    """False where it is torch's tracing that asks. The Python of torch's layers runs in eager too, and so counts."""
    # Generated code, such as Dynamo's guards, has no module.
    while (module := frame.f_globals.get("__name__", "torch")) in _PLUMBING:
        frame = frame.f_back
    return not module.startswith("torch.") or module.startswith(_RUNS_MODELS)


def name_of(func: Any) -> tuple[str, bool]:
    """Of the function or attribute, and whether it only asks about a tensor."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
        return name, name not in _TENSOR_ATTRIBUTES
    return name, name in _QUESTIONS or name in _STRIDE_QUESTIONS or name == "is_contiguous"


def is_question(name: str, asks: bool, args: Any, kwargs: Any) -> bool:
    return asks and not (name == "type" and (len(args) > 1 or kwargs))


class Transcript(TorchFunctionMode):
    """``weights`` has the caller's tensor for the id of each fake. Questions are answered as in ``autograd``."""

    def __init__(
        self, inputs: list[torch.Tensor], weights: Mapping[int, torch.Tensor], autograd: Autograd | None
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.shapes_read: list[tuple[torch.Tensor, str]] = []
        self.asks_contiguity = self.reads_strides = self.asks_autograd = self.is_inside_torch = False
        self.reads_grad = self.hooks_gradients = self.asks_aliasing = False
        self.code: set[CodeType] | None = None  # if set, it collects the functions that make calls
        self._caller = sys._getframe(1).f_code
        self.autograd, self.weights = autograd, weights
        self.literals: dict[
            int, torch.Tensor
        ] = {}  # the real tensor for the id of a fake, as from torch.from_numpy
        self._kept: list[Any] = []  # so that no other object gets their ids
        self._inputs = {*map(id, inputs)}
        self._sources = dict.fromkeys(self._inputs, INPUTS)
        self._bits = {key: 2 << index for index, key in enumerate(weights)}
        self._gradients = self._sources | self._bits
        self._trained = sum(bit for key, bit in self._bits.items() if weights[key].requires_grad)
        self._asked: set[int] = set()  # the bits of each tensor that autograd was asked about

    def is_from_inputs(self, tensor: torch.Tensor) -> bool:
        return bool(self._sources.get(id(tensor)))

    def is_from_trained_weights(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self.weights and bool(self._gradients.get(id(tensor), 0) & self._trained)

    def questions(self) -> list[Question]:
        """What the model's Python has asked of tensors that outlive the call."""
        groups = [
            [self.weights[key] for key, bit in self._bits.items() if bit & asked] for asked in self._asked
        ]
        read = [call.operands[0][0] for call in self.calls if call.name in _READS_VALUES]
        return [
            *(("The requires_grad of a weight", partial(_any_requires_grad, group)) for group in groups),
            *(("A tensor that is read as a number", partial(_values, x)) for x in read if not is_fake(x)),
        ]

    def drop_hook(self, name: str) -> RemovableHandle | None:
        """A graph holds no hook, and a fake may refuse one although ``answer`` has said that it takes a gradient."""
        self.hooks_gradients = True
        return None if name == "retain_grad" else RemovableHandle(OrderedDict())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name, asks = name_of(func)
        if name in HOOKS:
            return self.drop_hook(name)
        self.asks_aliasing |= name in _ALIAS_QUESTIONS and is_asked_by_the_model(sys._getframe(1))
        if only_asks := is_question(name, asks, args, kwargs):
            if name not in SHAPE_QUESTIONS and not is_asked_by_the_model(sys._getframe(1)):
                return func(*args, **kwargs)
            self._note(name, args[0] if args else kwargs["input"])
        else:
            interruption_point()
            operands = map_leaves((args, kwargs), lambda x: x)  # the model may change its lists later
        if self.code is not None:
            self._note_callers(self.code)
        was_inside, self.is_inside_torch = self.is_inside_torch, name != "__len__"
        try:
            result = func(*args, **kwargs)
        finally:
            self.is_inside_torch = was_inside
        if only_asks:
            return self.answer(name, args, result, self.autograd)
        if func in _FAKING and not is_asked_by_the_model(sys._getframe(1)):
            self.literals |= {id(result): args[0]} if func is _LIFT else {}
            self._kept.append(result)
        elif name != "_set_grad_enabled":
            call = Call(func, name, operands, map_leaves(result, lambda x: x), torch.is_grad_enabled())
            self.calls.append(call._replace(result=result) if isinstance(result, tuple) else call)
            self._follow(call)
        return result

    def _note_callers(self, found: set[CodeType]) -> None:
        frame: Any = sys._getframe(2)
        while frame is not None and frame.f_code is not self._caller:
            module = frame.f_globals.get("__name__", "")
            if not module.startswith("torch.") or module.startswith("torch.nn."):
                found.add(frame.f_code)
            frame = frame.f_back

    def _note(self, name: str, tensor: torch.Tensor) -> None:
        if name in SHAPE_QUESTIONS:
            self.shapes_read.append((tensor, name))
        elif name == "grad":
            self.reads_grad |= id(tensor) in self._inputs or id(tensor) in self.weights
        elif self.is_from_inputs(tensor):
            self.asks_contiguity |= name == "is_contiguous"
            self.reads_strides |= name in _STRIDE_QUESTIONS

    def _follow(self, call: Call) -> None:
        sources = gradients = 0
        given = leaves(call.operands)
        for operand in given:
            sources |= self._sources.get(id(operand), 0)
            gradients |= self._gradients.get(id(operand), 0)
        if call.name.startswith(_STOP_GRADIENTS) or not call.has_gradients:
            gradients = 0
        for result in given[:1] if call.name == "__setitem__" else leaves(call.result):
            if isinstance(result, (torch.Tensor, *SYMBOLIC)):
                self._sources[id(result)] = self._sources.get(id(result), 0) | sources
                self._gradients[id(result)] = self._gradients.get(id(result), 0) | gradients

    def answer(self, name: str, args: Any, traced: Any, autograd: Autograd | None) -> Any:
        """Export detaches the inputs and frozen weights, so the fakes do not say what the model would be told."""
        if name not in _AUTOGRAD_QUESTIONS:
            return traced
        tensor = args[0]
        self.asks_autograd |= id(tensor) not in self.weights
        self._asked.add(sources := self._gradients.get(id(tensor), 0))
        if autograd is None:
            is_weight = name == "requires_grad" and id(tensor) in self.weights
            return bool(sources & self._trained) if is_weight else traced
        wanted = self._trained | (INPUTS if autograd.inputs_require_grad else 0)
        is_leaf = id(tensor) in self._inputs or id(tensor) in self.weights
        with DisableTorchFunction():
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
        required = is_inexact and bool(sources & wanted)
        required = required and (is_leaf or autograd.mode == "grad")
        if name == "requires_grad":
            return required
        has_history = required and not is_leaf
        return not has_history if name == "is_leaf" else (traced or object()) if has_history else None

    def computed(self, fake: Any) -> Any:
        """The real value of a tensor that comes from weights alone. Raises LookupError for any other."""
        if not isinstance(fake, torch.Tensor) or not is_fake(fake):
            return fake
        if id(fake) in self.weights:
            return self.weights[id(fake)].detach()
        if id(fake) in self.literals:
            return self.literals[id(fake)]
        for call in self.calls if not self.is_from_inputs(fake) else ():
            for index, result in enumerate(leaves(call.result)):
                if result is fake and not call.has_effect:
                    args, kwargs = map_leaves(call.operands, self.computed)
                    return leaves(call.func(*args, **kwargs))[index]
        raise LookupError


def _any_requires_grad(weights: list[torch.Tensor]) -> bool:
    return any(weight.requires_grad for weight in weights)


def _values(tensor: torch.Tensor) -> str:
    return repr(tensor.tolist())
