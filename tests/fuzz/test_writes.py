"""Random programs with out-parameters and writes through views, under passes that keep, drop and add writes."""

import random
from collections import Counter

import kernels_with_writes as kernels
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import fxfusion
from fxfusion import REG_FUSION_PASS, PassRunner
from fxfusion.testing.cases import module_of
from fxfusion.testing.equivalence import difference_from_eager

SHAPE = 4, 4
# Each gives a value of that shape. {x} and {y} are such values, and {w} is one twice as wide.
VALUES = [
    "{x}.cos()", "{x} * {y}", "{x}.t()", "{x}.view_as({x})", "{w}[:, :4]", "{w}[:, 4:]", "{w}[:, 2:6]",
    "{w}.chunk(2, 1)[0]", "{w}.chunk(2, 1)[1]", "{x}.clone()", "torch.zeros_like({x})", "{x}[:1].expand(4, 4)",
    "{w}.sum(1) + {x}",
]  # fmt: skip
# The lines of each pattern, and what they give. {out} is more often new than {x}, {y} and {z} are.
SITES = [
    (["double({out}, {x})", "{a} = {out}.relu()"], "a"),
    (["{b} = {x} + {y}", "double({out}, {b})"], ""),
    (["accumulate({z}, {y})", "double({out}, {z})"], ""),
    (["{b} = {z} + {out}", "{a} = {b}.sin()"], "ab"),
    (["{b} = {x}[1:].cos()", "{out}[1:].copy_({b})"], ""),
    (["{b} = {y}.tanh()", "double({out}, {x})", "{a} = {out} * {b}"], "a"),
    (["{b} = {x}.neg()", "double({out}, {b})"], ""),
]
WRITES = ["{x}.mul_(0.5)", "{x}[:, 1].add_(1)", "{w}.sub_(1)", "double({x}, {y}.exp())"]


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), ["w1 = w0.sin()", "w2 = w0.cos()"]
        self.values, self.count = ["x0", "x1", "x2", "m.buffer"], 0
        for _ in range(self.random.randint(1, 4)):
            self.site()
        kept = self.random.sample([*self.values, "w1", "w2"], self.random.randint(1, 3))
        results = [name if self.random.random() < 0.6 else f"{name} + 1" for name in [*kept, self.values[-1]]]
        self.source = "\n    ".join(
            ["def forward(m, x0, x1, x2, w0):", *self.lines, f"return {', '.join(results)},"]
        )

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def picks(self):
        x, y = (self.random.choice(self.values[-self.random.choice((3, 99)) :]) for _ in range(2))
        return {"x": x, "y": y, "w": self.random.choice(["w0", "w1", "w1", "w2"])}

    def value(self):
        self.lines.append(f"{(name := self.name())} = {self.random.choice(VALUES).format(**self.picks())}")
        self.values.append(name)
        return name

    def site(self):
        lines, given = self.random.choice(SITES)
        names = {
            key: self.value() if self.random.random() < 0.75 else self.picks()["x"] for key in ("out", "z")
        }
        self.values = [name for name in self.values if name[0] != "v" or self.random.random() < 0.7]
        names |= self.picks() | {"a": self.name(), "b": self.name()}
        for line in lines:
            self.lines.append(line.format(**names))
            if (chance := self.random.random()) < 0.1:
                self.lines.append(self.random.choice(WRITES).format(**self.picks()))
            elif chance < 0.25:
                self.value()
        self.values += [names[key] for key in given] or [names["out"]]

    def model(self):
        scope = dict(vars(kernels))
        exec(self.source, scope)
        return module_of(scope["forward"], {"buffer": torch.randn(SHAPE)})


def inside_inductor(model, passes, after_grad):
    graph_pass = fxfusion.inductor_pass(passes)

    def rewritten(module, examples):
        graph_pass(module.graph)
        module.graph.lint()
        module.recompile()
        return module.forward

    post = aot_autograd(
        fw_compiler=rewritten, decompositions=select_decomp_table(), keep_inference_input_mutations=True
    )
    torch.compiler.reset()
    return torch.compile(model, backend=post if after_grad else rewritten), graph_pass.reports


def outcome(function, model, inputs):
    inputs, before = [x.clone() for x in inputs], model.buffer.clone()
    with torch.no_grad():
        results = [x.clone() for x in (*function(*inputs), *inputs, model.buffer)]
        model.buffer.copy_(before)
    return results


def fired_on(seed, passes):
    """The passes that fired, or None if eager refuses the program."""
    writer, choices = Writer(seed), random.Random(seed)
    model, inputs = writer.model(), (*torch.randn(3, *SHAPE).clone().unbind(), torch.randn(4, 8))
    inputs = tuple(x.clone() for x in inputs)
    try:
        expected = outcome(model, model, inputs)
    except RuntimeError:
        return None  # it writes to overlapping memory
    passes = choices.sample(passes, choices.randint(2, len(passes)))
    entry = choices.choices(["traced", "exported", "pre-grad", "post-grad"], [8, 1, 1, 1])[0]
    where = f"program {seed}, {entry}, {[each.__name__ for each in passes]}:\n{writer.source}"
    if entry.endswith("grad"):
        plain = inside_inductor(model, [], entry == "post-grad")[0]
        try:
            torch.testing.assert_close(outcome(plain, model, inputs), expected)
        except Exception:
            return None  # torch's own tracing does not keep this program
        compiled, reports = inside_inductor(model, passes, entry == "post-grad")
        torch.testing.assert_close(
            outcome(compiled, model, inputs), expected, msg=lambda text: f"{text}\n{where}"
        )
    else:
        tracer = torch.fx.Tracer()
        tracer.proxy_buffer_attributes = True
        given = torch.fx.GraphModule(model, tracer.trace(model)) if entry == "traced" else model
        switches = {each.__name__: "on" for each in passes}
        settings = {"passes": passes} if choices.random() < 0.6 else {"switches": switches}
        settings |= {"verify": choices.choices([False, None], [4, 1])[0], "freeze": choices.random() < 0.8}
        try:
            result = PassRunner(
                target=choices.choices(["portable", "native", "codegen"], [12, 7, 1])[0], **settings
            ).run(given, inputs)
        except Exception as error:
            error.add_note(where)
            raise
        assert not (found := difference_from_eager(model, result.module, inputs)), f"{found}\n{where}"
        reports = [result.report]
    return {rewrite.pass_name for report in reports for rewrite in report.rewrites}


@pytest.mark.usefixtures("fresh_dynamo")
def test_passes_over_writes_agree_with_eager(request):
    count, seed, first = (
        request.config.getoption(f"--fuzz-{name}") for name in ("programs", "seed", "first")
    )
    passes = [REG_FUSION_PASS(default=False)(each) for each in kernels.PASSES]
    fired, tried, number, failures = Counter(), 0, first, []
    while tried < count and len(failures) < 5:
        try:
            found = fired_on(seed * 10**6 + number, passes)
        except Exception as error:
            failures.append(
                "\n".join([f"{number}: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            )
            found = None
        fired.update(found or ())
        tried, number = tried + (found is not None), number + 1
    print(f"{tried} programs, on which these passes fired: {dict(fired)}")
    assert not failures, "\n\n".join(failures)
    assert count < 150 or all(fired[each.__name__] for each in passes), fired
