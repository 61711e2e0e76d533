"""Models from torch's own tools and from other libraries are captured, or told what to do."""

import sys
import warnings

import pytest
import torch
from helpers import Fn, ops
from torch import nn
from torch.export import Dim, export
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError, InputError

dynamic_kwargs = pytest.mark.skipif(
    torch.__version__ < (2, 14), reason="export gives **kwargs no dynamic shapes"
)


@pytest.mark.parametrize("check_guards", [False, True])
def test_the_module_of_an_exported_program(check_guards):
    x = torch.randn(3, 4)
    assert_close(fxfusion.optimize(export(nn.ReLU(), (x,)).module(check_guards=check_guards), x)(x), x.relu())


def test_a_guard_call_becomes_input_checks():
    dims = ({0: Dim("n", max=8)},)
    exported = export(Fn(lambda m, x: (x * 1).relu()), (torch.randn(3),), dynamic_shapes=dims).module()
    bare, x = torch.fx.GraphModule(exported, exported.graph), torch.randn(5)
    fast = fxfusion.optimize(bare, x, dynamic_shapes=({0: Dim("n")},))
    assert ops(fast) == {"relu": 1}
    assert_close(fast(x[:1]), x[:1].relu())
    with pytest.raises(InputError, match="n <= 8"):
        fast(torch.randn(9))


@pytest.mark.filterwarnings("ignore")
def test_a_graph_that_torchao_has_quantised():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    model, x = Fn(lambda m, x: m.a(x / (1 + (-x).exp())), a=nn.Linear(4, 4)), torch.randn(3, 4)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = pt2e.prepare_pt2e(export(model, (x,)).module(), quantizer)
    prepared(x)
    converted = pt2e.convert_pt2e(prepared)
    result = fxfusion.PassRunner(freeze=True).run(converted, x)
    assert "silu" in ops(result.module) and "_guards_fn" not in str(result.report)
    assert_close(result.module(x), converted(x))


@dynamic_kwargs
@pytest.mark.parametrize("exported", [False, True])
def test_guards_on_variadic_inputs(exported):
    model = Fn(lambda m, *rest, **named: rest[0].view(2, -1).sum() + named["b"].view(3, -1).sum())
    args, kwargs = (torch.randn(8),), {"b": torch.randn(9)}
    dims = torch.export.ShapesCollection()
    dims[args[0]] = dims[kwargs["b"]] = {0: Dim.DYNAMIC}
    given = (export(model, args, kwargs, dynamic_shapes=dims),) if exported else (model, args, kwargs, dims)
    fast, a, b = fxfusion.optimize(*given), torch.randn(10), torch.randn(12)
    assert_close(fast(a, b=b), model(a, b=b))
    with pytest.raises(InputError):
        fast(a, b=a)


@dynamic_kwargs
def test_a_lora_bert_with_keywords_and_dynamic_shapes():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    lora = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.BertModel(config), lora).eval()

    def inputs(*shape):
        return {"input_ids": torch.randint(20, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}

    axes = {0: Dim("batch"), 1: Dim("length", max=64)}
    fast = fxfusion.optimize(model, (), inputs(2, 5), dict.fromkeys(inputs(2, 5), axes))
    for given in (inputs(1, 7), inputs(3, 4)):
        assert_close(fast(**given).last_hidden_state, model(**given).last_hidden_state)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_layer_that_export_can_follow():
    model, x = nn.Sequential(torch.jit.script(nn.Linear(4, 4)), nn.Tanh()), torch.randn(3, 4)
    before, frozen, live = model(x), fxfusion.optimize(model, x, freeze=True), fxfusion.optimize(model, x)
    model[0].weight.data.mul_(2)
    assert_close([frozen(x), live(x)], [before, model(x)])
    assert_close(*(torch.autograd.grad(run(x).sum(), model[0].weight) for run in (live, model)))


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


def packed():
    def forward(m, x):
        lengths = (x[..., 0].abs() >= 0).sum(0)
        return m.lstm(pack_padded_sequence(x, lengths))[1][0]

    return Fn(forward, lstm=nn.LSTM(4, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        packed,
        lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)).eval()),
        lambda: nn.Sequential(torch.jit.script(Branching()), nn.ReLU()).eval(),
        lambda: Fn(lambda m, x: x if x.sum() > 0 else -x),
        lambda: Fn(lambda m, x: torch.from_numpy(x.numpy() * 2)),
    ],
)
def test_a_model_that_only_the_backend_takes_is_told_so(make, fresh_dynamo):
    model, x = make(), torch.randn(3, 2, 4)
    with pytest.raises(CaptureError, match=r"torch\.compile\(model, backend='fxfusion'\)"):
        fxfusion.optimize(model, x)
    assert_close(torch.compile(model, backend="fxfusion")(x), model(x))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_gives_no_warning(layer):
    def remembers(m, x):
        m.last = m.rnn(x)[0]
        return m.last

    rnn, x = layer(4, 4).eval(), torch.randn(3, 2, 4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(fxfusion.optimize(rnn, x)(x), rnn(x))
        fast = fxfusion.optimize(Fn(remembers, rnn=rnn), x)
    assert_close(fast(x), fast.last)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_annotations_may_use_names_that_only_a_type_checker_imports():
    class ReluAsClamp(fxfusion.DecomposePass):
        def replacement(self, node: Unimported) -> Unimported:  # noqa: F821
            return node["input"].clamp(min=0)

    def forward(self, x: Unimported) -> Unimported:  # noqa: F821
        return x.relu()

    fxfusion.REG_DECOMPOSE_PASS(["relu"])(ReluAsClamp)
    assert "clamp" in ops(fxfusion.optimize(Fn(forward), torch.randn(3), passes=[ReluAsClamp]))
