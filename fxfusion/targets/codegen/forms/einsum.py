"""einsum, as sums and a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fxfusion.builtin.products import einsum_labels
from fxfusion.targets.codegen.forms.pointwise import apply
from fxfusion.targets.codegen.forms.products import matmul
from fxfusion.targets.codegen.forms.table import Call, form, require
from fxfusion.targets.codegen.ir.expressions import A, B
from fxfusion.targets.codegen.ir.reductions import SUM, reduced
from fxfusion.targets.codegen.ir.sizes import Size
from fxfusion.targets.codegen.ir.tensors import Tensor, moved, reshaped


class Term(NamedTuple):
    x: Tensor
    labels: Sequence[Any]  # of its axes. One that repeats takes a diagonal.

    @property
    def sizes(self) -> dict[Any, Size]:
        """An axis of one element is as good as none."""
        return {label: size for label, size in zip(self.labels, self.x.shape) if size != 1}

    def arranged(self, wanted: Sequence[Any]) -> Tensor:
        """With an axis of one element for each label that it lacks."""
        places = [list(wanted).index(label) if label in self.sizes else None for label in self.labels]

        def order(own: Sequence[int]) -> list[int]:
            known = dict.fromkeys(place for axis in own if (place := places[axis]) is not None)
            return [*(place for place in range(len(wanted)) if place not in known), *known]

        shape = [self.sizes.get(label, 1) for label in wanted]
        return moved(self.x, shape, lambda index: [0 if at is None else index[at] for at in places], order)

    def summed(self, kept: set[Any]) -> Term:
        labels = list(self.sizes)
        axes = [axis for axis, label in enumerate(labels) if label not in kept]
        return Term(reduced(self.arranged(labels), axes, SUM, self.x.dtype), labels) if axes else self


@form("einsum")
def _einsum(call: Call, equation: str, tensors: Sequence[Tensor], path: Any) -> Tensor:
    require(len(tensors) <= 2, "it has over two operands, whose order torch chooses")
    *given, result = einsum_labels(equation, [*(x.ndim for x in tensors), len(call.shape)])
    terms = [*map(Term, tensors, given)]
    sizes = {label: size for term in terms for label, size in term.sizes.items()}
    for x, labels in terms:
        call.equate(x.shape, [1 if size == 1 else sizes[label] for label, size in zip(labels, x.shape)])
    if len(terms) == 2:
        left, right = terms
        terms = [
            _product(call, left.summed({*result, *right.sizes}), right.summed({*result, *left.sizes}), result)
        ]
    return terms[0].summed({*result}).arranged(result)


def _product(call: Call, left: Term, right: Term, result: Sequence[Any]) -> Term:
    sizes = left.sizes | right.sizes
    batch, rows, columns = (
        [label for label in result if (label in left.sizes, label in right.sizes) == place]
        for place in ((True, True), (True, False), (False, True))
    )
    inner = [label for label in left.sizes if label in right.sizes and label not in result]
    count, height, depth, width = (math.prod(map(sizes.get, each)) for each in (batch, rows, inner, columns))  # type: ignore[arg-type]
    if 1 in (height, depth, width):  # packing a matrix would cost as much as multiplying by it
        labels = [*batch, *rows, *columns, *inner]
        return Term(apply(call, A * B, left.arranged(labels), right.arranged(labels)), labels)
    a = reshaped(left.arranged([*batch, *rows, *inner]), [count, height, depth])
    b = reshaped(right.arranged([*batch, *inner, *columns]), [count, depth, width])
    labels = [*batch, *rows, *columns]
    product = matmul(replace(call, shape=[count, height, width]), a, b)
    return Term(reshaped(product, [sizes[label] for label in labels]), labels)
