"""A result gives the model's answer or an error, whatever the model has read besides its inputs."""

import copy
import io
import os
import random
import threading

import numpy as np
import pytest
import torch
from helpers import Fn, randomized
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError, InputError

BATCH = ({0: Dim("batch")},)
GAIN = 2.0


def optimize(model, inputs, dims=None, **settings):
    return fxfusion.optimize(model, inputs, dynamic_shapes=dims, target="portable", verify=False, **settings)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


# On the example, which is small and positive, a clamp changes nothing.
DIFFERS_FOR_ONE = {
    "equal": lambda m, x: x.clamp(0, 9) if x.shape[0] == 1 else x + 0,
    "greater": lambda m, x: x + 0 if x.size(0) > 1 else x.clamp(0, 9),
    "numel": lambda m, x: x.clamp(0, 9) if x.numel() < 6 else x + 0,
    "shape": lambda m, x: x.clamp(0, 9) if x.shape == (1, 3) else x + 0,
    "membership": lambda m, x: x.clamp(0, 9) if 1 in x.shape else x + 0,
    "truth": lambda m, x: x + 0 if x.shape[0] - 1 else x.clamp(0, 9),
    "as a number": lambda m, x: x.clamp(0, 9 + 99 * int(x.shape[0] > 1)),
    "derived": lambda m, x: x.clamp(0, 9) if torch.cat([x, x]).shape[0] == 2 else x + 0,
    "clipped slice": lambda m, x: x[:2].sum(0) / x[:2].shape[0],
    "in a torch.cond": lambda m, x: torch.cond(
        x.sum() > 0, lambda x: x + 0 if x.shape[0] > 1 else x.clamp(0, 9), torch.cos, (x,)
    ),
    "rank": lambda m, x: (y := x.squeeze(0)).clamp(0, 9 if y.ndim == 1 else 999),
    "ellipsis": lambda m, x: x.squeeze(0)[..., 0],
}
SAME_FOR_ONE = {
    "masked by another test": lambda m, x: x * (2 if x.shape[0] > 1 and m.training else 3),
    "far away": lambda m, x: x * (2 if x.shape[1] > 1 else 3),
    "arithmetic": lambda m, x: x.sum(0) / max(x.shape[0] - 1, 1) * min(x.shape[0], 2),
    "an expand that does nothing": lambda m, x: x + (x[:1] if x.shape[0] == 1 else x[:1].expand_as(x)),
    "causal": lambda m, x: nn.functional.scaled_dot_product_attention(
        x, x, x, is_causal=bool(x.shape[0] > 1)
    ),
    "slice": lambda m, x: x[:2] * 2,
    "assertion": lambda m, x: x * 2 if x.shape[0] > 0 else None,
}


@pytest.mark.parametrize("name", DIFFERS_FOR_ONE)
def test_a_size_of_one_that_the_model_treats_apart_is_refused(name):
    model, x = Fn(DIFFERS_FOR_ONE[name]).eval(), torch.rand(5, 3) * 100
    fast = optimize(model, torch.rand(4, 3), ({0: Dim.AUTO},))
    assert_close([fast(x), fast(x[:3])], [model(x), model(x[:3])])
    with pytest.raises(InputError):
        fast(x[:1])


@pytest.mark.parametrize("name", SAME_FOR_ONE)
def test_a_size_of_one_that_changes_no_call_is_taken(name):
    model, x = Fn(SAME_FOR_ONE[name]).eval(), torch.randn(1, 3)
    assert_close(optimize(model, torch.rand(4, 3), ({0: Dim.AUTO},))(x), model(x))


def test_attention_that_asks_for_its_length_takes_one_token():
    def forward(m, x, mask):
        is_causal = x.shape[1] > 1 and mask is None
        return nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None], is_causal=is_causal)

    model, x, mask = Fn(forward), torch.randn(2, 5, 4), torch.randn(2, 5)
    fast = optimize(model, (x, mask), ({1: (n := Dim("n"))}, {1: n}))
    assert_close(fast(x[:, :1], mask[:, :1]), model(x[:, :1], mask[:, :1]))


