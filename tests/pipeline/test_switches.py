import json

import pytest
import torch
from pipeline.pass_samples import idle_pass, running, users_running

from fxfusion import ConfigError, PassRunner

GE_FILE = '{\n  "Switch": {\n    "GraphFusion": {\n      "ALL": "off",\n      "Größe": "on"\n    }\n  }\n}\n'


@pytest.fixture(autouse=True)
def passes(isolated_registry):
    idle_pass("A")
    idle_pass("Größe")
    idle_pass("OptIn", default=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        file = tmp_path / "switches.cfg"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, ["A", "Größe"]),
        ({"A": "off"}, ["Größe"]),
        ({"A": False, "OptIn": True}, ["Größe", "OptIn"]),
        ({"A": " ON ", "all": "Off"}, ["A"]),
        ({"ALL": "on"}, ["A", "Größe"]),
        ({"Switch": {"GraphFusion": {"ALL": "off", "OptIn": "on"}}}, ["OptIn"]),
        ({"SWITCH": {"graphfusion": {"A": "off"}, "UBFusion": {"ALL": "off"}}}, ["Größe"]),
    ],
)
def test_a_dict_and_its_file_choose_the_same_passes(switches, expected, saved):
    assert users_running(switches=switches) == expected
    assert users_running(switches=str(saved(json.dumps(switches)))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_however_an_editor_saved_the_file(encoding, newline, saved):
    assert running(switches=saved(GE_FILE.replace("\n", newline).encode(encoding))) == ["Größe"]


def test_a_repeated_entry_or_section_is_not_lost(saved):
    file = saved('{"Switch": {"GraphFusion": {"A": "off", "A": false}, "GraphFusion": {"OptIn": "on"}}}')
    assert users_running(switches=file) == ["Größe", "OptIn"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"Switch": {"GraphFusion": {"optin": "on"}}}', r", in Switch.GraphFusion: 'optin'.*mean 'OptIn'"),
        ('{"Switch": {"GraphFusion": {"A": "yes"}}}', r"GraphFusion: A must be 'on' or 'off'.*'yes'"),
        ('{"Switch": {"GraphFusion": {"A": 1}}}', "A must be 'on' or 'off'"),
        ('{"Switch": {"GraphFusion": {"A": "on", "A": "off"}}}', "A is switched both on and off"),
        ('{"ALL": "on", "all": "off"}', "ALL is switched both on and off"),
        ('{"Switch": {"GraphFusoin": {"A": "on"}}}', ", in Switch: 'GraphFusoin' is not a section"),
        ('{"Swich": {"GraphFusion": {}}}', "'Swich' is not a section"),
        ('{"Switch": {"UBFusion": {"A": "off"}}}', "passes go under GraphFusion"),
        ('{"Switch": {"GraphFusion": ["A"]}}', "Switch.GraphFusion: expected an object, found list"),
        ("[]", "expected an object"),
        ('{\n"A": "on"\n"OptIn": "on"}', ":3:1: this is not valid JSON"),
        ("", "the file is empty"),
        ('{"A": "on",\n}', "comma before"),
        ('{\n// mine\n"A": "on"}', ":2:1: JSON has no comments"),
        ('{"A": on}', ":1:7: this is not valid JSON.*at 'on}'"),
        (GE_FILE.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_says_where(content, message, saved):
    file = saved(content)
    with pytest.raises(ConfigError, match=message) as caught:
        PassRunner(switches=file)
    assert str(caught.value).startswith(str(file))


def test_switches_that_cannot_be_read(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json cannot be read"):
        PassRunner(switches=tmp_path / "absent.json")
    with pytest.raises(ConfigError, match="a dict or the path"):
        PassRunner(switches=["A"])


def test_a_pass_that_is_off_does_not_run_and_the_report_says_why():
    ran = []
    runner = PassRunner(switches={"A": "off"}, options={"ran": ran})
    report = runner.run(torch.nn.ReLU(), torch.randn(2)).report
    assert set(ran) == {"Größe"}
    assert (report["A"].skipped, report["OptIn"].skipped) == ("switched off", "off by default")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_plain_lines_however_they_were_saved(encoding, newline, saved):
    lines = ["# mine", "all:OFF", "", "  Größe : On\t# kept", "OPTIN:true  ", 'A:"off"']
    assert running(switches=saved(newline.join(lines).encode(encoding))) == ["Größe", "OptIn"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("A:on\nA=off", ":2: expected Name:on, Name:off or JSON, found 'A=off'"),
        ("\nOptInn:on", ":2: 'OptInn' is not a pass. Did you mean 'OptIn'"),
        ("A:", ":1: A must be 'on' or 'off'"),
        ("A:on\nA:off", ":2: A is switched both"),
        ('{"A":' * 2000 + "1" + "}" * 2000, "nested more than 100 deep"),
        ('{"A":' + "[" * 100 + "]" * 100 + "}", "nested more than 100 deep"),
        ('{"A": ' + "9" * 5000 + "}", "more than 100 digits"),
        (json.dumps({"A": "x" * 10**6}), "must be 'on' or 'off'"),
        (json.dumps({"A": ["on"] * 10**5}), "must be 'on' or 'off'"),
        (json.dumps({"x" * 10**6: "on"}), "is not a pass"),
        (json.dumps({"Switch": {"x" * 10**6: {}}}), "is not a section"),
        ("x" * 10**6, "expected Name:on"),
        ("A:on\n" * 10**6, "at most 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_or_huge_file_gets_a_short_message(content, message, saved):
    with pytest.raises(ConfigError, match=message) as caught:
        PassRunner(switches=saved(content))
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("switches", [{"A": 10**5000}, {10**5000: "on"}, {"A": "x" * 10**6}], ids="abc")
def test_a_huge_value_in_a_dict_is_not_echoed(switches):
    with pytest.raises(ConfigError) as caught:
        PassRunner(switches=switches)
    assert len(str(caught.value)) < 200


def test_plain_lines_tell_apart_passes_that_differ_in_letter_case(saved):
    idle_pass("OPTIN", default=False)
    assert running(switches=saved("ALL:off\nOptIn:on")) == ["OptIn"]
    with pytest.raises(ConfigError, match="'optin' is not a pass"):
        running(switches=saved("optin:on"))
