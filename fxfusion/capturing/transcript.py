"""The torch calls that a model makes while it is traced, and replays of the model against them.

A trace shows one path through the model's Python. To learn whether the model takes that path in another mode or at
another size too, it is run again, and each of its calls is answered from the transcript. That computes nothing, not
even a shape. If every call is found there with the very same operands, the traced graph holds for that run as well.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from fxfusion.capturing.python_state import Question
from fxfusion.capturing.terms import Autograd
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves, map_leaves
from fxfusion.support.interrupts import interruption_point
from fxfusion.support.patching import Patches
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import DisableTorchFunction, is_fake, nn_module, without_dispatch_modes

SHAPE_QUESTIONS = frozenset({"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"})
_STRIDE_QUESTIONS = frozenset({"stride", "storage_offset", "dim_order"})
_QUESTIONS = SHAPE_QUESTIONS | {"is_floating_point", "is_complex", "element_size", "type", "get_device"}
_ALIAS_QUESTIONS = frozenset({"_base", "_is_view", "untyped_storage", "storage", "is_set_to"})
_TENSOR_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_AUTOGRAD_QUESTIONS = frozenset({"requires_grad", "is_leaf", "grad_fn"})
_HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "retain_grad"})
_READS_VALUES = frozenset({"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_DROPOUTS = frozenset({"dropout", "dropout_", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"})
_LIFT = torch.ops.aten.lift_fresh_copy.default
_FAKING = (
    _LIFT,
    torch.ops.aten.detach.default,
    torch.empty_strided,
    torch.device,
)  # export's part in torch.from_numpy
_RESHAPES = frozenset({"expand", "expand_as", "broadcast_to", "view", "reshape", "contiguous"})
_STOP_GRADIENTS = ("detach", "data", "new_", "zeros_like", "ones_like", "full_like", "empty_like", "rand")
_PLAIN_MODULE_CALLS = Patches({(nn.Module, "__call__"): nn.Module._wrapped_call_impl})
_PLUMBING = frozenset({
    "torch", "torch._ops", "torch._tensor", "torch.overrides", "torch.utils._device", "torch._export.non_strict_utils",
    "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording",
})  # fmt: skip
_RUNS_MODELS = (
    "torch.nn.",
    "torch.distributions.",
    "torch._dynamo.variables.tensor",
    "torch._dynamo.symbolic_convert",
)  # Dynamo, in a torch.cond
INPUTS = 1  # a bit among those that say what a tensor is computed from. Each weight has a higher one.


class Diverged(BaseException):
    """The replay has left the traced path. No handler in the model may catch that."""

    def __init__(self, in_a_number: bool = False) -> None:
        self.in_a_number = in_a_number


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


def _name(func: Any) -> tuple[str, bool]:
    """Of the function or attribute, and whether it only asks about a tensor."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
        return name, name not in _TENSOR_ATTRIBUTES
    return name, name in _QUESTIONS or name in _STRIDE_QUESTIONS or name == "is_contiguous"


def _is_question(name: str, asks: bool, args: Any, kwargs: Any) -> bool:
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
        name, asks = _name(func)
        if name in _HOOKS:
            return self.drop_hook(name)
        self.asks_aliasing |= name in _ALIAS_QUESTIONS and is_asked_by_the_model(sys._getframe(1))
        if is_question := _is_question(name, asks, args, kwargs):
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
        if is_question:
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


