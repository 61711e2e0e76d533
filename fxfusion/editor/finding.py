"""Looks steps up by name, type or function, alone or in chains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from fxfusion.editor.nodes import Step, producer
from fxfusion.editor.program import Program
from fxfusion.editor.proxies import OUT_OF_PLACE
from fxfusion.errors import EditError, did_you_mean

Selector = str | type[nn.Module] | Callable[..., Any]


class Finder:
    def __init__(self, program: Program, model: nn.Module) -> None:
        self._program = program
        self._layers = dict(model.named_modules(remove_duplicate=False))
        del self._layers[""]
        self._by_name: dict[str, list[Step]] = {name: [] for name in self._layers}
        self.remember(program.steps)

    def remember(self, steps: list[Step]) -> None:
        """A name that once existed finds nothing after an erase; only a name that never did is an error."""
        for step in steps:
            self._by_name.setdefault(step.name, []).append(step)

    def find(self, selector: Selector) -> list[Step]:
        if isinstance(selector, str):
            return self._named(selector)
        steps = self._program.steps
        if isinstance(selector, type) and issubclass(selector, nn.Module):
            return [step for step in steps if isinstance(step.module, selector)]
        if isinstance(selector, nn.Module) or not callable(selector):
            raise EditError(f"expected a name, a module class or a function, got a {type(selector).__name__}")
        name = _op_name(selector)
        return [
            step for step in steps if step.kind in ("function", "method") and _op_name(step.target) == name
        ]

    def _named(self, name: str) -> list[Step]:
        if found := [step for step in self._by_name.get(name, ()) if step in self._program]:
            self._by_name[name] = found
            return self._program.in_order(found)
        steps = self._program.steps
        if name in self._layers:
            if aliased := [step for step in steps if step.module is self._layers[name]]:
                return aliased
            # A ModuleList is never called itself; its members are.
            below = {step for step in steps if step.module is not None and step.name.startswith(f"{name}.")}
            if below:
                return self._program.in_order(step for step in below if below.isdisjoint(step.inside))
        for step in steps:
            if step.kind == "layer" and name.startswith(f"{step.name}."):
                assert step.module is not None
                if name in dict(step.module.named_modules(prefix=step.name)):
                    reason = step.kept_whole or "it was added by an edit"
                    raise EditError(f"{name!r} is inside {step}, which is a single node because {reason}")
        if name not in self._by_name:
            raise EditError(f"no node is named {name!r}.{did_you_mean(name, sorted(self._by_name))}")
        return []

    def chains(self, selectors: Sequence[Selector]) -> list[list[Step]]:
        """Runs of steps that each feed the next, earliest first and without overlap."""
        firsts = self.find(selectors[0])
        rest = [set(self.find(selector)) for selector in selectors[1:]]
        claimed: set[Step] = set()
        chains = []
        for first in firsts:
            chain = self._extend([first], rest, claimed)
            if chain is not None:
                chains.append(chain)
                claimed.update(member for link in chain for member in self._program.span(link))
        return chains

    def _extend(self, chain: list[Step], rest: list[set[Step]], claimed: set[Step]) -> list[Step] | None:
        last = chain[-1]
        if not claimed.isdisjoint(self._program.span(last)):
            return None
        if not rest:
            return chain
        source = producer(last)
        for step in self._program.receivers(source if isinstance(source, Step) else last):
            if step not in rest[0] or step is last or last in step.inside or step in last.inside:
                continue
            follows = any(producer(operand) is source for operand in step.operands())
            if follows and (found := self._extend([*chain, step], rest[1:], claimed)):
                return found
        return None


def _op_name(target: Any) -> str:
    """`torch.relu`, `F.relu`, `x.relu()` and `x.relu_()` are one op."""
    target = OUT_OF_PLACE.get(target, target)
    return getattr(target, "__name__", str(target)).strip("_")