def test_sizes_that_can_be_one_only_together():
    def forward(m, x, mask):
        if mask.shape[0] < x.shape[0] or mask.shape[0] > x.shape[0]:
            raise ValueError("the mask does not fit")
        return x.sum() * mask.sum() * (2 if x.shape[0] > 1 and m.training else 3)

    model, one = Fn(forward), torch.randn(2, 1)
    fast = optimize(model, (torch.randn(3), torch.randn(3)), ({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert_close(fast(*one), model(*one))
    with pytest.raises(InputError):
        fast(one[0], torch.randn(2))


def test_two_sizes_that_matter_only_together():
    model = Fn(lambda m, x: x.clamp(0, 1) if x.shape[0] == 1 and x.shape[1] == 1 else x + 0).eval()
    fast, x = optimize(model, torch.rand(3, 4), ({0: Dim.AUTO, 1: Dim.AUTO},)), torch.rand(2, 2) + 5
    assert_close(fast(x[:, :1]), model(x[:, :1]))
    with pytest.raises(InputError):
        fast(x[:1, :1])


def test_a_mean_that_guards_against_no_rows():
    model = Fn(lambda m, x: x.sum(0) / max(x.shape[0], 1)).eval()
    with pytest.raises(InputError):
        optimize(model, torch.rand(4, 3), BATCH)(torch.rand(0, 3))


@pytest.mark.parametrize(
    "model", [nn.Conv2d(2, 2, 3, 2, 1), Fn(lambda m, x: x * (2 if x.shape[2] == 1 else 3))]
)
def test_an_automatic_axis_of_one_takes_its_example(model):
    x = torch.randn(2, 2, 1, 9)
    assert_close(optimize(model.eval(), x, ({2: Dim.AUTO, 3: Dim.AUTO},))(x), model(x))


def test_a_size_rule_that_divides_by_an_empty_slice():
    model = Fn(lambda m, x: torch.stack([x[:-1:2], x[:-1:2] / 2], 1).flatten(0, 1)).eval()
    with pytest.raises(InputError):
        optimize(model, torch.randn(13, 6), ({0: Dim.AUTO},))(torch.randn(1, 6))


READS_THE_MODE = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(4)),
    "own branch": lambda: Fn(lambda m, x: x.clamp(-99, 99) if m.training else x + 0),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Dropout(0.5))),
}


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("name", READS_THE_MODE)
def test_the_other_mode_is_refused(name, mode):
    x = torch.randn(3, 4)
    fast = optimize(READS_THE_MODE[name]().train(mode), x)
    for module in (fast, reloaded(fast)):
        parent = nn.Sequential(module).train(not mode)
        for switched in (parent, copy.deepcopy(parent), reloaded(parent)):
            with pytest.raises(InputError, match="traced in another mode"):
                switched(x)
        parent.train(mode)(x)


def test_a_result_that_is_optimised_again_keeps_to_its_mode():
    fast = optimize(nn.Dropout(0.5), x := torch.randn(4))
    plain = optimize(fast, x)
    fast.register_forward_hook(lambda *_: None)  # so it is exported
    for again in (plain, optimize(fast, x)):
        again(x)
        with pytest.raises(InputError, match="traced in another mode"):
            again.eval()(x)


def test_switching_a_part_of_a_result_is_refused():
    fast = optimize(nn.Sequential(nn.BatchNorm1d(4)), x := torch.randn(3, 4))
    fast.get_submodule("0").eval()
    with pytest.raises(InputError, match="on a part of this module"):
        fast(x)
    fast.train()(x)


def test_mixed_modes_hold_until_the_result_is_switched():
    model, x = randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).train(), torch.randn(3, 4)
    model[1].eval()
    fast = optimize(model, x)
    assert_close([fast(x), fast.eval()(x)], [model(x)] * 2)
    for switched in (fast.train(), reloaded(fast)):
        with pytest.raises(InputError, match=r"train\(\) was called"):
            switched(x)


def test_a_model_that_keeps_a_layer_in_eval_mode_may_be_told_to_train():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model, x = FrozenNorm(nn.BatchNorm1d(4), nn.Dropout(0.0)).train(), torch.randn(3, 4)
    fast = optimize(model, x)
    assert_close([fast.train()(x), fast.eval()(x)], [model(x)] * 2)


def test_a_program_that_was_exported_in_training_mode():
    fast = fxfusion.optimize(export(nn.Dropout(0.5), (x := torch.randn(4),)))
    fast(x)
    with pytest.raises(InputError):
        fast.eval()(x)


MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
ASKS_AUTOGRAD = {
    "grad mode": lambda m, x: m.a(x) * (2 if torch.is_grad_enabled() else 3),
    "inference mode": lambda m, x: m.a(x) * (2 if torch.is_inference_mode_enabled() else 3),
    "activation": lambda m, x: (y := m.a(x)) * (2 if y.requires_grad else 3),
    "input": lambda m, x: m.a(x) * (2 if x.requires_grad else 3),
    "weight": lambda m, x: m.a(x) * (2 if m.a.weight.requires_grad else 3),
}


@pytest.mark.parametrize("built_in", MODES)
@pytest.mark.parametrize("name", ASKS_AUTOGRAD)
def test_questions_about_autograd(name, built_in):
    model, x = Fn(ASKS_AUTOGRAD[name], a=nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    trainable = x.clone().requires_grad_()
    with MODES[built_in]():
        fast, traced = optimize(model, x), model(x)
    fast = reloaded(fast)
    for mode in MODES.values():
        for given in (x, trainable):
            with mode():
                if torch.equal(model(given), traced):
                    assert_close(fast(given), traced)
                else:
                    with pytest.raises(InputError, match="does something else"):
                        fast(given)


def test_a_table_that_is_cached_without_gradients():
    def forward(m, x):
        if torch.is_grad_enabled():
            return x + m.a.weight[:, 0]
        return x + (m.cache.get("table") if m.cache else m.cache.setdefault("table", m.a.weight[:, 0]))

    model, x = Fn(forward, a=nn.Linear(4, 4), cache={}).eval(), torch.randn(4)
    for _ in range(2):
        fast = optimize(model, x)
        with torch.no_grad():
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("ask", [lambda x: x.is_contiguous(), lambda x: (x * 2).stride(0) > 1])
def test_a_branch_on_the_layout(ask):
    model, x = Fn(lambda m, x: x * (2 if ask(x) else 3)).eval(), torch.randn(4, 4)
    fast = optimize(model, x)
    assert_close(fast(x), model(x))
    with pytest.raises(InputError, match="laid out"):
        fast(x.T)


def test_making_an_input_contiguous_is_no_branch():
    model, x = Fn(lambda m, x: (x if x.is_contiguous() else x.contiguous()).view(-1) * 2), torch.randn(4, 4)
    assert_close(optimize(model.eval(), x)(x.T), model(x.T))


def test_the_order_of_keys_counts_only_if_the_model_goes_by_it():
    a, b = torch.randn(2, 3)
    by_name = optimize(Fn(lambda m, given: given["a"] - given["b"]), ({"a": a, "b": b},))
    assert_close(by_name({"b": b, "a": a}), a - b)
    in_order = optimize(Fn(lambda m, given: torch.cat([*given.values()])), ({"a": a, "b": b},))
    with pytest.raises(InputError, match="not in the order"):
        in_order({"b": b, "a": a})


def test_one_tensor_for_two_inputs():
    x, y, z = torch.randn(3, 1, 3, 4)
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    assert_close(optimize(attention, (x, y, z))(x, x, x), attention(x, x, x))
    with pytest.raises(InputError, match="same tensor"):
        optimize(Fn(lambda m, a, b: a * (2 if a is b else 3)), (x, y))(x, x)


def test_a_torch_cond_takes_a_size_of_one():
    model = Fn(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert_close(optimize(model, torch.randn(4, 3), BATCH)(x := torch.randn(1, 3)), model(x))


def test_a_gradient_that_forward_reads_is_refused():
    with pytest.raises(CaptureError, match=r"reads a tensor's \.grad"):
        optimize(
            Fn(lambda m, x: x * (2 if m.a.weight.grad is None else 3), a=nn.Linear(1, 1)), torch.randn(3)
        )


OWN = np.random.default_rng(0)
DRAWS = {
    "random": lambda m, x: x * random.random(),
    "a rare branch": lambda m, x: -x if random.random() < 1e-9 else x * 2,
    "numpy": lambda m, x: x + torch.from_numpy(np.random.rand(4)),
    "a generator of its own": lambda m, x: -x if OWN.random() < 1e-9 else x * 2,
    "an array from a fresh generator": lambda m, x: x + torch.from_numpy(np.random.default_rng().random(4)),
    "a fresh generator": lambda m, x: x * np.random.default_rng().random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_outside_torch_are_refused(name):
    before = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
    with pytest.raises(CaptureError, match="Draw with torch"):
        optimize(Fn(DRAWS[name]), torch.randn(4))
    assert before == (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2])


def test_draws_of_another_thread_are_not_the_model_s():
    done, x = threading.Event(), torch.randn(4)

    def draw():
        while not done.wait(0.001):
            random.random()

    (thread := threading.Thread(target=draw)).start()
    try:
        assert_close(optimize(Fn(lambda m, x: x * 2), x)(x), x * 2)
    finally:
        done.set()
        thread.join()


CHANGES = {
    "number": lambda m: setattr(m, "scale", 3.0),
    "list": lambda m: m.shifts.append(1.0),
    "array": lambda m: m.table.fill(2),
    "mode": lambda m: m.eval(),
    "rate": lambda m: setattr(m.drop, "p", 0.1),
    "layer": lambda m: setattr(m, "a", nn.Linear(4, 4)),
    "global": lambda m: globals().update(GAIN=3.0),
    "new attribute": lambda m: setattr(m, "boost", 3.0),
    "numbered attribute": lambda m: setattr(m, "level1", 3.0),
    "forward of a layer": lambda m: setattr(m.drop, "forward", torch.tanh),
    "tensor read as a number": lambda m: m.factor.fill_(3),
    "environment": lambda m: os.environ.update(MODEL_GAIN="3"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_unfrozen_result_notices_changed_python_state(name, monkeypatch):
    def forward(m, x):
        x = x * getattr(m, "boost", 1) * getattr(m, f"level{x.ndim}") * float(m.factor)
        x = x * int(os.environ["MODEL_GAIN"])
        return m.drop(m.a(x)) * m.scale * GAIN + sum(m.shifts) + torch.from_numpy(m.table)

    monkeypatch.setitem(globals(), "GAIN", 2.0)
    state = {"scale": 2.0, "shifts": [0.5], "table": np.ones(4, "float32"), "epoch": 0, "losses": []}
    monkeypatch.setenv("MODEL_GAIN", "2")
    model, x = Fn(forward, a=nn.Linear(4, 4), drop=nn.Dropout(), **state).train(), torch.randn(4)
    model.level1, model.factor = 1.0, torch.tensor(1.0)
    live = optimize(model, x)
    model.epoch, model.scale = 1, float("2")  # the trace did not read the one, and the other is equal
    model.losses.append(0.1)
    model.best_loss = 0.1
    live(x)
    CHANGES[name](model)
    with pytest.raises(InputError, match="has changed since"):
        live(x)


@pytest.mark.parametrize("inside_no_grad", [False, True])
def test_an_encoder_gives_zeros_for_padding_where_eager_does(inside_no_grad):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, nn.LayerNorm(8))
    forward = lambda m, x, padding: m.encoder(x, src_key_padding_mask=padding)  # noqa: E731
    model = randomized(Fn(torch.no_grad()(forward) if inside_no_grad else forward, encoder=encoder)).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])
    fast = reloaded(optimize(model, (x, padding), ({0: (n := Dim("n"))}, {0: n})))
    for mode in MODES.values():
        for given in ((x, padding), (x[:1], padding[:1]), (x, padding.flip(1))):
            with mode():
                assert_close(fast(*given), model(*given), atol=1e-5, rtol=0)


def test_one_result_for_each_mode():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)), torch.randn(3, 4)
    trainer = optimize(model.train(), x)
    evaluator = optimize(model.eval(), x, freeze=False)
    for mode in (False, True):
        model.train(mode)
        assert_close([trainer(x), evaluator(x)], [x * 0, model[0](x)])
    model[1].eval()
    with pytest.raises(InputError, match="training mode"):
        trainer.train()(x)


