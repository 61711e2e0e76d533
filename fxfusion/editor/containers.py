"""What is left, in a result, of a module whose `forward` became steps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from fxfusion.editor.copying import all_tensors, copy_module, plain_tensors
from fxfusion.editor.python_state import PythonState
from fxfusion.editor.source_code import is_torchs
from fxfusion.errors import EditError

# Each hook that runs before loading is tied to the very module that it was registered on.
_MODULE_STATE = [name for name in vars(nn.Module()) if name != "_load_state_dict_pre_hooks"]
_SETTINGS = (bool, int, float, str, type(None))


class _Switch(NamedTuple):
    """What a class's own `train` or `eval` does besides setting the mode, by dotted names."""

    in_other_mode: list[str]
    requires_grad: dict[str, bool]


class Container(nn.Module):
    """Holds the layers and weights, and does for them what the model's class did."""

    _built_in: Collection[str] = ()  # the settings that the trace may have read
    _switches: dict[bool, _Switch | None] | None = None  # for each mode; None for one that cannot be repeated
    _load_hooks: Collection[tuple[Callable[..., Any], bool]] = ()  # each with whether it takes the module

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._built_in and not (isinstance(value, _SETTINGS) and value == vars(self)[name]):
            raise EditError(
                f"{name}={vars(self)[name]!r} is built into the edited module's code. "
                "Set it on the model, and edit that again."
            )
        super().__setattr__(name, value)
        original = vars(self).get("_original")  # the module as hooks and closures know it
        if original is not None and name in vars(original) and name in vars(self):
            vars(original)[name] = value
            for key, child in original._modules.items() if name == "training" else ():
                if child is not None and not isinstance(self._modules.get(key), Container):
                    child.train(value)  # an edit may have taken it out of the result

    def train(self, mode: bool = True) -> Self:
        if self._switches is None:
            return super().train(mode)
        if (switch := self._switches[mode]) is None:
            if mode == self.training:
                return self
            raise EditError(
                "The model's class has a train() or eval() of its own that does more than set modes, which "
                f"the edited module cannot repeat. Call train({mode}) on the model, and edit that again."
            )
        super().train(mode)
        for path, module in self.named_modules(remove_duplicate=False):
            if path in switch.in_other_mode:
                module.training = not mode
        for name, weight in self.named_parameters(remove_duplicate=False):
            weight.requires_grad_(switch.requires_grad.get(name, weight.requires_grad))
        return self

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        for hook, takes_module in self._load_hooks:
            hook(*[self] * takes_module, *args)
        super()._load_from_state_dict(*args)


def container_for(module: nn.Module, read: Collection[str], is_reached: bool) -> Container:
    """`read` names the attributes that the trace may have read. `is_reached`: a hook or closure holds `module`."""
    own = vars(module)
    settings = {name: value for name, value in own.items() if isinstance(value, _SETTINGS)}
    state = (
        settings
        | plain_tensors(module)
        | {name: copy.copy(own[name]) for name in _MODULE_STATE if name in own}
    )
    # Shared, so that a hook still sees the weights after `.to()` or an assignment has replaced them.
    state |= {"_parameters": module._parameters, "_buffers": module._buffers}
    built_in = {name for name in settings if name in read and name not in _MODULE_STATE}
    hooks = [(each.hook, each.with_module) for each in own["_load_state_dict_pre_hooks"].values()]
    # The module may be the result of an earlier edit.
    state["_built_in"] = built_in.union(own.get("_built_in", ()))
    state["_load_hooks"] = [*own.get("_load_hooks", ()), *hooks]
    state["_switches"] = own.get("_switches") or _switches_of(module)
    if (original := module if is_reached else own.get("_original")) is not None:
        state["_original"] = original
    container = Container()
    vars(container).update(state)
    return container


def _switches_of(module: nn.Module) -> dict[bool, _Switch | None] | None:
    """Calls the class's own methods on a copy, and notes what they do."""
    if isinstance(module, Container) or all(map(is_torchs, (type(module).train, type(module).eval))):
        return None
    twin, switches = copy_module(module), {}
    state, is_plain = PythonState(twin), True
    trained = {name: weight.requires_grad for name, weight in twin.named_parameters()}
    for mode in (not module.training, module.training):
        try:
            twin.train() if mode else twin.eval()
        except Exception:  # the model refuses this mode, and so will the result
            is_plain = False
        is_plain &= not state.change(but="training") and all(
            map(_equal, all_tensors(twin), all_tensors(module))
        )
        others = [path for path, part in twin.named_modules() if part.training != mode]
        switches[mode] = _Switch(
            others, {name: weight.requires_grad for name, weight in twin.named_parameters()}
        )
    state.restore()
    for name, flag in trained.items():  # a weight that neither mode touches stays the user's to freeze
        if all(switch.requires_grad.get(name) == flag for switch in switches.values()):
            for switch in switches.values():
                del switch.requires_grad[name]
    return {mode: switch if is_plain else None for mode, switch in switches.items()}


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(a) or a.is_meta or a.equal(b)
