"""The GraphModule that the runner returns."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.interface import Interface
from fxfusion.runtime import saving
from fxfusion.runtime.forward_source import ForwardWriter, has_plain_output
from fxfusion.runtime.packing import PackedWeights, Packing
from fxfusion.support.torch_internals import forward_from_source


class _Calling(fx.CodeGen):
    """Lets fx.Interpreter take and give what ``forward`` does."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface = interface

    def process_inputs(self, *args: Any) -> Any:
        args, kwargs = saving.exported_call(args)
        bound = self.interface.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.interface.enter(*bound.arguments.values())

    def process_outputs(self, outputs: Any) -> Any:
        return outputs if has_plain_output(self.interface) else self.interface.leave(outputs)


class OptimizedModule(BuiltModule):
    """Its graph holds registered ops. Its ``forward`` checks the inputs and calls each op the cheapest way."""

    def __init__(
        self,
        attributes: Mapping[str, Any],
        graph: fx.Graph,
        interface: Interface | None = None,
        unsaved: Collection[str] = (),
        training: bool = False,
    ) -> None:
        self.__dict__["interface"] = None
        self.__dict__["packed"] = PackedWeights()
        super().__init__(nn.Module(), fx.Graph(), "OptimizedModule")
        self.interface: Interface | None = interface
        self.packed: PackedWeights
        self.attribute_paths = list(attributes)
        self.training = training
        for path, held in attributes.items():
            self._install(path, held, persistent=path not in unsaved)
        if interface:
            graph.set_codegen(_Calling(interface))
        self.graph = graph

    def _install(self, path: str, held: Any, persistent: bool) -> None:
        if isinstance(held, Packing):
            self.packed.add(path, held)
            self.__dict__[path] = self.packed[path]
            return
        owner: nn.Module = self
        *parents, name = path.split(".")
        for parent in parents:
            if parent not in owner._modules:
                owner.add_module(parent, nn.Module().train(self.training))
            owner = owner.get_submodule(parent)
        if isinstance(held, torch.Tensor) and not isinstance(held, nn.Parameter):
            owner.register_buffer(name, held, persistent)
        else:
            setattr(owner, name, held)

    def packing_call(self, name: str) -> tuple[Any, torch.Tensor, tuple[Any, ...]] | None:
        if name not in self.packed:
            return None
        packing = self.packed.recipe(name)
        return packing.function, packing.weight, packing.options

    def recompile(self) -> Any:
        writer = ForwardWriter(self._graph, self.interface, set(self._buffers), self.packed)
        self._code = writer.source() if len(self._graph.nodes) else "def forward(self): pass\n"
        self._lineno_map, self._prologue_start = {}, 0
        type(self).forward = forward_from_source(self._code, writer.namespace)
        return fx.graph.PythonCode(self._code, writer.namespace, {})

    def train(self, mode: bool = True) -> OptimizedModule:
        if self.training and not mode and any(map(_is_in_training_mode, self.graph.nodes)):
            warnings.warn(
                "This module was captured in training mode, and eval() does not change its dropout or batch norm. "
                "Call eval() on the model and optimise it again.",
                stacklevel=3,
            )
        return super().train(mode)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        saving.check_conversion(self, fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # which is how tracers list a module's tensors
            for call in saving.engine_calls(self):
                call.refuse_state("state_dict")
        super()._save_to_state_dict(destination, prefix, keep_vars)
        saving.save_packed(self, destination, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for call in saving.engine_calls(self):
            call.refuse_state("load_state_dict")
        *_, missing, _, errors = rest
        saving.load_packed(self, state, prefix, missing, errors)
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.load_module, (saving.dump_module(self),), saving.additions(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> OptimizedModule:
        saved = saving.dump_module(self)
        saved["attributes"] = copy.deepcopy(saved["attributes"], memo)
        twin = memo[id(self)] = saving.load_module(saved)
        for own, other in zip(self.graph.nodes, twin.graph.nodes):
            other.meta = dict(own.meta)
        vars(twin).update(copy.deepcopy(saving.additions(self), memo))
        return twin

    def __copy__(self) -> OptimizedModule:
        twin = saving.load_module(saving.dump_module(self))
        vars(twin).update(saving.additions(self))
        return twin


def _is_in_training_mode(node: fx.Node) -> bool:
    name = str(node.target)
    return name.startswith("aten.") and (
        ("dropout" in name and node.args[2] is True) or ("batch_norm" in name and node.args[5] is True)
    )