class Replay(TorchFunctionMode):
    """Answers a model's calls from a transcript. It may leave out calls without effects, as it does with a cache."""

    def __init__(
        self,
        transcript: Transcript,
        autograd: Autograd | None = None,
        compares_gradients: bool = False,
        contiguous: bool | None = None,
        sizes: Mapping[Any, int] | None = None,
        seen: Callable[[Any], None] | None = None,
        merged: Mapping[int, torch.Tensor] | None = None,
        drops_hooks: bool = False,
    ) -> None:
        super().__init__()
        self._transcript, self._autograd, self._contiguous = transcript, autograd, contiguous
        self._sizes, self._seen, self._drops_hooks = sizes or {}, seen, drops_hooks
        self._next = 0
        self._equal = self._repeated_results(merged) if merged else self._unchanged_views()
        self._compares_gradients = compares_gradients

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps the replay from export's own modes and hooks, which would record it."""
        hooks = nn_module._global_buffer_registration_hooks
        with ExitStack() as stack:
            for _ in torch.overrides._get_current_function_mode_stack():
                stack.enter_context(torch.overrides._pop_mode_temporarily())
            stack.enter_context(disable_proxy_modes_tracing())
            stack.enter_context(without_dispatch_modes())  # so that torch.from_numpy keeps its numbers
            stack.enter_context(_PLAIN_MODULE_CALLS)
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, transcript = kwargs or {}, self._transcript
        name, asks = _name(func)
        if name == "_set_grad_enabled":
            return func(*args, **kwargs)
        if name in _HOOKS and self._drops_hooks:
            return transcript.drop_hook(name)
        if self._seen:
            self._seen((args, kwargs))
        if _is_question(name, asks, args, kwargs):
            if name not in SHAPE_QUESTIONS and not is_asked_by_the_model(sys._getframe(1)):
                return func(*args, **kwargs)
            if name == "is_contiguous" and transcript.is_from_inputs(args[0]):
                transcript.asks_contiguity = True
                return func(*args, **kwargs) if self._contiguous is None else self._contiguous
            answer = transcript.answer(name, args, func(*args, **kwargs), self._autograd)
            return self._as_numbers(answer) if self._sizes else answer
        interruption_point()
        in_a_number = False
        for index in range(self._next, len(transcript.calls)):
            call = transcript.calls[index]
            if call.func == func and (not self._compares_gradients or self._in_same_mode(call)):
                if self.same(self._plain(name, *call.operands), self._plain(name, args, kwargs)):
                    self._next = index + 1
                    return list(call.result) if type(call.result) is list else call.result
                in_a_number |= index == self._next and self._same_fakes(call.operands, (args, kwargs))
            if call.has_effect:
                break
        if name == "contiguous" and self._contiguous is False:
            return args[0]  # it changes no value, and the result lays its inputs out as the graph needs them
        if self._keeps_requires_grad(func, args, kwargs):
            return args[0] if name == "requires_grad_" else None
        raise Diverged(in_a_number)

    def _keeps_requires_grad(self, func: Any, args: Any, kwargs: Any) -> bool:
        """A model's own ``train`` often freezes again what is frozen already."""
        if func not in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return False
        weight, wanted = self._transcript.weights.get(id(args[0])), (*args[1:], *kwargs.values(), True)[0]
        return weight is not None and weight.requires_grad == wanted

    def _as_numbers(self, answer: Any) -> Any:
        if isinstance(answer, torch.Size):
            return torch.Size(map(self._as_numbers, answer))
        is_known = isinstance(answer, torch.SymInt) and answer.node.expr.free_symbols <= self._sizes.keys()
        return int(self._at_sizes(answer)) if is_known else answer

    def _unchanged_views(self) -> dict[int, torch.Tensor]:
        """The operand of each call that does nothing at these sizes, and which the model may therefore leave out."""
        found: dict[int, torch.Tensor] = {}
        for call in self._transcript.calls if self._sizes else ():
            if call.name in _RESHAPES and call.operands[0] and torch.is_tensor(call.result):
                x = call.operands[0][0]
                with DisableTorchFunction():
                    before, after = (
                        [*map(self._at_sizes, each.shape), each.dtype] for each in (x, call.result)
                    )
                if before == after:
                    found[id(call.result)] = found.get(id(x), x)
        return found

    def _repeated_results(self, merged: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Where inputs are one tensor, so are the results of like calls on them. Gives the first for each."""
        found = dict(merged)
        first: dict[Any, torch.Tensor] = {}
        for call in self._transcript.calls:
            if torch.is_tensor(call.result) and not call.has_effect:
                key = call.name, exact_key(map_leaves(call.operands, lambda x: found.get(id(x), x)))
                found.setdefault(id(call.result), first.setdefault(key, call.result))
        return found

    def _plain(self, name: str, args: Any, kwargs: Any) -> Any:
        """Without the flags that change nothing: the mode of a dropout of 0, and causal attention to one position."""
        rate = args[10] if name == "multi_head_attention_forward" else kwargs.get("p")
        if "training" in kwargs and rate == 0:
            return args, kwargs | {"training": False}
        if name in _DROPOUTS and len(args) == 3 and args[1] == 0:
            return args[:2], kwargs
        if name in _RECURRENT and len(args) == 9:
            at = 6 if type(args[3]) is bool else 7  # a packed sequence has one more operand
            layers, rate = args[at - 2 : at]
            return (args[:at] + args[at + 1 :] if rate == 0 or layers == 1 else args), kwargs
        if name == "scaled_dot_product_attention" and self._sizes and len(args) > 1:
            with DisableTorchFunction():
                if self._at_sizes(args[1].shape[-2]) == 1:
                    return args, kwargs | {"is_causal": False}
        return args, kwargs

    def _in_same_mode(self, call: Call) -> bool:
        return call.has_gradients == torch.is_grad_enabled()

    def finish(self, traced: Any, replayed: Any) -> None:
        if self._seen:
            self._seen(replayed)
        if any(call.has_effect for call in self._transcript.calls[self._next :]):
            raise Diverged
        if not self.same(traced, replayed):
            raise Diverged

    def same(self, traced: Any, given: Any) -> bool:
        if traced is given or self._equal.get(id(traced), traced) is self._equal.get(id(given), given):
            return True
        if isinstance(traced, (tuple, list)):
            return (
                isinstance(given, (tuple, list))
                and len(traced) == len(given)
                and all(map(self.same, traced, given))
            )
        if isinstance(traced, dict):
            return isinstance(given, dict) and self.same([*traced.items()], [*given.items()])
        if isinstance(traced, slice) and isinstance(given, slice):
            return self.same(*((each.start, each.stop, each.step) for each in (traced, given)))
        if isinstance(traced, torch.Tensor) or isinstance(given, torch.Tensor):
            return torch.is_tensor(traced) and torch.is_tensor(given) and self._same_constant(traced, given)
        if isinstance(traced, SYMBOLIC) or isinstance(given, SYMBOLIC):
            first, second = self._at_sizes(traced), self._at_sizes(given)
            return (
                float(first) == second if type(second) is float and first.is_number else bool(first == second)
            )
        if isinstance(traced, np.ndarray):
            return isinstance(given, np.ndarray) and traced.tobytes() == given.tobytes()
        return type(traced) is type(given) and (traced == given or repr(traced) == repr(given))

    def _at_sizes(self, item: Any) -> Any:
        return item.node.expr.xreplace(self._sizes) if isinstance(item, SYMBOLIC) else item

    def _same_constant(self, traced: torch.Tensor, given: torch.Tensor) -> bool:
        """Such as a table that the trace computed from weights, and that an earlier call has left in a cache."""
        if is_fake(given):
            return False
        with without_dispatch_modes(), DisableTorchFunction(), own_draws():
            try:
                real = self._transcript.computed(traced)
                return (real.dtype, real.device) == (given.dtype, given.device) and real.equal(given)
            except (LookupError, RuntimeError, TypeError):
                return False

    def _same_fakes(self, traced: Any, given: Any) -> bool:
        first, second = (
            [id(x) for x in leaves(tree) if torch.is_tensor(x) and is_fake(x)] for tree in (traced, given)
        )
        return [key for key in first if key not in self._transcript.literals] == second


def _any_requires_grad(weights: list[torch.Tensor]) -> bool:
    return any(weight.requires_grad for weight in weights)


def _values(tensor: torch.Tensor) -> str:
    return repr(tensor.tolist())
