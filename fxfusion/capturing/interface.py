"""How a built module is called: its signature, and the inputs that it was built for."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad

from fxfusion.capturing.terms import Terms
from fxfusion.errors import InputError, first_line
from fxfusion.support.torch_internals import SYMPY_INTERP, any_autocast_enabled, pytree

_REBUILD = "Optimise the model again with such an input as the example"
_EMPTY = (
    "An empty input is taken only where the Dim starts at 0, the model treats it like any other and the target's "
    "kernels take it, as those of 'portable' do. Give it to the model itself."
)


@dataclass
class Argument:
    name: str
    kind: str  # the name of an inspect.Parameter kind
    default: Any
    spec: pytree.TreeSpec | None  # None if the examples left it out


@dataclass
class Check:
    """Any input passes. The base of the checks below."""

    label: str
    is_input = True

    def admit(self, item: Any) -> Any:
        return item

    def shortcut(self, name: str) -> str | None:
        """Code that is true only for an input that ``admit`` gives back as it is, if there is such code."""
        return None


@dataclass
class LiteralCheck(Check):
    value: Any
    is_input = False

    def admit(self, item: Any) -> Any:
        if not same_literal(item, self.value):
            given = "a tensor" if torch.is_tensor(item) else repr(item)
            raise InputError(
                f"{self.label} is {given}, but this module was built for {self.value!r}. {_REBUILD}."
            )
        return item


@dataclass
class TensorCheck(Check):
    shape: tuple[int | str, ...]  # a string is a dynamic size
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None = None  # set where the graph depends on the order of the axes in memory
    may_copy: bool = False
    allows_grad: bool = True

    def shortcut(self, name: str) -> str | None:
        static = all(type(size) is int for size in self.shape)
        if not static or self.device.type != "cpu" or self.order not in (None, tuple(range(len(self.shape)))):
            return None
        code = (
            f"type({name}) is Tensor and {name}.dtype is {self.dtype} and {name}.is_cpu "
            f"and {name}.layout is torch.strided and not {name}.is_nested "
            f"and {name}.shape == {tuple(self.shape)} and not {name}.requires_grad"
        )
        return code if self.order is None else f"{code} and {name}.is_contiguous()"

    def _fits(self, shape: torch.Size) -> bool:
        if len(shape) != len(self.shape):
            return False
        for size, own in zip(shape, self.shape):  # noqa: SIM110 (this runs on every call, and all() is slower)
            if type(own) is int and size != own:
                return False
        return True

    def admit(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            raise InputError(
                f"{self.label} must be a tensor, as it was in the example inputs, not {type(item).__name__}"
            )
        if item.dtype != self.dtype or item.device != self.device:
            raise InputError(
                f"{self.label} is {item.dtype} on {item.device}, but this module was built for {self.dtype} on "
                f"{self.device}. Convert the input, or optimise the model again with such an example."
            )
        if item.layout != torch.strided or item.is_nested:
            raise InputError(
                f"{self.label} is not a dense tensor, as its example was. Convert it with to_dense()."
            )
        shape = item.shape
        if not self._fits(shape):
            raise InputError(
                f"{self.label} has the shape {list(shape)}, but this module was built for "
                f"[{', '.join(map(str, self.shape))}]. {_REBUILD}, or with dynamic_shapes."
            )
        if not self.allows_grad and item.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{self.label} requires a gradient, but this module was built for inference. Call it under "
                "torch.no_grad(), or optimise with freeze=False."
            )
        if (
            not self.allows_grad
            and forward_ad._current_level >= 0
            and forward_ad.unpack_dual(item).tangent is not None
        ):
            raise InputError(
                f"{self.label} has a tangent, but this module was built for inference. Optimise with freeze=False."
            )
        if self.order is None or item.permute(self.order).is_contiguous():
            return item
        if not self.may_copy:
            raise InputError(
                f"{self.label} is not laid out in memory as the example was, and the model depends on that. {_REBUILD}."
            )
        return (
            item.permute(self.order)
            .contiguous()
            .permute([self.order.index(axis) for axis in range(item.ndim)])
        )


def _has_key_order(item: Any, spec: pytree.TreeSpec) -> bool:
    return bool(
        pytree.tree_structure(item) == pytree.tree_structure(spec.unflatten(spec.flatten_up_to(item)))
    )


def same_literal(a: Any, b: Any) -> bool:
    return a is b or (
        type(a) is type(b)
        and not torch.is_tensor(a)
        and (repr(a) == repr(b) if isinstance(a, float) else bool(a == b))
    )


@dataclass
class SizeRules:
    """What must hold among dynamic sizes, as Python expressions over the flat ``inputs``."""

    definitions: dict[str, str] = field(default_factory=dict)
    conditions: list[tuple[str, str]] = field(default_factory=list)  # code, and how it reads

    def compile(self) -> Callable[[Sequence[Any]], str | None]:
        lines = [
            "def broken_rule(inputs):",
            *(f"    {name} = {code}" for name, code in self.definitions.items()),
        ]
        for code, text in self.conditions:
            # A rule may divide by a size that is 0 for these inputs, and then does not hold.
            lines += ["    try:", f"        if not ({code}): return {text!r}"]
            lines += ["    except ZeroDivisionError:", f"        return {text!r}"]
        namespace: dict[str, Any] = {**SYMPY_INTERP, "math": math, "torch": torch}
        exec("\n".join([*lines, "    return None"]), namespace)
        return namespace["broken_rule"]


@dataclass
class Interface:
    arguments: list[Argument]
    checks: list[Check]  # one for each leaf of the arguments
    size_rules: SizeRules
    output_spec: pytree.TreeSpec | None = None
    terms: Terms = field(default_factory=Terms)

    def __post_init__(self) -> None:
        self._broken_rule = self.size_rules.compile() if self.size_rules.conditions else None
        self._is_flat = all(
            argument.spec is not None and argument.spec.is_leaf() for argument in self.arguments
        )
        self.is_typed = any(isinstance(check, TensorCheck) for check in self.checks)
        self._limits_calls = self.terms.limits_calls
        self.enter = self._with_shortcut()

    def _with_shortcut(self) -> Callable[..., Any]:
        """Gives the graph's inputs for a call's arguments.

        Once a model has run the caches are cold, and the general way takes 20 microseconds, which a small model
        notices. So plain CPU tensors of the built sizes are let in by one expression.
        """
        tests = [code for index, check in enumerate(self.checks) if (code := check.shortcut(f"x{index}"))]
        if not self._is_flat or self._limits_calls or not tests or len(tests) < len(self.checks):
            return self._enter
        names, fits = (
            "".join(f"x{index}, " for index in range(len(tests))),
            " and ".join([*tests, "forward_ad._current_level < 0"]),
        )
        scope = {
            "torch": torch,
            "Tensor": torch.Tensor,
            "autocast": any_autocast_enabled,
            "forward_ad": forward_ad,
            "enter": self._enter,
        }
        return eval(f"lambda {names}: ({names}) if {fits} and not autocast() else enter({names})", scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return Interface, (self.arguments, self.checks, self.size_rules, self.output_spec, self.terms)

    @property
    def signature(self) -> inspect.Signature:
        return inspect.Signature(
            [
                inspect.Parameter(a.name, getattr(inspect.Parameter, a.kind), default=a.default)
                for a in self.arguments
            ]
        )

    def flatten(self, given: Sequence[Any]) -> list[Any]:
        """The leaves of one item for each argument."""
        flat = []
        for argument, item in zip(self.arguments, given):
            if argument.spec is None:
                if item is not argument.default and (
                    item if argument.kind.startswith("VAR") else not same_literal(item, argument.default)
                ):
                    name = ", ".join(item) if argument.kind == "VAR_KEYWORD" else argument.name
                    raise InputError(
                        f"{name} was not among the example inputs that this module was built for. {_REBUILD}."
                    )
            elif argument.spec.is_leaf():
                flat.append(item)
            else:
                try:
                    flat += argument.spec.flatten_up_to(item)
                except ValueError as error:
                    raise InputError(
                        f"{argument.name} is not nested as its example was: {first_line(error)} {_REBUILD}."
                    ) from None
                if self.terms.reads_key_order and not _has_key_order(item, argument.spec):
                    raise InputError(
                        f"The keys in {argument.name} are not in the order of its example, and the model goes "
                        "through them in order. Put them in that order."
                    )
        return flat

    def check(self, flat: Sequence[Any]) -> list[Any]:
        """The graph's inputs. Raises InputError for a call that the module was not built for."""
        if self._limits_calls:
            self.terms.check(flat)
        return self.check_tensors(flat)

    def check_tensors(self, flat: Sequence[Any]) -> list[Any]:
        inputs = []
        for check, item in zip(self.checks, flat):
            admitted = check.admit(item)
            if check.is_input:
                inputs.append(admitted)
        if self._broken_rule and (rule := self._broken_rule(flat)):
            shapes = ", ".join(
                f"{c.label}: {list(x.shape)}" for c, x in zip(self.checks, flat) if torch.is_tensor(x)
            )
            is_empty = any(torch.is_tensor(x) and 0 in x.shape for x in flat)
            advice = _EMPTY if is_empty else f"{_REBUILD}, or with wider dynamic_shapes."
            raise InputError(f"This module was built for sizes where {rule}, but got {shapes}. {advice}")
        return inputs

    def _enter(self, *given: Any) -> list[Any]:
        if self.is_typed and any_autocast_enabled():
            raise InputError(
                "Autocast is on, but this module was built for fixed dtypes. Call it outside torch.autocast, or "
                "enter torch.autocast inside the model's forward and optimise it again."
            )
        return self.check(given if self._is_flat else self.flatten(given))

    def leave(self, flat: Sequence[Any]) -> Any:
        assert self.output_spec is not None
        return self.output_spec.unflatten(flat)
