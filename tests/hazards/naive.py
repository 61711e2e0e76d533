"""Passes as a hurried user writes them: the algebra is right, and no hazard is checked."""

import torch
from torch.nn import functional

from fxfusion import FusionBasePass, PatternFusionPass, SubgraphBoundary, SubgraphRewriter, pattern


class MatMulAdd(PatternFusionPass):
    @pattern
    def matmul_add(self, a, b, c):
        return a @ b + c

    def replacement(self, match):
        return torch.addmm(match["c"], match["a"], match["b"])


class DoubleNegation(PatternFusionPass):
    @pattern
    def twice(self, x):
        return x.neg().neg()

    def replacement(self, match):
        return match["x"]


class AddZeros(PatternFusionPass):
    @pattern
    def add_zeros(self, x, y):
        return x + torch.zeros_like(y)

    def replacement(self, match):
        return match["x"].clone()


class Doubling(PatternFusionPass):
    @pattern
    def times_two(self, x):
        return x * 2

    def replacement(self, match):
        return match["x"] + match["x"]


class Silu(PatternFusionPass):
    @pattern
    def gated(self, x):
        return x * x.sigmoid()

    def replacement(self, match):
        return functional.silu(match["x"])


class SoftmaxProduct(PatternFusionPass):
    @pattern
    def weighted(self, scores, values):
        return scores.softmax(-1) @ values

    def replacement(self, match):
        weights = (match["scores"] - match["scores"].amax(-1, keepdim=True)).exp()
        return weights @ match["values"] / weights.sum(-1, keepdim=True)


class TransposedProduct(PatternFusionPass):
    """Its result has other strides than the product's."""

    @pattern
    def product(self, a, b):
        return a @ b

    def replacement(self, match):
        return (match["b"].mT @ match["a"].mT).mT


class ReluBeforeCat(PatternFusionPass):
    recursive = True

    @pattern
    def relu_of_cat(self, a, b, dim: int):
        return torch.cat([a, b], dim).relu()

    def replacement(self, match):
        return torch.cat([match["a"].relu(), match["b"].relu()], match["dim"])


class FlattenedProduct(PatternFusionPass):
    @pattern
    def product(self, a, b):
        return a @ b

    def meet_requirements(self, match):
        return match["a"].ndim == 3

    def replacement(self, match):
        batch, rows, inner = match["a"].shape
        return (match["a"].reshape(batch * rows, inner) @ match["b"]).reshape(batch, rows, -1)


class ProductOfOneSample(FlattenedProduct):
    def meet_requirements(self, match):
        return match["a"].ndim == 3 and match["a"].shape[0] == 4


class ScaleIntoWeight(PatternFusionPass):
    @pattern
    def scaled(self, x, weight, scale: float):
        return (x @ weight) * scale

    def meet_requirements(self, match):
        return match["weight"].constant is not None

    def replacement(self, match):
        return match["x"] @ (match["weight"].constant * match["scale"])


class MergeProducts(FusionBasePass):
    """Merges the first two products, which share their left operand."""

    def run(self, graph):
        first, second, *_ = [*graph.find("matmul"), None]
        if second is not None:

            def merged(*inputs):
                return (first["input"] @ torch.cat([first["other"], second["other"]], 1)).chunk(2, -1)

            SubgraphRewriter(graph).replace(
                SubgraphBoundary([first, second], outputs=[first, second]), merged
            )


class DropUnused(FusionBasePass):
    def run(self, graph):
        for node in graph.nodes:
            if not node.erased and not node.users:
                SubgraphRewriter(graph).replace(SubgraphBoundary([node]), lambda *inputs: ())


class MergeTanhs(FusionBasePass):
    """The tanh of a value is computed once."""

    def run(self, graph):
        first, *others = graph.find("tanh")
        for other in others:
            if other["input"] is first["input"]:
                SubgraphRewriter(graph).replace(SubgraphBoundary([other]), lambda *inputs: first)
