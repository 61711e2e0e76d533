"""Runs a model again against the transcript of its trace.

A trace shows one path through the model's Python. To learn whether the model takes that path in another mode or at
another size too, it is run again, and each of its calls is answered from the transcript. That computes nothing, not
even a shape. If every call is found there with the very same operands, the traced graph holds for that run as well.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode

from fxfusion.capturing.terms import Autograd
from fxfusion.capturing.transcript import (
    HOOKS,
    SHAPE_QUESTIONS,
    Call,
    Transcript,
    is_asked_by_the_model,
    is_question,
    name_of,
)
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves, map_leaves
from fxfusion.support.interrupts import interruption_point
from fxfusion.support.patching import Patches
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import DisableTorchFunction, is_fake, nn_module, without_dispatch_modes

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_DROPOUTS = frozenset({"dropout", "dropout_", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"})
_RESHAPES = frozenset({"expand", "expand_as", "broadcast_to", "view", "reshape", "contiguous"})
_PLAIN_MODULE_CALLS = Patches({(nn.Module, "__call__"): nn.Module._wrapped_call_impl})


class Diverged(BaseException):
    """The replay has left the traced path. No handler in the model may catch that."""

    def __init__(self, in_a_number: bool = False) -> None:
        self.in_a_number = in_a_number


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
        name, asks = name_of(func)
        if name == "_set_grad_enabled":
            return func(*args, **kwargs)
        if name in HOOKS and self._drops_hooks:
            return transcript.drop_hook(name)
        if self._seen:
            self._seen((args, kwargs))
        if is_question(name, asks, args, kwargs):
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
