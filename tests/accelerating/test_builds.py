"""When graphs are built: all that a request needs by its end, and with dynamic=True none for a second size."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating import building, graphs


def check_builds_once(model, request):
    """Gives the report after the same request has been made three times."""
    fast, built = fxfusion.accelerate(model.eval(), progress=False, passes=[]), []
    for _ in range(3):
        assert_close(request(fast), request(model))
        built.append(len(report_of(fast).graphs))
    assert built[0] == built[-1] > 0
    return report_of(fast)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).relu()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.table = Block(), None


class FillsTable(Outer):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return self.block(x) + self.table


class Prints(Outer):
    def forward(self, x):
        print("called")
        return self.block(x) + self.block(x[:1])


class BranchesOnLongInputs(Outer):
    def forward(self, x):
        return self.block(-x if len(x) > 2 and x.sum() > 0 else x)


def test_a_part_whose_first_call_has_an_effect_is_built_right_after_it():
    report = check_builds_once(FillsTable(), lambda model: model(torch.ones(2, 4)))
    assert list(report) == [""] and report.graphs[0].calls == 2


def test_so_are_the_parts_inside_one_that_has_an_effect_each_time(capsys):
    report = check_builds_once(Prints(), lambda model: model(torch.ones(2, 4)))
    assert [graph.calls for graph in report["block"].graphs] == [2, 2]
    assert capsys.readouterr().out.count("called") == 6


def test_a_refusal_at_one_size_leaves_the_graph_for_another():
    report = check_builds_once(
        BranchesOnLongInputs(), lambda model: [model(torch.ones(n, 4)) for n in (2, 3)]
    )
    assert report[""].graphs[0].calls == 3


def test_beam_search_of_an_encoder_decoder_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.WhisperConfig(
        vocab_size=64, num_mel_bins=8, d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, max_source_positions=16,
        max_target_positions=32, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )  # fmt: skip
    model, audio = transformers.WhisperForConditionalGeneration(config), torch.randn(1, 8, 32)
    check_builds_once(
        model, lambda each: each.generate(audio, num_beams=3, min_new_tokens=6, max_new_tokens=6)
    )


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, stride=2), nn.Linear(4, 2)

    def forward(self, x, gain):
        return self.head((self.conv(x) * gain).flatten(2).transpose(1, 2))


def test_with_dynamic_one_graph_takes_every_size():
    model = Pooled().eval()
    fast = fxfusion.accelerate(model, dynamic=True, progress=False)
    for batch, height, width in [(1, 12, 12), (1, 9, 20), (3, 15, 8)]:
        inputs = torch.randn(batch, 3, height, width), torch.randn(batch, 4, 1, 1)
        assert_close(fast(*inputs), model(*inputs))
    (graph,) = report_of(fast).graphs
    assert graph.calls == 3 and graph.inputs == "float32[*, 3, *, *], float32[*, 4, 1, 1]"


def test_dynamic_is_true_or_false():
    with pytest.raises(fxfusion.ConfigError, match="dynamic must be True or False"):
        fxfusion.accelerate(Block(), dynamic={0: "batch"})


def test_a_build_after_a_graph_was_dropped_has_another_owner(monkeypatch, counted):
    """So that the collection after it looks at old objects too."""
    monkeypatch.setattr(graphs, "MANY_WEIGHTS", 0)
    blocks = counted(building, "releasing_memory")
    first, second = (fxfusion.accelerate(Block().eval(), progress=False, passes=[]) for _ in range(2))
    first(torch.ones(4)), first(torch.ones(2, 4))
    first.linear.weight.zero_()
    first(torch.ones(4)), second(torch.ones(4))
    assert [blocks.index(owner) for owner in blocks] == [0, 0, 2, 3]
