"""Names for the leaves of nested results."""

from __future__ import annotations

from typing import Any

from fxfusion.support.torch_internals import pytree


def named_leaves(prefix: str, nest: Any) -> list[tuple[str, Any]]:
    """Each leaf with its path, as in ``output['logits'][0]``, or else with its number."""
    try:
        return [(prefix + pytree.keystr(path), leaf) for path, leaf in pytree.tree_flatten_with_path(nest)[0]]
    except ValueError:  # a container may be registered with pytree without keys
        return [(f"{prefix} leaf {number}", leaf) for number, leaf in enumerate(pytree.tree_leaves(nest))]
