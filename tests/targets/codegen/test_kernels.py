import pytest
import torch
from strict_codegen import no_needless_rerun
from targets.codegen.blocks import block
from targets.codegen.kernel_cases import FAMILIES, PLANAR_FAMILIES, attend, exact_in, tied, with_cache
from targets.codegen.together import Together, case, jobs_of, kernels_of, regions_of, steps_of
from torch import nn

import fxfusion

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_agree_with_eager_on_one_two_and_three_threads(family):
    built = Together(family(), planar=family in PLANAR_FAMILIES)
    assert built.left_to_torch == []
    assert set(jobs_of(built.module)) == FAMILIES[family]
    assert len(jobs_of(built.module)) >= len(built.cases)
    built.assert_agrees()


@pytest.mark.parametrize("planar", [False, True])
def test_random_blocks_agree_with_eager(blocks, planar):
    dynamic = blocks[0] // len(blocks) % 4 == 3
    built = Together(
        dict(block(seed, dynamic) for seed in blocks), {"n": 40} if dynamic else None, planar=planar
    )
    assert built.left_to_torch == []
    built.assert_agrees()
    if dynamic:
        built.assert_agrees_where_it_may({"n": 25 + blocks[0] % 101})


def held_bytes(built):
    return sum(x.nbytes for region in regions_of(built.module) for x in region.code.tensors)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 4), (torch.bfloat16, 2), (torch.float16, 2)])
def test_a_weight_is_held_in_16_bits_only_if_all_of_it_is_exact(dtype, size):
    layer = exact_in(dtype if size == 2 else torch.bfloat16, nn.Linear(8, 128, bias=False))
    if size == 4:
        layer.weight.data[-1, -1] = 0.1
    built = Together({"linear": case(layer, torch.eye(8))})
    assert held_bytes(built) == size * layer.weight.numel()
    assert torch.equal(built.module(built.example)[0], layer.weight.T)


def test_a_tied_embedding_is_held_once():
    (region,) = regions_of(Together({"tied": tied(torch.float32)}).module)
    assert len(region.code.tensors) == 1


@pytest.mark.parametrize("place", [1, 2])
def test_a_nan_that_a_mask_hides_from_all_queries_reaches_what_it_does_in_eager(place):
    built = Together({"padded": attend(40, 300, heads=(6, 2), mask=(torch.arange(300) < 20)[None])})
    built.example[0][place][0, 1, 250, 3] = torch.nan
    (found,), (expected,) = built.module(built.example), built.model(built.example)
    assert expected.isnan().any()
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_attention_reads_a_cache_where_it_lies():
    assert [name for name, _ in steps_of(Together({"step": with_cache(1, 120)}).module)] == ["attention"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_batch_and_length_and_keeps_a_nan_in_its_row(kind):
    layer, sizes = kind(5, 20, 2, batch_first=True, bidirectional=True).eval(), torch.export.dims("b", "n")
    fast = fxfusion.optimize(
        layer, torch.randn(3, 4, 5), dynamic_shapes=(dict(enumerate(sizes)),), target="codegen"
    )
    assert kernels_of(fast).count("recurrence") == 4
    with no_needless_rerun():
        for shape in [(1, 1, 5), (7, 30, 5), (2, 1, 5)]:
            (x := 10 * torch.randn(shape))[1:2, 0, 0] = torch.nan
            torch.testing.assert_close(fast(x), layer(x), equal_nan=True)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_stays_in_torch():
    runner = fxfusion.PassRunner(target="codegen")
    report = runner.run(nn.LSTM(3, 4, proj_size=2).eval(), torch.randn(5, 2, 3)).report
    assert "it has projections" in str(report["engine.codegen"].rejections)


@pytest.mark.parametrize("columns", [4096, 4099])
def test_a_result_too_large_for_the_cache(columns):
    layer = torch.nn.Sequential(torch.nn.Linear(8, columns), torch.nn.ReLU())
    Together({"wide": (layer, [[4101, 8]])}, verify=False).assert_agrees(threads=[2])
