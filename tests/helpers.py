"""Small helpers that many tests share."""

from collections import Counter

import torch
from torch import nn

from benchmarks.distances import judged_in_16_bits
from fxfusion.ir.ops import op_name
from fxfusion.pipeline.registry import registered_passes


class Fn(nn.Module):
    """A module in eval mode whose forward is ``function(self, x, ...)``, with these layers and weights."""

    def __new__(cls, function, **parts):
        return super().__new__(type("Model", (Fn,), {"forward": function}) if cls is Fn else cls)

    def __init__(self, function, **parts):
        super().__init__()
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def __reduce_ex__(self, protocol):
        return object.__new__, (type(self),), vars(self)


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(*shape, dtype=dtype))


def randomized(model):
    """Gives every norm non-trivial statistics, gains and shifts."""
    for layer in model.modules():
        if "Norm" in type(layer).__name__:
            for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model


def ops(module):
    """How many calls to each op a built module makes, apart from those by which `native` keeps a NaN."""
    names = (op_name(node) for node in module.graph.nodes if node.op.startswith("call_"))
    return Counter(name for name in names if "keeping_nan" not in name)


def exact_passes():
    """The built-in ones, but for those that need a quantised model, a lower precision or training."""
    inexact = (".precision.passes", ".torchao_models", ".dequantize")
    known = [(name, info) for name, info in registered_passes().items() if name != "builtin.AdditiveMask"]
    return [name for name, info in known if info.builtin and not info.cls.__module__.endswith(inexact)]


def calls_made(work):
    """How many functions, built-in ones too, ``work`` calls: a measure of cost that no other load disturbs."""
    import cProfile

    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def farther_than_eager(exact, eager, ours):
    """Also allows half a step in every element, since a small result of eager's may be right by luck."""
    if getattr(eager, "dtype", None) not in (torch.bfloat16, torch.float16) or exact.shape != eager.shape:
        return None
    counts, limits = eager.isfinite() & exact.isfinite(), torch.finfo(eager.dtype)
    exact, eager, ours = (x[counts] for x in (exact, eager, ours))
    half_steps = exact.double().abs().clamp(min=limits.smallest_normal).norm() * limits.eps / 2
    return judged_in_16_bits(exact, eager, ours, half_steps)[1]
