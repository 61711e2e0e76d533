"""Custom ops that write to their operands, and passes over them that are right if no operands overlap."""

import torch
from torch import Tensor

from fxfusion import PatternFusionPass, pattern

calls = []


def kernel(*written):
    def register(function):
        return torch.library.custom_op(f"writing::{function.__name__}", function, mutates_args=written)

    return register


@kernel("out")
def double(out: Tensor, x: Tensor) -> None:
    out.copy_(x * 2)


@kernel("out")
def double_relu(out: Tensor, x: Tensor) -> None:
    calls.append("double_relu")
    out.copy_((x * 2).relu())


@kernel("out")
def add_double(out: Tensor, x: Tensor, y: Tensor) -> None:
    calls.append("add_double")
    out.copy_((x + y) * 2)


@kernel("x", "total")
def accumulate(x: Tensor, total: Tensor) -> None:
    calls.append("accumulate")
    x.copy_(total.add_(x).sin())


@kernel("out", "total")
def accumulate_double(out: Tensor, x: Tensor, total: Tensor) -> None:
    calls.append("accumulate_double")
    out.copy_(total.add_(x).sin() * 2)


@kernel("cache")
def store_cos(cache: Tensor, x: Tensor) -> None:
    calls.append("store_cos")
    cache[1:] = x[1:].cos()


class DoubleRelu(PatternFusionPass):
    """Leaves other contents in ``out``."""

    @pattern
    def unfused(self, out, x):
        double(out, x)
        return out.relu()

    def replacement(self, match):
        double_relu(out := torch.empty_like(match["out"]), match["x"])
        return out


class AddDouble(PatternFusionPass):
    """Keeps the write, and returns nothing."""

    @pattern
    def unfused(self, out, x, y):
        double(out, x + y)

    def replacement(self, match):
        add_double(match["out"], match["x"], match["y"])


class AccumulateDouble(PatternFusionPass):
    """Keeps two of three writes."""

    @pattern
    def unfused(self, out, x, total):
        accumulate(x, total)
        double(out, x)
        return out, total

    def replacement(self, match):
        accumulate_double(match["out"], match["x"], match["total"])
        return match["out"], match["total"]


class InPlace(PatternFusionPass):
    """Writes where the model does not."""

    @pattern
    def pure(self, x, total):
        total = x + total
        return total.sin(), total

    def operands(self, match):
        return match["x"], match["total"]

    def replacement(self, match):
        accumulate(*(operands := self.operands(match)))
        return operands


class OnClones(InPlace):
    def operands(self, match):
        return match["x"].clone(), match["total"].clone()


class StoreCos(PatternFusionPass):
    """Writes to a part."""

    @pattern
    def unfused(self, cache, x):
        cache[1:] = x[1:].cos()
        return cache

    def replacement(self, match):
        store_cos(match["cache"], match["x"])
        return match["cache"]


class Late(PatternFusionPass):
    """Writes before it reads what the model has read first."""

    @pattern
    def unfused(self, out, x, y):
        before = y.tanh()
        double(out, x)
        return out * before

    def replacement(self, match):
        match["out"].copy_(match["x"] * 2)
        return match["out"] * match["y"].tanh()


class Grouped(PatternFusionPass):
    @pattern
    def unfused(self, out, x):
        double(out, x.neg())
        return out

    def replacement(self, match):
        return match.fuse()


PASSES = DoubleRelu, AddDouble, AccumulateDouble, InPlace, OnClones, StoreCos, Late, Grouped
