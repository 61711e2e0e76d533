"""With no edit, the built module is the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from editor.editor_models import Block, Net, Scale, SmallCNN, assert_same, exported, images, reloaded
from torch import nn
from torch.nn.utils import parametrizations, prune

from fxfusion.editor import ModelEditor
from fxfusion.errors import CaptureError, EditError, InputError


def writes_through_a_view(m, x):
    y = m.fc(x)
    row = y[0]
    row += 1
    y[1] = 0
    return y


def increments_a_size(m, x):
    rows = more = x.size(0)
    more += 1
    return x * rows + more


def accumulates(m, x):
    total = torch.zeros(4, 4)
    total += x
    return total + torch.randn(4)


def counts_calls(m, x):
    m.count += 1
    return x * m.count


def passes_the_flag(m, x):
    return F.dropout(m.fc(x), 0.5, m.training) * (2.0 if m.training else 3.0)


def branches_on_the_mode(m, x):
    if m.training:
        x = x + torch.randn_like(x).mul(2)
    y = m.body(x)
    return (y, m.fc(y)) if m.training else y.relu()


def branches_on_values(m, x):
    return m.fc(x) if x.sum() > 0 else -x


def stops_gradients(m, x):
    with torch.no_grad():
        return m.fc(x)


def keeps_state(m, x):
    m.count = m.count + x.sum()
    return x * m.count


def uses_torch_functions(m, x):
    return F.max_pool1d(torch.ops.aten.relu.default(x), 2)[..., :1].to(torch.float64)


def sums_its_weights(m, x):
    return x + sum(weight.square().sum() for weight in m.parameters())


def net(run):
    body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    return Net(run, fc=nn.Linear(4, 4), body=body, count=nn.Buffer(torch.zeros(())))


TRACEABLE = [
    writes_through_a_view,
    increments_a_size,
    accumulates,
    counts_calls,
    passes_the_flag,
    branches_on_the_mode,
    uses_torch_functions,
    sums_its_weights,
]
UNTRACEABLE = [branches_on_values, stops_gradients, keeps_state]


@pytest.mark.parametrize(
    ("run", "nested"), [(run, False) for run in TRACEABLE] + [(run, True) for run in TRACEABLE + UNTRACEABLE]
)
def test_behaviour_survives_building_copying_and_saving_in_both_modes(run, nested):
    model = nn.Sequential(net(run)) if nested else net(run)
    built = ModelEditor(model, torch.randn(4, 4)).build()
    for module in (copy.deepcopy(built), reloaded(built), ModelEditor(built).build(), built):
        reference = copy.deepcopy(model)
        for training in (True, False, True):
            assert_same(module.train(training), reference.train(training), torch.randn(4, 4))
        assert list(module.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("run", [writes_through_a_view, passes_the_flag, branches_on_the_mode])
@pytest.mark.parametrize("training", [True, False])
def test_export(run, training):
    model, x = net(run).train(training), torch.randn(4, 4)
    assert_same(exported(ModelEditor(model).build(), x), model, x)


@pytest.mark.parametrize("run", UNTRACEABLE)
def test_untraceable_code_is_one_layer_in_a_submodule_and_an_error_in_the_model(run):
    editor = ModelEditor(nn.Sequential(net(run)))
    assert [node.name for node in editor.nodes] == ["input", "0", "output"]
    with pytest.raises(EditError, match="inside '0', which is a single node because it cannot be traced"):
        editor.find("0.fc")
    with pytest.raises(CaptureError, match="Move that code into a submodule"):
        ModelEditor(net(run))


def test_edits_to_a_branch_stay_in_its_mode():
    model, x = net(branches_on_the_mode), torch.randn(4, 4)
    editor = ModelEditor(model)
    editor.insert_after(editor.find("fc")[0], Scale(0))
    with pytest.raises(EditError, match="training mode only"):
        editor.set_arg(editor.find("output")[0], 0, editor.find("fc")[0])
    assert not editor.build()(x)[1].any()
    assert_same(editor.build().eval(), model.eval(), x)


def test_each_sub_network_keeps_its_own_mode():
    model = nn.Sequential(net(passes_the_flag).eval(), net(passes_the_flag))
    assert_same(ModelEditor(model).build(), model, torch.randn(4, 4))


def test_training_a_result_changes_nothing_else():
    model, x = SmallCNN(), images()
    state, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    editor = ModelEditor(model, x)
    built, reference = editor.build(), copy.deepcopy(model)
    for module in (built, reference):
        module(x).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(built.state_dict(), reference.state_dict())
    torch.testing.assert_close(model.state_dict(), state)
    torch.testing.assert_close(editor.build().state_dict(), state)
    assert set(vars(model)) == attributes


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    editor = ModelEditor(model)
    editor.replace_chain(["1"], lambda fc: nn.Sequential(fc, nn.ReLU()))
    for module in (editor.build(), reloaded(editor.build())):
        assert module.get_parameter("0.weight") is module.get_parameter("1.0.weight")


@pytest.mark.parametrize("path", ["", "stem", "block", "block.conv"])
def test_hooks_keep_their_effect(path):
    class Recorder:
        def __init__(self):
            self.calls = 0

        def hook(self, module, args, output):
            self.calls += 1
            return output * 3

    model, recorder = SmallCNN().eval(), Recorder()
    model.get_submodule(path).register_forward_hook(recorder.hook)
    built = ModelEditor(model).build()
    assert_same(built, model, images())
    assert recorder.calls == 2
    assert_same(copy.deepcopy(built), model, images())
    assert_same(exported(built, images()), model, images())


def test_parametrizations_and_pruning_keep_their_effect():
    model = SmallCNN().eval()
    parametrizations.weight_norm(model.stem)
    prune.l1_unstructured(model.head, "weight", 0.5)
    built = ModelEditor(model, images()).build()
    for module in (built, model):
        module.stem.parametrizations.weight.original0.data.mul_(2)
        module.head.weight_orig.data.add_(1)
    assert_same(built, model, images())


class Masked(nn.Module):
    def forward(self, x, mask=None, scale=2.0):
        return (x if mask is None else x * mask) * (scale + 1)


def test_a_branch_on_an_optional_input_is_never_taken_wrongly():
    x, mask = torch.randn(4), torch.randn(4)
    without, given = ModelEditor(Masked()).build(), ModelEditor(Masked(), (x, mask)).build()
    torch.testing.assert_close(without(x, scale=4.0), x * 5)
    torch.testing.assert_close(given(x, mask=mask), x * mask * 3)
    with pytest.raises(InputError, match="built for mask=None"):
        without(x, mask)
    with pytest.raises(InputError, match="cannot be left out"):
        given(x)


def test_a_sub_network_with_several_results_is_edited_from_inside():
    pair = Net(lambda m, x: (m.block(x), x.exp()), block=Block())
    editor = ModelEditor(Net(lambda m, x: torch.mul(*m.pair(x)), pair=pair))
    with pytest.raises(EditError, match="does not return one tensor"):
        editor.erase(editor.find("pair")[0])
    editor.erase(editor.find("pair.block")[0])
    x = torch.randn(4)
    torch.testing.assert_close(editor.build()(x), x * x.exp())


@pytest.mark.parametrize(("library", "name"), [("torchvision", "resnet18"), ("timm", "test_convnext")])
def test_library_models(library, name):
    package = pytest.importorskip(library)
    model = package.create_model(name) if library == "timm" else package.models.get_model(name)
    editor, x = ModelEditor(model.eval()), torch.randn(2, 3, 160, 160)
    assert editor.replace_chain([nn.Linear], lambda fc: nn.Sequential(fc, nn.Identity()))
    assert_same(editor.build(), model, x)
