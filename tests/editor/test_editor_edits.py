import copy

import pytest
import torch
import torch.nn.functional as F
from editor.editor_models import Block, Net, Scale, SmallCNN, assert_same, exported, images, reloaded
from torch import nn

from fxfusion.editor import ModelEditor
from fxfusion.errors import EditError, InputError


def names(nodes):
    return [node.name for node in nodes]


def test_small_cnn_with_a_sub_network():
    model, x = SmallCNN().eval(), images()
    top, inner, stem = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(3, 4, 5, padding=2)
    head = nn.Conv2d(4, 5, 2)
    editor = ModelEditor(model, x)
    editor.insert_after(editor.find("stem")[0], top)
    editor.insert_before(editor.find("block.norm")[0], inner)
    editor.erase(editor.find(torch.flatten)[0])
    editor.replace(editor.find("head")[0], head)
    editor.replace(editor.find("stem")[0], stem)
    assert len(editor.replace_chain([nn.MaxPool2d], lambda pool: nn.AvgPool2d(pool.kernel_size))) == 2
    assert "self.block.conv2d(" in editor.code and "flatten" not in editor.code

    y = F.avg_pool2d(top(stem(x)), 2)
    expected = head(F.avg_pool2d(model.block.norm(inner(model.block.conv(y).relu())) + y, 2))
    built = editor.build()
    assert built.code == editor.code
    for module in (built, copy.deepcopy(built), reloaded(built), exported(built, x)):
        torch.testing.assert_close(module(x), expected)


def test_nodes_have_names_modules_args_and_users():
    editor = ModelEditor(SmallCNN())
    inside = ["block.conv", "block.relu", "block.norm", "block.add"]
    assert names(editor.nodes) == ["x", "stem", "pool", *inside, "pool", "flatten", "head", "output"]
    first, second = editor.find("pool")
    assert first.module is second.module
    assert names(first.users) == ["block.conv", "block.add"]
    assert second.args == (editor.find(torch.add)[0],)
    assert editor.find("flatten")[0].args == (second, 1)
    assert editor.find(nn.LSTM) == []


def test_replacing_one_call_leaves_the_other():
    model, x = Net(lambda m, x: m.fc(m.fc(x)), fc=nn.Linear(4, 4)), torch.randn(4, 4)
    editor = ModelEditor(model)
    editor.replace(editor.find("fc")[0], Scale())
    torch.testing.assert_close(editor.build()(x), model.fc(x * 2))
    assert list(editor.build().state_dict()) == ["fc.weight", "fc.bias"]


def test_a_replacement_takes_the_name_and_an_erased_layer_loses_its_keys():
    model = SmallCNN()
    editor = ModelEditor(model)
    assert editor.replace(editor.find("stem")[0], nn.Conv2d(3, 4, 1)).name == "stem"
    editor.erase(editor.find("block.norm")[0])
    assert set(editor.build().state_dict()) == {key for key in model.state_dict() if "norm" not in key}
    assert editor.find("block.norm") == []


def test_a_layer_whose_weight_is_read_elsewhere_stays():
    model, x = Net(lambda m, x: F.linear(m.fc(x), m.fc.weight), fc=nn.Linear(4, 4)), torch.randn(4, 4)
    editor = ModelEditor(model)
    editor.replace(editor.find("fc")[0], Scale())
    torch.testing.assert_close(editor.build()(x), F.linear(x * 2, model.fc.weight))


@pytest.mark.parametrize(
    ("edit", "equivalent"),
    [
        (lambda e, node: e.replace(node, Scale()), lambda block: Scale()),
        (lambda e, node: e.erase(node), lambda block: nn.Identity()),
        (lambda e, node: e.insert_before(node, Scale(-1)), lambda block: nn.Sequential(Scale(-1), block)),
        (lambda e, node: e.insert_after(node, Scale(-1)), lambda block: nn.Sequential(block, Scale(-1))),
    ],
)
def test_a_sub_network_is_edited_as_a_whole(edit, equivalent):
    model = SmallCNN().eval()
    editor = ModelEditor(model)
    assert editor.find("block") == editor.find(Block)
    edit(editor, editor.find("block")[0])
    model.block = equivalent(model.block)
    assert_same(editor.build(), model, images())


def test_a_module_list_finds_its_members():
    stages = nn.ModuleList([Block(), Block()])
    editor = ModelEditor(Net(lambda m, x: m.stages[1](m.stages[0](x)), stages=stages))
    assert names(editor.find("stages")) == ["stages.0", "stages.1"]


def test_one_edge_gets_a_layer_and_arguments_change():
    editor, x = ModelEditor(Net(lambda m, x: torch.add(x.exp(), x, alpha=2))), torch.randn(4)
    (add,) = editor.find("add")
    editor.insert_before(add, Scale(5), index=1)
    editor.set_arg(add, "alpha", 3)
    torch.testing.assert_close(editor.build()(x), x.exp() + 15 * x)
    editor.set_arg(add, 0, editor.nodes[0])
    editor.erase(editor.find("exp")[0])
    torch.testing.assert_close(editor.build()(x), 16 * x)


def test_erasing_a_view_takes_its_sizes_along():
    editor = ModelEditor(Net(lambda m, x: x.view(x.size(0), -1).exp()))
    editor.erase(editor.find("view")[0])
    assert names(editor.nodes) == ["x", "exp", "output"]


def test_replacing_an_in_place_statement_reaches_later_readers():
    def run(m, x):
        y = x + 1
        m.relu(y)
        return y

    editor, x = ModelEditor(Net(run, relu=nn.ReLU(inplace=True))), torch.randn(8)
    editor.replace(editor.find("relu")[0], nn.Tanh())
    torch.testing.assert_close(editor.build()(x), (x + 1).tanh())


