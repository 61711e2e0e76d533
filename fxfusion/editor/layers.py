"""The tree of layers and weights behind the steps: it decides the `state_dict` keys."""

from __future__ import annotations

import copy
import itertools

import torch
from torch import nn

from fxfusion.editor.copying import copy_module, plain_tensors
from fxfusion.editor.nodes import Step, join

# Load hooks are left out because each is tied to the very module that it was registered on.
_MODULE_STATE = [name for name in vars(nn.Module()) if not name.startswith("_load_state_dict")]
_SETTINGS = (bool, int, float, str, type(None))


def _ancestors(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


class LayerTree:
    """The model's hierarchy, with a bare `nn.Module` for each container whose forward became steps."""

    def __init__(self, model: nn.Module, steps: list[Step], constants: dict[str, torch.Tensor]) -> None:
        layers = {step.target for step in steps if step.kind in ("layer", "attribute")}
        opened = {path for step in steps if step.module is not None for path in _ancestors(step.target)}
        opened |= {step.target for step in steps if step.kind == "subnet"}
        opened = {path for path in opened if layers.isdisjoint([path, *_ancestors(path)])}
        originals = {id(model.get_submodule(path)): model.get_submodule(path) for path in ("", *opened)}
        bare = {key: _bare_copy(module) for key, module in originals.items()}
        for container in bare.values():
            for name, child in container._modules.items():
                container._modules[name] = bare.get(id(child), child)
        self.root = bare[id(model)]
        self._containers = set(bare.values())
        self._needs_eval: set[str] = set()
        for name, tensor in constants.items():
            self.root.register_buffer(name, tensor.clone(), persistent=False)

    def add(self, module: nn.Module, scope: str, name: str, training: bool) -> str:
        """Registers a layer under `name` or the next free variant of it, and returns its dotted name."""
        while self.root.get_submodule(scope) not in self._containers:
            scope = scope.rpartition(".")[0]
        container = self.root.get_submodule(scope)
        variants = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        name = next(variant for variant in variants if not hasattr(container, variant))
        container.add_module(name, module)
        path = join(scope, name)
        self._needs_eval.discard(path)
        if not training:
            self._needs_eval.add(path)
        return path

    def is_training(self, path: str) -> bool:
        return self.root.get_submodule(path).training and path not in self._needs_eval

    def release(self, removed: list[Step], remaining: list[Step]) -> None:
        """Drops the layers of removed steps, unless something still calls them or reads their weights."""
        needed = {step.target for step in remaining if step.kind in ("layer", "attribute", "subnet")}
        needed |= {ancestor for path in needed for ancestor in _ancestors(path)}
        present = dict(self.root.named_modules(remove_duplicate=False))
        paths = {step.target for step in removed if step.module is not None}
        # A layer that is registered under several names loses the others only with its last use.
        unused = {present[path] for path in paths} - {present.get(path) for path in needed}
        paths |= {path for path, module in present.items() if module in unused}
        for path in paths - needed:
            scope, _, name = path.rpartition(".")
            if present[scope] in self._containers:
                present[scope]._modules.pop(name, None)
                self._needs_eval.discard(path)

    def snapshot(self) -> nn.Module:
        """An independent copy, in which new layers are in eval mode wherever their surroundings are."""
        root = copy_module(self.root)
        for path, module in root.named_modules(remove_duplicate=False):
            if path in self._needs_eval:
                module.eval()
        return root


def _bare_copy(module: nn.Module) -> nn.Module:
    bare = nn.Module()
    settings = {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS)}
    vars(bare).update(settings, **plain_tensors(module))
    vars(bare).update({name: copy.copy(vars(module)[name]) for name in _MODULE_STATE if name in vars(module)})
    return bare