@pytest.mark.parametrize("method", [False, True])
def test_a_result_that_is_told_its_mode_keeps_it_when_the_model_is_switched(method):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)), torch.randn(3, 4)
    trainer = optimize(model.forward if method else model, x)
    model.eval()
    with pytest.raises(InputError, match="training mode"):
        trainer(x)
    assert_close(trainer.train()(x), x * 0)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", [False, True])
def test_the_module_of_a_program_is_in_the_mode_that_it_was_exported_in(mode, nested):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)).train(mode), torch.randn(3, 4)
    module = export(model, (x,)).module()
    fast = optimize(nn.Sequential(module) if nested else module, x)
    assert_close(fast.train(mode)(x), model(x))
    if mode:
        with pytest.raises(InputError, match="another mode"):
            fast.eval()(x)


def test_a_train_method_that_freezes_a_layer_again():
    class FrozenStem(nn.Sequential):
        def train(self, mode=True):
            stem = super().train(mode)[0].eval()
            stem.weight.requires_grad = False
            stem.bias.requires_grad_(False)
            return self

    model, x = FrozenStem(nn.BatchNorm1d(4), nn.Linear(4, 4)).train(), torch.randn(3, 4)
    assert_close(optimize(model, x).train()(x), model(x))


def layer_drop(draw, rate):
    return Fn(lambda m, x: x * 2 if ((number := draw()), not m.training)[1] or number > rate else x + 0)