def test_chains_cross_sub_networks_and_do_not_overlap():
    model = nn.Sequential(nn.Sequential(Scale(2)), nn.Sequential(Scale(3), Scale(5)), Scale(7), Scale(11))
    editor = ModelEditor(model)
    assert len(editor.replace_chain([Scale, Scale], lambda a, b: Scale(a.factor + b.factor))) == 2
    assert editor.build()(torch.ones(())) == 5 * 12 * 11
    editor.insert_before(editor.find("1")[0], Scale(-1))
    assert editor.build()(torch.ones(())) == -5 * 12 * 11


def test_a_chain_may_hold_functional_ops():
    model = Net(lambda m, x: F.relu(m.fc(x)), fc=nn.Linear(4, 4))
    editor, x = ModelEditor(model), torch.randn(4, 4)
    editor.replace_chain([nn.Linear, torch.relu], lambda fc, _: nn.Sequential(fc, nn.Tanh()))
    torch.testing.assert_close(editor.build()(x), model.fc(x).tanh())


def test_a_new_layer_follows_an_eval_model_without_being_changed():
    editor, dropout = ModelEditor(SmallCNN().eval()), nn.Dropout()
    editor.insert_after(editor.find("block.conv")[0], dropout)
    assert not editor.build().block.dropout.training
    assert dropout.training


def one(editor, name):
    return editor.find(name)[0]


def spoil_then_fail(conv):
    conv.weight.data.zero_()
    conv.bias = None
    return conv if conv.in_channels == 3 else 1 / 0


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda e: e.set_arg(one(e, "stem"), 0, one(e, "head")), "cycle"),
        (lambda e: e.set_arg(one(e, "stem"), 0, one(e, "stem")), "cycle"),
        (lambda e: e.set_arg(one(e, "block"), 0, one(e, "block.conv")), "cycle"),
        (lambda e: e.set_arg(one(e, "stem"), 3, 1), "no argument 3"),
        (lambda e: e.set_arg(one(e, "stem"), 0, torch.ones(1)), "node or a literal"),
        (lambda e: e.erase(one(e, "block.add")), "2 inputs"),
        (lambda e: e.erase(one(e, "x")), "model's input"),
        (lambda e: e.erase(e.find("stem")), "returns a list"),
        (lambda e: e.erase(one(ModelEditor(SmallCNN()), "stem")), "another editor"),
        (lambda e: e.insert_before(one(e, "block.add"), Scale()), "index="),
        (lambda e: e.insert_after(one(e, "output"), Scale()), "after the output"),
        (lambda e: e.insert_after(one(e, "stem"), nn.Bilinear(1, 1, 1)), "missing a required argument"),
        (lambda e: e.insert_after(one(e, "stem"), nn.ReLU), "the class ReLU"),
        (lambda e: e.insert_after(one(e, "stem"), nn.ModuleList()), "no forward"),
        (lambda e: e.replace(one(e, "block.add"), Scale()), "too many positional"),
        (lambda e: e.replace_chain([nn.MaxPool2d, nn.Conv2d], nn.Sequential), "outside user, 'block.add'"),
        (lambda e: e.replace_chain([nn.BatchNorm2d, torch.add], nn.Identity), "also reads 'pool'"),
        (lambda e: e.replace_chain([nn.Conv2d], spoil_then_fail), "ZeroDivisionError for .'block.conv'"),
        (lambda e: e.replace_chain([nn.Conv2d], lambda conv: None), "returned a NoneType"),
        (lambda e: e.replace_chain([], Scale), "non-empty"),
        (lambda e: e.find("block.cnov"), "Did you mean 'block.conv'"),
    ],
)
def test_an_impossible_edit_is_refused_whole(edit, reason):
    model = SmallCNN().eval()
    editor = ModelEditor(model)
    code = editor.code
    with pytest.raises(EditError, match=reason):
        edit(editor)
    assert editor.code == code
    assert list(editor.build().state_dict()) == list(model.state_dict())
    assert_same(editor.build(), model, images())


def test_later_and_erased_nodes_are_refused():
    editor = ModelEditor(Net(lambda m, x: x.exp() + x.sin()))
    exp, sin = one(editor, "exp"), one(editor, "sin")
    with pytest.raises(EditError, match="computed later"):
        editor.set_arg(exp, 0, sin)
    editor.erase(exp)
    with pytest.raises(EditError, match="was erased"):
        editor.set_arg(sin, 0, exp)


def test_build_writes_shapes_and_names_the_node_that_no_longer_fits():
    editor = ModelEditor(SmallCNN(), images())
    editor.replace(one(editor, "stem"), nn.Conv2d(3, 6, 1))
    with pytest.raises(EditError, match=r"'block.conv' \(Conv2d\) does not accept float32\[2, 6, 4, 4\]"):
        editor.build()
    editor.insert_after(one(editor, "stem"), nn.LazyConv2d(4, 1))
    assert editor.build()(images()).shape == (2, 5)
    editor.replace(one(editor, "lazyconv2d"), nn.Conv2d(6, 4, 1))
    built = editor.build()
    assert [node.meta["val"].shape for node in built.graph.nodes][-2:] == [(2, 5), (2, 5)]
    assert built.block.norm.num_batches_tracked == 0


def test_examples_that_never_fitted_are_not_blamed_on_an_edit():
    with pytest.raises(InputError, match="'stem'"):
        ModelEditor(SmallCNN(), torch.randn(2, 5, 8, 8))
    with pytest.raises(InputError, match="has 2 values"):
        ModelEditor(SmallCNN(), (images(), images()))
