"""The tree of layers and weights behind the steps: it decides the `state_dict` keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import nn

from fxfusion.editor.containers import container_for
from fxfusion.editor.copying import call_hooks, copy_module
from fxfusion.editor.edited_module import reserved_names
from fxfusion.editor.nodes import Step, join
from fxfusion.editor.source_code import words_of_forward
from fxfusion.support.reach import Reach

_Slot = tuple[nn.Module, str]  # a parent, and the name of one of its children


def _ancestors(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _reached_by_functions(model: nn.Module, opened: Collection[int]) -> Collection[int]:
    """The ids of all that the result's hooks, and the functions that its layers hold, can reach."""
    layers = [module for module in model.modules() if id(module) not in opened]
    held = [value for layer in layers for value in vars(layer).values() if callable(value)]
    hooks = [hook for module in model.modules() for hook in call_hooks(module)]
    return Reach([held, hooks], through_code=True).objects.keys()


class LayerTree:
    """The model's hierarchy, with a `Container` for each module whose forward became steps."""

    def __init__(self, model: nn.Module, steps: list[Step], constants: dict[str, torch.Tensor]) -> None:
        layers = {step.target for step in steps if step.kind in ("layer", "attribute")}
        opened = {path for step in steps if step.module is not None for path in _ancestors(step.target)}
        opened |= {step.target for step in steps if step.kind == "subnet"}
        opened = {path for path in opened if layers.isdisjoint([path, *_ancestors(path)])}
        originals = {id(model.get_submodule(path)): model.get_submodule(path) for path in ("", *opened)}
        read = {word for module in originals.values() for word in words_of_forward(module)}
        reached = _reached_by_functions(model, originals)
        bare = {key: container_for(module, read, key in reached) for key, module in originals.items()}
        for container in bare.values():
            for name, child in container._modules.items():
                container._modules[name] = bare.get(id(child), child)
        self.root: nn.Module = bare[id(model)]
        self._containers = set(bare.values())
        self._needs_eval: set[str] = set()
        for name, tensor in constants.items():
            self.root.register_buffer(name, tensor.clone(), persistent=False)
        self._suffixes: Counter[_Slot] = Counter()
        self._routes: dict[Step, list[tuple[_Slot, nn.Module]]] = {}
        self._uses: Counter[_Slot | nn.Module] = Counter()  # how many routes pass through each
        self._slots: defaultdict[nn.Module | None, list[_Slot]] = defaultdict(list)
        for container in self._containers:
            for name, child in container._modules.items():
                self._slots[child].append((container, name))
        self.retain(step for step in steps if step.kind in ("layer", "attribute", "subnet"))

    def add(self, module: nn.Module, scope: str, name: str, training: bool) -> str:
        """Registers a layer under `name` or the next free variant of it, and returns its dotted name."""
        while self.root.get_submodule(scope) not in self._containers:
            scope = scope.rpartition(".")[0]
        container = self.root.get_submodule(scope)
        stem = name = name.replace(".", "_")
        while hasattr(container, name) or (container is self.root and name in reserved_names()):
            self._suffixes[container, stem] += 1
            name = f"{stem}_{self._suffixes[container, stem]}"
        container.add_module(name, module)
        self._slots[module].append((container, name))
        path = join(scope, name)
        self._needs_eval.discard(path)
        if not training:
            self._needs_eval.add(path)
        return path

    def is_training(self, path: str) -> bool:
        return self.root.get_submodule(path).training and path not in self._needs_eval

    def retain(self, steps: Iterable[Step]) -> None:
        """Notes the modules that lie on the way to what each step calls or reads."""
        for step in steps:
            parent, route = self.root, self._routes.setdefault(step, [])
            for name in step.target.split("."):
                if (child := parent._modules.get(name)) is None:
                    break
                route.append(((parent, name), child))
                self._uses.update(route[-1])
                parent = child

    def release(self, removed: list[Step]) -> None:
        """Drops the layers of removed steps, unless something still calls them or reads their weights."""
        routes = {step: self._routes.pop(step, []) for step in removed}
        for route in routes.values():
            self._uses.subtract(part for stop in route for part in stop)
        for slot, module in (route[-1] for step, route in routes.items() if step.module is not None):
            # A layer that is registered under several names loses the others only with its last use.
            for parent, name in [slot] if self._uses[module] else self._slots.pop(module, []):
                is_idle = not self._uses[parent, name] and parent._modules.get(name) is module
                if is_idle and parent in self._containers:
                    del parent._modules[name]

    def snapshot(self) -> nn.Module:
        """An independent copy, in which new layers are in eval mode wherever their surroundings are."""
        root = copy_module(self.root)
        for path, module in root.named_modules(remove_duplicate=False):
            if path in self._needs_eval:
                module.eval()
        return root