@pytest.mark.parametrize("draw", [lambda: np.random.random(), lambda: random.uniform(0, 1)])
def test_a_draw_that_decides_nothing(draw):
    x, before = torch.randn(4), (random.getstate(), np.random.get_state()[2])
    fast = optimize(layer_drop(draw, 1e-9).eval(), x)
    assert_close([fast(x), optimize(layer_drop(draw, 0.0).train(), x)(x)], [x * 2] * 2)
    with pytest.raises(InputError, match="another mode"):
        fast.train()(x)
    with pytest.raises(CaptureError, match="Draw with torch"):
        optimize(layer_drop(draw, 1e-9).train(), x)
    assert before == (random.getstate(), np.random.get_state()[2])


@pytest.mark.parametrize("draw", [lambda: random.random(), random.random, OWN.random])
def test_a_draw_that_only_training_makes(draw):
    fast = optimize(
        Fn(lambda m, x: -x if m.training and draw() < 1e-9 else x * 2).eval(), x := torch.randn(4)
    )
    with pytest.raises(InputError, match="another mode"):
        fast.train()(x)


def test_draws_after_a_seed_are_constants():
    model, x = Fn(lambda m, x: x * (random.seed(3), random.random())[1]), torch.randn(4)
    assert_close(optimize(model, x)(x), model(x))


@pytest.mark.parametrize("flag", ["is_compiling", "is_exporting"])
def test_a_test_of_sizes_that_export_does_not_get_to(flag):
    is_traced = {"is_compiling": torch.compiler.is_compiling, "is_exporting": torch.compiler.is_exporting}[
        flag
    ]

    def forward(m, x):
        is_eager = not (is_traced() and torch.compiler.is_compiling())
        if is_eager and x.shape[1] == 1:
            assert x.ndim == 2
        return x + 0 if is_eager and x.shape[0] in (1, 7) else x - x.mean(0)

    model, x = Fn(forward).eval(), torch.randn(7, 3)
    fast = optimize(model, x[:4], ({0: Dim.AUTO, 1: Dim.AUTO},))
    assert_close(fast(x[:3, :1]), model(x[:3, :1]))
    for rows in (1, 7):
        with pytest.raises(InputError):
            fast(x[:rows])


def hooking(hook):
    def forward(m, x):
        if (y := m.a(x)).requires_grad:
            hook(y)
        return y.relu()

    return Fn(forward, a=nn.Linear(4, 4))


@pytest.mark.parametrize("hook", [lambda y: y.register_hook(lambda grad: -grad), lambda y: y.retain_grad()])
def test_a_hook_on_an_activation_is_dropped_only_for_inference(hook):
    model, x = hooking(hook), torch.randn(3, 4)
    with pytest.raises(CaptureError, match="register_hook or retain_grad"):
        optimize(model.train(), x)
    fast = optimize(model.eval(), x)
    for mode in MODES.values():
        with mode():
            assert_close(fast(x), model(x))
    with pytest.raises(InputError, match="gradient"):
        fast(x.requires_grad_())


