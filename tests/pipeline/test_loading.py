import os
import runpy
import sys
from contextlib import nullcontext

import pytest
from pipeline.pass_samples import source_of, users_passes, users_running

from fxfusion import ConfigError, PassRunner, load_passes
from fxfusion.pipeline import loading
from fxfusion.pipeline.registry import registered_passes
from fxfusion.pipeline.target_registry import registered_targets


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    return write_file


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_passes", None)


def test_a_folder_gives_its_python_files_but_not_the_hidden_ones(write, tmp_path):
    write("b.py", source_of("B", "C"))
    write("a pass.v2.py", source_of("A"))
    for name in ("_helper.py", "._b.py", "notes.txt", "nested/d.py"):
        write(name, "raise RuntimeError")
    assert load_passes(tmp_path) == ["A", "B", "C"]
    assert load_passes(str(tmp_path / "b.py")) == ["B", "C"]


def test_a_file_saved_on_windows(write):
    assert load_passes(write("a.py", source_of("Größe").replace("\n", "\r\n").encode("utf-8-sig"))) == [
        "Größe"
    ]


def test_a_file_runs_again_only_when_it_has_changed_and_drops_what_it_no_longer_defines(write):
    file = write("a.py", source_of("A", "B"))
    load_passes(file)
    first = registered_passes()["A"].cls
    assert load_passes(file) == ["A", "B"]
    assert registered_passes()["A"].cls is first
    write("a.py", source_of("A", "C"))
    assert load_passes(file) == users_passes() == ["A", "C"]
    assert registered_passes()["A"].cls is not first


def test_passes_follow_files_that_are_renamed_or_deleted(write, tmp_path):
    moved, deleted = write("b.py", source_of("B")), write("c.py", source_of("C"))
    load_passes(tmp_path)
    moved.rename(tmp_path / "a.py")
    deleted.unlink()
    assert load_passes(tmp_path) == users_passes() == ["B"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_file_that_fails_is_named_and_leaves_nothing_behind(fault, message, write, tmp_path):
    write("a.py", source_of("A"))
    write("b.py", source_of("B") + fault)
    for _ in range(2):
        with pytest.raises(ConfigError, match=rf"b\.py:7 failed to load: .*{message}"):
            load_passes(tmp_path)
        assert users_passes() == []
    write("b.py", source_of("B"))
    assert load_passes(tmp_path) == ["A", "B"]


@pytest.mark.parametrize(
    ("fault", "raised"), [("1 / 0", ConfigError), ("raise KeyboardInterrupt", KeyboardInterrupt)]
)
def test_a_broken_edit_keeps_the_passes_that_worked(fault, raised, write):
    load_passes(write("a.py", source_of("A")))
    before = registered_passes()
    with pytest.raises(raised):
        load_passes(write("a.py", source_of("A", "B") + fault))
    assert registered_passes() == before


def test_two_files_cannot_share_a_name(write, tmp_path):
    write("a.py", source_of("Same"))
    write("b.py", source_of("Same"))
    with pytest.raises(ConfigError, match=r"b\.py:3 failed.*taken by the class Same in .*a\.py"):
        load_passes(tmp_path)


@pytest.mark.parametrize("import_first", [True, False])
def test_a_file_may_be_both_loaded_and_imported(import_first, write, importable):
    file = write("acme_passes.py", source_of("A"))
    if not import_first:
        load_passes(file)
    module = __import__("acme_passes")
    assert load_passes(file) == ["A"]
    assert registered_passes()["A"].cls is module.A


def test_a_script_on_the_pass_path_may_start_a_run(write, monkeypatch):
    file = write("a.py", source_of("A") + "import fxfusion\nfxfusion.PassRunner()\n")
    monkeypatch.setenv(loading.PATH_VARIABLE, str(file))
    assert users_running() == ["A"]
    assert "A" in runpy.run_path(str(file))


def test_the_pass_path_holds_files_and_folders(write, monkeypatch):
    entries = [write("one/a.py", source_of("A")).parent, "", write("two/b.py", source_of("B"))]
    monkeypatch.setenv(loading.PATH_VARIABLE, os.pathsep.join(map(str, entries)))
    assert users_running() == ["A", "B"]


def test_a_path_that_is_not_there(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="no pass file or folder at"):
        load_passes(tmp_path / "absent")
    monkeypatch.setenv(loading.PATH_VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"FXFUSION_PASS_PATH: .*absent"):
        PassRunner()


@pytest.fixture
def install(write, importable, monkeypatch):
    """Lays a package out as pip would."""

    def install_plugin(source, target="acme_passes"):
        write("acme_passes.py", source)
        write("acme-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
        write("acme-1.0.dist-info/entry_points.txt", f"[fxfusion.passes]\nnpu = {target}\n")
        monkeypatch.setattr(loading, "_plugin_failures", None)

    return install_plugin


@pytest.mark.parametrize("target", ["acme_passes", "acme_passes:A"])
def test_a_plugin_needs_no_import(target, install):
    install(source_of("A"), target)
    assert users_running() == ["A"]


def test_a_plugin_may_be_a_function(install):
    install(f"def register():\n    exec({source_of('A')!r}, globals())\n", "acme_passes:register")
    assert users_running() == ["A"]


def test_a_plugin_that_fails_is_named_each_time_and_leaves_nothing_behind(install):
    install(source_of("A") + "raise OSError('no driver')")
    for _ in range(2):
        with pytest.raises(
            ConfigError, match=r"plug-in npu \(acme_passes\).*OSError: no driver.*package acme"
        ):
            PassRunner()
        assert users_passes() == []


@pytest.mark.parametrize("fails", [False, True])
def test_a_plugin_s_target_is_registered_unless_it_fails(install, fails):
    source = (
        "import fxfusion\n@fxfusion.REG_TARGET('npu')\nclass Npu(fxfusion.Target):\n    fallback = 'native'\n"
    )
    install(source + "raise OSError" * fails)
    with pytest.raises(ConfigError, match="plug-in npu") if fails else nullcontext():
        PassRunner(target="npu")
    assert ("npu" in registered_targets()) != fails
