import json
import logging
from html.parser import HTMLParser

import pytest
import torch
from helpers import Fn, calls_made

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, ConfigError, DecomposePass, PassError, PassRunner, Reject, Report

MARKUP = '</svg><script>alert("&")</script>/../é'


def forward(self, x):
    return x.relu().t().relu() if "<img src=x>" else x


def run(name="Clamp", fail=False, **settings):
    @REG_DECOMPOSE_PASS(["relu"], name=name)
    class Clamp(DecomposePass):
        def replacement(self, node):
            if node.name != "relu":
                return 1 / 0 if fail else Reject(f"only the first {name}")
            x = node["input"]
            return x.double().clamp(0, torch.inf).float().reshape(x.shape[0], 3)

    runner = PassRunner(passes=[Clamp], **settings)
    return runner.run(
        Fn(forward), (torch.randn(4, 3),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    ).report


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_json_holds_counts_refusals_and_steps():
    data = json.loads(run().to_json(), parse_constant=pytest.fail)
    (entry,) = data["passes"]
    assert (data["version"], entry["name"], entry["match_times"], entry["effect_times"]) == (1, "Clamp", 2, 1)
    assert entry["rejections"][0]["reason"] == "only the first Clamp"
    (step,) = entry["rewrites"][0]["before"]
    assert (step["op"], step["args"]) == ("relu", [{"node": "x", "type": "float32[batch, 3]"}])


def test_json_is_read_back_whole():
    report = run(verify=True)
    twin = Report.from_json(report.to_json())
    assert (twin.to_json(), twin.to_html(), str(twin)) == (report.to_json(), report.to_html(), str(report))
    assert twin["Clamp"].rejections[0].source == report["Clamp"].rejections[0].source


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("report.json", "not the JSON text"),
        ("[]", "not the JSON text"),
        ('{"format": "fxfusion-report", "version": 1}', "lacks 'nodes_before'"),
        ('{"format": "fxfusion-report", "version": 2}', "newer fxfusion"),
    ],
)
def test_other_json_is_refused(text, words):
    with pytest.raises(ConfigError, match=words):
        Report.from_json(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[" * 100_000, "nested more than 100 deep"),
        ('{"version": ' + "9" * 5000 + "}", "more than 100 digits"),
        ("[1e999]", "not finite"),
        (json.dumps({"format": "x" * 10**6}), "its format is"),
        (b"\xff\xff\xff\xff", "not the JSON text"),
        (None, "takes the text"),
    ],
    ids=range(6),
)
def test_text_beyond_the_limits_gets_a_short_message(text, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Report.from_json(text)
    assert len(str(caught.value)) < 200


def test_a_report_has_a_limit_on_its_length(monkeypatch):
    text = run().to_json()
    monkeypatch.setattr("fxfusion.pipeline.report_json.MAX_LENGTH", len(text))
    assert Report.from_json(text).to_json() == text
    with pytest.raises(ConfigError, match="holds at most"):
        Report.from_json(text + " ")


def test_with_any_field_damaged_a_report_is_refused_or_can_be_shown():
    def damaged(item):
        yield from (None, -1, 10**18, 10**99, "x" * 1000, [], [[1]], {})
        keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
        for key in keys:
            for value in damaged(item[key]):
                twin = item.copy()
                twin[key] = value
                yield twin

    for data in damaged(json.loads(run().to_json())):
        try:
            report = Report.from_json(json.dumps(data))
        except ConfigError as error:
            assert len(str(error)) < 200
        else:
            assert str(report) and report.to_html() and report.to_json()


def test_writing_the_report_of_many_siblings_takes_work_in_proportion(tmp_path):
    class Siblings(torch.nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    def cost(count):
        model, folder = Siblings(torch.nn.Linear(2, 2) for _ in range(count)).eval(), tmp_path / str(count)
        runner = PassRunner(passes=["builtin.MergeLinears"], dump_dir=folder)
        report = runner.run(model, (torch.ones(1, 2),)).report
        assert report.rewrites
        work = calls_made(lambda: (report.to_json(), report.to_html(), str(report), str(report.rewrites[0])))
        return work, sum(file.stat().st_size for file in folder.iterdir())

    assert all(large <= 12 * small for small, large in zip(cost(15), cost(150)))


def test_the_page_shows_code_pictures_and_refusals():
    page = Page(run().to_html())
    assert "relu: float32[batch, 3] = relu(x)" in page.text
    assert "[batch, 3])" in page.text
    assert "only the first Clamp" in page.text
    assert (page.tags.count("svg"), page.tags.count("rect")) == (2, 7)
    assert page.links == ["#pass-0"]


def test_names_stay_text():
    page = Page(run(MARKUP).to_html())
    assert not {"script", "img"} & set(page.tags)
    assert f"only the first {MARKUP}" in page.text
    assert "<img src=x>" in page.text


def test_every_string_of_a_saved_report_stays_text():
    def marked(item):
        if isinstance(item, dict):
            return {key: each if key == "format" else marked(each) for key, each in item.items()}
        return (
            [*map(marked, item)]
            if isinstance(item, list)
            else f"<i>{item}"
            if isinstance(item, str)
            else item
        )

    data = marked(json.loads(run(verify=True).to_json()))
    assert "i" not in Page(Report.from_json(json.dumps(data)).to_html()).tags


def test_dumps_follow_each_pass_and_overwrite_nothing(tmp_path):
    folder = tmp_path / "new" / "dumps"
    run(dump_dir=folder)
    first = {path.name: path.read_text() for path in sorted(folder.iterdir())}
    assert list(first) == [
        "000_captured.txt",
        "001_Clamp.txt",
        "002_final.txt",
        "003_report.json",
        "004_report.html",
    ]
    assert "clamp(" not in first["000_captured.txt"]
    assert "clamp(to, 0, inf)  # by Clamp" in first["001_Clamp.txt"]
    run(MARKUP, dump_dir=str(folder))
    assert len([path for path in tmp_path.rglob("*.*") if path.parent == folder]) == 10
    assert all((folder / name).read_text() == text for name, text in first.items())


def test_a_run_that_fails_is_dumped_too(tmp_path):
    with pytest.raises(PassError):
        run(fail=True, dump_dir=tmp_path)
    assert "clamp(" in (tmp_path / "001_final.txt").read_text()
    assert "ZeroDivisionError" in Report.from_json((tmp_path / "002_report.json").read_text()).notes[0]


def test_a_dump_folder_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="dump_dir cannot be"):
        run(dump_dir=tmp_path / "file")


def test_logging(caplog):
    with caplog.at_level(logging.INFO, "fxfusion"):
        run()
    assert caplog.messages == ["Clamp: rewrites made: 1", "Calls: 3 before, 6 after"]
    with caplog.at_level(logging.DEBUG, "fxfusion"):
        run()
    assert "Rewrite 1, by Clamp at node relu" in caplog.text
    assert "Clamp refused relu_1" in caplog.text


def test_a_printed_report_opens_with_the_regions_and_the_ops_left_in_torch():
    @fxfusion.REG_TARGET("partial")
    class Partial(fxfusion.Target):
        def supports(self, node):
            return node.op != "sin" or fxfusion.Reject("no kernel")

        def compile(self, region, inputs):
            return region

    model, x = Fn(lambda m, x: x.exp().sin().sin().tanh()), torch.randn(4)
    summary = "partial compiled 2 regions. Left in torch: 2 sin."
    report = fxfusion.optimize(model, x, target="partial").report
    lines = str(report).splitlines()
    assert lines[0].endswith(summary) and Report.from_json(report.to_json()).summary == summary
    assert summary in report.to_html() and "such as sin: no kernel" in str(report)
    assert sum(line.startswith("Other passes:") for line in lines) == 1 and len(lines) == 6
    fast = fxfusion.accelerate(model, target="partial", progress=False)
    fast(x)
    assert str(fxfusion.acceleration_report(fast)).startswith(summary)


def test_two_graphs_of_one_part_print_differently():
    fast = fxfusion.accelerate(Fn(lambda m, x: x.sin() if x.shape[0] > 4 else x.cos()), progress=False)
    for rows in (2, 3, 9):
        fast(torch.randn(rows))
    assert "float32[*], built for [9], which no earlier graph took" in str(fxfusion.acceleration_report(fast))
