"""Sessions, gates, and the forms for which ONNX Runtime has a faster kernel."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn, randn

import fxfusion
from fxfusion.support.comparison import difference

pytest.importorskip("onnxruntime")


def in_engine(model, *inputs):
    result = fxfusion.PassRunner(target="onnxruntime").run(model, inputs)
    assert result.report["engine.onnxruntime"].effect_times == 1
    assert difference(model(*inputs), result.module(*inputs)) is None
    return result.module


@pytest.mark.parametrize("boolean", [True, False])
def test_attention_gives_zeros_in_a_row_that_is_all_masked(boolean):
    shown = torch.rand(2, 1, 3, 3) < 0.7
    shown[0, 0, 1] = False
    mask = shown if boolean else randn(shown.shape).masked_fill(~shown, -math.inf)
    in_engine(Fn(lambda m, x, mask: F.scaled_dot_product_attention(x, x, x, mask)), randn(2, 2, 3, 4), mask)


def test_attention_with_a_negative_scale():
    in_engine(Fn(lambda m, x: F.scaled_dot_product_attention(x, x, x, scale=-0.3)), randn(2, 2, 3, 4))


def test_means_over_the_image_and_over_other_axes():
    def forward(m, x):
        pools = F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (1, 2)), F.adaptive_avg_pool2d(x[0], 1)
        return *pools, x.mean((-1, 2)), x.mean((2, 3), keepdim=True), x.mean((1, 2))

    in_engine(Fn(forward), randn(2, 3, 4, 4))


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="blocked convs are for x86"
)
@pytest.mark.parametrize(("batch", "channels", "products"), [(1, 32, 0), (1, 40, 0), (2, 32, 1)])
def test_the_gate_of_one_image_stays_in_the_blocked_layout(monkeypatch, batch, channels, products):
    from fxfusion.targets.onnxruntime import region

    def forward(m, x):
        y = m.first(x).relu()
        return m.last(y * m.excite(m.squeeze(y.mean((2, 3), keepdim=True)).relu()).sigmoid())

    sizes = {
        "first": (16, channels),
        "squeeze": (channels, 16),
        "excite": (16, channels),
        "last": (channels, 16),
    }
    model = Fn(forward, **{name: nn.Conv2d(*size, 1) for name, size in sizes.items()})
    opened, open_session = [], region._session
    monkeypatch.setattr(
        region,
        "_session",
        lambda data, *rest, **more: opened.append(data) or open_session(data, *rest, **more),
    )
    twin, x = copy.deepcopy(in_engine(model, randn(batch, 16, 5, 5))), randn(batch, 16, 5, 5)
    assert difference(model(x), twin(x)) is None
    graph = region.onnx.load_from_string(opened[-1]).graph
    assert [node.op_type for node in graph.node].count("Mul") == products


def test_an_old_version_is_refused_and_auto_leaves_it_out(monkeypatch):
    model, x = Fn(lambda m, x: x.sin()), randn(3)
    module = in_engine(model, x)
    monkeypatch.setattr("onnxruntime.__version__", "1.21.1")
    for use in (lambda: fxfusion.optimize(model, x, target="onnxruntime"), lambda: copy.deepcopy(module)):
        with pytest.raises(fxfusion.ConfigError, match=r"1\.21 is too old.*onnxruntime>=1\.22"):
            use()
    monkeypatch.setattr("fxfusion.targets.inductor.target.Inductor.tried_by_auto", False)
    monkeypatch.setattr("fxfusion.targets.auto.SECONDS_FOR_EACH_TARGET", 0.01)
    notes = fxfusion.PassRunner(target="auto").run(model, x).report.notes
    assert any("left out onnxruntime" in note and "too old" in note for note in notes)


def test_weights_beyond_the_limit_stay_in_torch_without_being_copied(monkeypatch):
    monkeypatch.setattr("fxfusion.targets.onnxruntime.translation.MAX_WEIGHT_BYTES", 1000)
    monkeypatch.delattr("onnx.numpy_helper.from_array")
    model, x = nn.Linear(20, 20).eval(), randn(2, 20)
    result = fxfusion.PassRunner(target="onnxruntime").run(model, x)
    assert "weights take 1,680 bytes" in result.report["engine.onnxruntime"].rejections[0].reason
    assert difference(model(x), result.module(x)) is None


def test_the_saved_region_holds_no_source_path():
    module = in_engine(Fn(lambda m, x: m.layer(x).sin(), layer=nn.Linear(3, 3)), randn(2, 3))
    (region,) = (part for part in module.modules() if type(part).__name__ == "OnnxRuntimeRegion")
    saved = pickle.dumps(region)
    assert b"Sin" in saved and b".py" not in saved


def test_an_index_out_of_range_is_a_clear_error():
    module = in_engine(nn.Embedding(4, 2).eval(), torch.tensor([1, 3]))
    with pytest.raises(fxfusion.InputError, match="out of data bounds"):
        module(torch.tensor([1, 4]))


def test_empty_tensors_stay_in_torch():
    module = fxfusion.optimize(
        Fn(lambda m, x: (x * 2).mean((2, 3))), x := randn(2, 0, 4, 5), target="onnxruntime"
    )
    assert module(x).shape == (2, 0)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_not_left_to_trace_a_constant():
    with pytest.raises(fxfusion.InputError, match="constant"):
        torch.jit.trace(in_engine(Fn(lambda m, x: x.sin()), randn(3)), randn(3))
