import pytest

pytest.importorskip("transformers")

from benchmarks.architectures import ARCHITECTURES
from benchmarks.sweep import disagreement
from benchmarks.transformer_structure import optimized, structure_of, wanted_structure


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "vit", "llama"])
def test_nothing_written_out_is_left(name, dynamic):
    architecture = ARCHITECTURES[f"transformers/{name}"]
    model, example = architecture.build(), architecture.inputs(2)
    module = optimized(model, example, dynamic)
    assert structure_of(module) == wanted_structure(model.config)
    other = architecture.inputs(3) if name == "vit" else architecture.inputs(3, 7)
    assert disagreement(model, module, other if dynamic else example)[1] is None
