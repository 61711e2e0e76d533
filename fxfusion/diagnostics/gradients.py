"""Takes gradients for a comparison, and says whether two sets of them agree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.random_values import RandomValues
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import op_name
from fxfusion.support.comparison import tolerance_for

Gradients = dict[Any, torch.Tensor]


def weighted_gradients(outputs: Iterable[Any], sources: Mapping[Any, torch.Tensor]) -> Gradients:
    """Of a randomly weighted sum of the outputs: a plain sum would hide errors behind a softmax or a norm."""
    random = RandomValues()
    weighted = [(x, random.normal(x)) for x in outputs if torch.is_tensor(x) and tolerance_for(x.dtype)]
    pairs = [(output, weight.to(output.dtype)) for output, weight in weighted if output.requires_grad]
    if not pairs or not sources:
        return {name: torch.zeros_like(source) for name, source in sources.items()}
    ends, seeds = zip(*pairs)
    found = torch.autograd.grad(ends, list(sources.values()), seeds, materialize_grads=True)
    return {name: gradient.to_dense() for name, gradient in zip(sources, found)}


def gradient_errors(expected: Gradients, actual: Gradients) -> dict[Any, float]:
    """Each error as a share of its gradient, in the L2 norm.

    Rounding moves a few values across a kink such as ReLU's, which changes their gradients entirely. That would
    decide the largest error, and hardly shows in this one. Where the reference is not finite, nothing is compared.
    """

    def size(tensor: torch.Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))

    known = {name: gradient.isfinite() for name, gradient in expected.items()}
    sizes = {name: size(gradient.where(known[name], 0)) for name, gradient in expected.items()}
    errors = {}
    for name in filter(actual.__contains__, expected):
        # A gradient that is zero in theory, such as that of attention's key bias, holds only rounding errors.
        noise = allowed_error(expected[name].dtype) * max(sizes.values())
        error = size((actual[name] - expected[name]).where(known[name], 0).nan_to_num(torch.inf))
        errors[name] = error and error / max(sizes[name], noise, 1e-300)
    return errors


def allowed_error(dtype: torch.dtype) -> float:
    """If the share p of the values crosses a kink, the error is the root of p."""
    return float(tolerance_for(dtype) ** 0.5 / 2)


def passes_gradient(operand: fx.Node, results: Iterable[fx.Node]) -> bool:
    """False if no gradient can flow from the model's outputs through these results and this operand."""

    def is_trained(node: fx.Node) -> bool:
        return node.op == "placeholder" or getattr(node.meta.get("attribute"), "requires_grad", False)

    return _leads_to([operand], is_trained, lambda node: node.all_input_nodes) and _leads_to(
        results, lambda node: node.op == "output", lambda node: node.users
    )


def _leads_to(
    starts: Iterable[fx.Node], is_end: Callable[[fx.Node], bool], step: Callable[[fx.Node], Iterable[fx.Node]]
) -> bool:
    pending = list(starts)
    seen = set(pending)
    while pending:
        node = pending.pop()
        vals = [val for val in leaves(node.meta.get("val")) if torch.is_tensor(val)]
        if node.op != "output" and (
            op_name(node) == "detach" or (vals and not any(tolerance_for(val.dtype) for val in vals))
        ):
            continue
        if is_end(node):
            return True
        pending += (fresh := set(step(node)) - seen)
        seen |= fresh
    return False
