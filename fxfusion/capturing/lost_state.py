"""Notices a model that carries state from call to call outside its buffers, which torch.export drops."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from fxfusion.capturing import trials
from fxfusion.capturing.failures import USE_THE_BACKEND
from fxfusion.support.comparison import difference
from fxfusion.support.errors import CaptureError
from fxfusion.support.module_copies import Copy
from fxfusion.support.object_parts import Parts, parts_of
from fxfusion.support.torch_internals import pytree

_MODULE_TABLES = frozenset(vars(nn.Module()))
_CALLS = 3


class LostState:
    """Adds a hook to the copy that is about to be exported. Export undoes some changes once forward returns."""

    def __init__(self, copy: Copy[nn.Module]) -> None:
        self._copy = copy
        self._changed: list[str] = []
        modules = list(copy.module.modules())
        self._tables = {id(vars(module).get(name)) for module in modules for name in _MODULE_TABLES}
        self._recurrent = [
            (module, list(module._flat_weights), module._flat_weight_refs)
            for module in modules
            if isinstance(module, nn.RNNBase)
        ]
        copy.module.register_forward_hook(self._after)

    def _after(self, *_: Any) -> None:
        # A recurrent layer lists its weights anew on seeing fakes. That is no state, but export would warn of it.
        lists = {id(held) for module, *_ in self._recurrent for held in vars(module).values()}
        for module, weights, references in self._recurrent:
            vars(module).update(_flat_weights=weights, _flat_weight_refs=references)
        self._changed = [
            name
            for item, before in self._copy.changed()
            if id(item) not in self._tables and id(item) not in lists
            for name in self._names(item, before)
            if name not in ("_flat_weights", "forward")
        ]

    def _names(self, item: Any, before: Parts) -> list[str]:
        now, absent = parts_of(item).attributes, object()
        names = [
            name
            for name in now | before.attributes
            if now.get(name, absent) is not before.attributes.get(name, absent)
        ]
        if names:
            return ["a variable of a closure" if name == "cell_contents" else name for name in names]
        held_as = (
            name
            for parts in self._copy.reach.parts.values()
            for name, held in parts.attributes.items()
            if self._copy.twin(held) is item and name != "cell_contents"
        )
        return [next(held_as, f"a {type(item).__name__}")]

    def check(self, model: nn.Module, program: ExportedProgram) -> None:
        """Most changes are caches or logs. Calling the model several times shows whether it reads one back."""
        if not self._changed or not trials.can_run(model, program):
            return
        calls = [
            pytree.tree_map(lambda x, seed=seed: trials.with_noise(x, seed), program.example_inputs)
            for seed in range(_CALLS)
        ]
        try:
            runs = [trials.answers(each, calls) for each in (model, program.module(check_guards=False))]
        except CaptureError:
            raise
        except Exception:
            return  # the model takes only certain values, or only one call
        first, *later = map(difference, *runs)
        if first is None and any(later):
            raise CaptureError(
                f"{type(model).__name__} keeps state from call to call in {', '.join(dict.fromkeys(self._changed))}, "
                f"which torch.export drops. Keep it in a buffer (register_buffer), or use {USE_THE_BACKEND}."
            )
