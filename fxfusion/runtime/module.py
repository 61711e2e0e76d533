"""The GraphModule that the runner returns."""

from __future__ import annotations

import copy
import operator
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.interface import Interface
from fxfusion.capturing.python_state import PythonState
from fxfusion.errors import InputError
from fxfusion.runtime import saving
from fxfusion.runtime.engine_call import EngineCall
from fxfusion.runtime.forward_source import ForwardWriter, has_plain_output
from fxfusion.runtime.packing import PackedWeights, Packing
from fxfusion.support.torch_internals import forward_from_source

_MODE = operator.attrgetter("training")


class _Calling(fx.CodeGen):
    """Lets fx.Interpreter take and give what ``forward`` does."""

    _call = threading.local()  # the arguments, on their way from process_inputs to process_outputs

    def __init__(self, module: OptimizedModule, interface: Interface) -> None:
        super().__init__()
        self.interface, self._module = interface, weakref.ref(module)

    def process_inputs(self, *args: Any) -> Any:
        if (module := self._module()) is not None:
            module.check_state()
        args, kwargs = saving.exported_call(args)
        bound = self.interface.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if self.interface.terms.stores:
            self._call.arguments = [*bound.arguments.values()]
        return self.interface.enter(*bound.arguments.values())

    def process_outputs(self, outputs: Any) -> Any:
        if has_plain_output(self.interface):
            return outputs
        outputs = self.interface.leave(outputs)
        if not self.interface.terms.stores:
            return outputs
        return self.interface.terms.store(
            outputs, self._module() or nn.Module(), vars(self._call).pop("arguments")
        )


class OptimizedModule(BuiltModule):
    """Its graph holds registered ops. Its ``forward`` checks the inputs and calls each op the cheapest way."""

    def __init__(
        self,
        attributes: Mapping[str, Any],
        graph: fx.Graph,
        interface: Interface | None = None,
        unsaved: Collection[str] = (),
        training: bool = False,
        python_state: PythonState | None = None,
    ) -> None:
        self.__dict__["interface"] = None
        self.__dict__["_python_state"] = python_state
        self.__dict__["packed"] = PackedWeights()
        super().__init__(nn.Module(), fx.Graph(), "OptimizedModule")
        self.interface: Interface | None = interface
        self.packed: PackedWeights
        self._name_holders: list[Any] = []  # these only hold the model's tensors under the model's names
        self.attribute_paths = list(attributes)
        self.training = training
        self.mode_that_fits: bool | None = training  # None once train() has asked for what the graph is not
        for path, held in attributes.items():
            self._install(path, held, persistent=path not in unsaved)
        if interface:
            graph.set_codegen(_Calling(self, interface))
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
                self._name_holders.append(owner._modules[parent])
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
        checks_state = self._python_state is not None or len(self._train_modes) < 2
        bare = [
            name for name, child in self._modules.items() if isinstance(child, EngineCall) and child.is_bare
        ]
        writer = ForwardWriter(
            self._graph, self.interface, set(self._buffers), self.packed, checks_state, bare
        )
        self._code = writer.source() if len(self._graph.nodes) else "def forward(self): pass\n"
        self._lineno_map, self._prologue_start = {}, 0
        type(self).forward = forward_from_source(self._code, writer.namespace)
        return fx.graph.PythonCode(self._code, writer.namespace, {})

    @property
    def _train_modes(self) -> tuple[bool, ...]:
        return self.interface.terms.train_modes if self.interface else (False, True)

    def train(self, mode: bool = True) -> OptimizedModule:
        """A parent switches all its children, perhaps only for a moment. So it is a call that is refused, not this."""
        self.mode_that_fits = mode if mode in self._train_modes else None
        if self._python_state is not None:
            self._python_state.has_own_mode = True
        return super().train(mode)

    def check_state(self) -> None:
        if self.training is not self.mode_that_fits and len(self._train_modes) < 2:
            asked, other = ("train()", "eval()") if self.training else ("eval()", "train()")
            back = f"Call {other} on this module, or call" if self._train_modes else "Call"
            raise InputError(
                f"{asked} was called on this module or on a parent, but its graph was traced in another mode, in "
                f"which the model computes something else. {back} {asked} on the model and optimise it again."
            )
        if (
            self._name_holders
            and len(self._train_modes) < 2
            and (not self.training) in map(_MODE, self._name_holders)
        ):
            raise InputError(
                "train() or eval() was called on a part of this module, which does not change its graph. Set the "
                "modes on the model, and optimise it again."
            )
        if self._python_state is not None and not torch.compiler.is_compiling():
            self._python_state.check()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        saving.check_conversion(self, fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        saving.save_packed(self, destination, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for call in saving.engine_calls(self):
            call.check_reach("load_state_dict")  # before anything is loaded
        *_, missing, _, errors = rest
        saving.load_packed(self, state, prefix, missing, errors)
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.load_module, (saving.dump_module(self, for_pickle=True),), saving.additions(self)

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


class LazyModule(OptimizedModule):
    """One that is seldom called, and whose ``forward`` is written when it is. A copy is an OptimizedModule."""

    def recompile(self) -> Any:
        self._code = ""
        # Each module has a class of its own.
        type(self).forward = LazyModule.forward  # type: ignore[method-assign]

    def forward(self, *inputs: Any) -> Any:
        if type(self).forward is LazyModule.forward:  # else the caller has kept this method from before
            super().recompile()
        return self.forward(*inputs)
