"""Makes inputs of other sizes for a module that was built with dynamic shapes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxfusion.capturing.inputs import nest
from fxfusion.diagnostics.other_inputs import other_sizes


def at_other_sizes(module: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """For each dynamic size in turn: the examples with it made 1, a little different and much larger."""
    interface = module.interface
    bound = interface.signature.bind(*args, **kwargs)
    given = set(bound.arguments)
    bound.apply_defaults()
    for sizes, resized in other_sizes(interface, interface.flatten(list(bound.arguments.values()))):
        named = nest(interface.arguments, resized)
        bound.arguments = {name: named[name] for name in named if name in given}
        yield f"inputs with {sizes}", (bound.args, bound.kwargs)