@pytest.mark.parametrize("ask", [lambda m, y: m.a.weight.requires_grad, lambda m, y: y.requires_grad])
def test_a_weight_that_the_model_asked_about_is_unfrozen(ask):
    def forward(m, x):
        return m.b(y if ask(m, y := m.a(x)) else y.detach())

    model, x = Fn(forward, a=nn.Linear(4, 4).requires_grad_(False), b=nn.Linear(4, 4)), torch.randn(4)
    live = optimize(model.train(), x)
    model.b.requires_grad_(False)
    assert_close(live(x), model(x))
    model.a.requires_grad_(True)
    with pytest.raises(InputError, match="requires_grad of a weight"):
        live(x)


HAS_DROPOUT = {
    "lstm": lambda p: nn.LSTM(4, 4, 2, dropout=p),
    "gru": lambda p: nn.GRU(4, 4, 2, dropout=p),
    "rnn": lambda p: nn.RNN(4, 4, 2, dropout=p),
    "attention": lambda p: Fn(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(4, 2, p)),
    "encoder layer": lambda p: nn.TransformerEncoderLayer(4, 2, 4, p, batch_first=True),
    "op": lambda p: Fn(lambda m, x: torch.dropout(x, p, m.training)),
}


@pytest.mark.parametrize("name", HAS_DROPOUT)
def test_a_dropout_of_zero_is_the_same_in_both_modes(name):
    model, x = HAS_DROPOUT[name](0.0).train(), torch.randn(2, 3, 4)
    assert_close(optimize(model, x).eval()(x), model.eval()(x))
    with pytest.raises(InputError, match="another mode"):
        optimize(HAS_DROPOUT[name](0.5).train(), x).eval()(x)


def test_an_array_that_is_the_same_in_each_call_hides_no_branch():
    model = Fn(
        lambda m, x: (x + torch.from_numpy(np.arange(3))) * (2 if x.shape[0] > 1 and m.training else 3)
    )
    assert_close(optimize(model.eval(), torch.randn(4, 3), BATCH)(x := torch.randn(1, 3)), model(x))


def with_a_forked_seed(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return x + torch.randn(4)


SEEDS = {
    "forked": with_a_forked_seed,
    "global": lambda m, x: (torch.manual_seed(5), torch.rand_like(x))[1],
}
EXPORTS_GENERATORS = torch.__version__ >= "2.14"
if EXPORTS_GENERATORS:
    SEEDS["its own"] = lambda m, x: x + torch.randn(4, generator=m.generator.manual_seed(5))


@pytest.mark.parametrize("name", SEEDS)
def test_a_model_that_seeds_its_draws_is_refused(name):
    x, before = torch.randn(4), torch.get_rng_state()
    with pytest.raises(CaptureError, match="seeds torch's random numbers"):
        optimize(Fn(SEEDS[name], generator=torch.Generator()), x)
    assert torch.get_rng_state().equal(before)


@pytest.mark.skipif(not EXPORTS_GENERATORS, reason="torch.export takes no generator")
def test_a_generator_that_the_model_only_draws_from():
    model = Fn(lambda m, x: x + torch.randn(4, generator=m.source), source=torch.Generator().manual_seed(1))
    assert_close(
        optimize(model, x := torch.zeros(4))(x), torch.randn(4, generator=torch.Generator().manual_seed(1))
    )


@pytest.mark.parametrize("key", [lambda layer: layer, id, lambda layer: (layer, "output")])
def test_a_hook_that_stores_under_its_layer(key):
    model, x, features = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), torch.randn(4), {}
    model[0].register_forward_hook(lambda layer, _, output: features.update({key(layer): output}))
    fast = optimize(model, x)
    fast(x)
    assert [*features] == [key(model[0])]
    assert_close(features[key(model[0])], model[0].forward(x))


class Config:
    dtype = None


def test_the_dtype_of_a_configuration_counts_only_if_it_is_read():
    model, x = Fn(lambda m, x: (x.to(x.dtype) * bool(m.saved)).to(m.read.dtype)).train(), torch.randn(4)
    model.saved, model.read = Config(), Config()
    model.saved.dtype = model.read.dtype = torch.float64
    live = optimize(model, x)
    model.saved.dtype = "float64"
    assert_close(live(x), model(x))
    model.read.dtype = torch.float32
    with pytest.raises(InputError, match="'dtype'"):
        live(x)
