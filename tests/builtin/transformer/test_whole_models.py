import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight

import fxfusion

pytest.importorskip("transformers")

from benchmarks.architectures import ARCHITECTURES
from benchmarks.sweep import disagreement
from benchmarks.transformer_structure import Structure, optimized, structure_of, wanted_structure


@pytest.mark.parametrize(
    ("name", "dynamic"), [("bert", False), ("vit", False), ("t5", False), ("gpt2", True), ("llama", True)]
)
def test_nothing_written_out_is_left(name, dynamic):
    architecture = ARCHITECTURES[f"transformers/{name}"]
    model, example = architecture.build(), architecture.inputs(2)
    module = optimized(model, example, dynamic)
    assert structure_of(module) == wanted_structure(model.config)
    assert disagreement(model, module, architecture.inputs(3, 7) if dynamic else example)[1] is None


def test_what_is_written_out_is_counted():
    def forward(self, x):
        x = x * x.square().mean(-1, keepdim=True).rsqrt()
        x = F.scaled_dot_product_attention(x @ self.w, x @ self.w.T, x @ self.w.T)
        return (1 + x.erf()).softmax(-1).tanh()

    module = fxfusion.optimize(Fn(forward, w=weight(4, 4)), (torch.randn(4, 4),), passes=[])
    assert structure_of(module) == Structure(1, merged_qkv=0, softmaxes=1, norm_parts=2, gelu_parts=1)
