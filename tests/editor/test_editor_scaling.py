"""Ten times the layers cost about ten times the work, whatever is done to each."""

import pytest
import torch
from helpers import calls_made
from torch import nn

from fxfusion import ModelEditor


class Wide(nn.ModuleList):
    def forward(self, x):
        return torch.cat([block(x) for block in self])


class Functional(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x).tanh()
        return x


def each(edit):
    return lambda editor: [edit(editor, node) for node in editor.find(nn.ReLU)]


EDITS = {
    "erase": each(ModelEditor.erase),
    "by name": each(lambda editor, node: editor.erase(editor.find(node.name)[0])),
    "before": each(lambda editor, node: editor.insert_before(node, nn.Tanh())),
    "after": each(lambda editor, node: editor.insert_after(node, nn.Tanh())),
    "replace": each(lambda editor, node: editor.replace(node, nn.Tanh())),
    "set_arg": each(lambda editor, node: editor.set_arg(node, 0, node.args[0].args[0])),
    "users": each(lambda editor, node: node.users),
    "chain": lambda editor: editor.replace_chain([nn.Linear, nn.ReLU], nn.Sequential),
}
MODELS = {
    "flat": lambda blocks: nn.Sequential(*(layer for block in blocks for layer in block)),
    "wide": Wide,
    "functional": Functional,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_editing_every_layer(model, edit):
    def work(count):
        editor = ModelEditor(model(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(count)))
        return calls_made(lambda: (edit(editor), editor.code))

    assert work(60) <= 12 * work(6)


def test_opening_and_building():
    def work(count):
        model = Functional(nn.Linear(2, 2) for _ in range(count))
        return calls_made(lambda: ModelEditor(model).build())

    assert work(200) <= 11 * work(20)
