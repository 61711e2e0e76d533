"""Outputs appear whole or not at all, and no path or failed write ends in a traceback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

resource = pytest.importorskip("resource")


@contextmanager
def files_limited_to(size):
    """A write beyond the limit fails as one on a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("flag", ["-o out.pt2", "-o out.pt", "--json out.json", "--html out.html"])
def test_an_old_file_survives_a_full_disk(flag, fails):
    output = Path(flag.split()[1])
    output.write_text("old")
    before = sorted(os.listdir())
    with files_limited_to(1000):
        message = fails(f"optimize models.py:net {flag}")
    assert output.name in message and "File too large" in message
    assert output.read_text() == "old" and sorted(os.listdir()) == before


def test_a_dump_is_not_left_cut_short(fails):
    with files_limited_to(20):
        assert "Cannot write to dump_dir" in fails("optimize models.py:net --dump-dir dumps")
    assert not os.listdir("dumps")


@pytest.mark.parametrize("stem", ["loop", "n" * 300], ids=["loop", "long"])
@pytest.mark.parametrize(
    ("line", "suffix", "status"),
    [
        ("optimize cnn -o {}", ".pt2", 2),
        ("optimize cnn -o {}/m.pt", "", 2),
        ("optimize cnn --html {}", ".html", 2),
        ("list --json {}", ".json", 2),
        ("optimize {}", ".pt2", 1),
        ("optimize {}:net", ".py", 1),
        ("list --pass-path {}", ".py", 1),
        ("list --switches {}", ".json", 1),
    ],
)
def test_an_unusable_path(stem, line, suffix, status, fails):
    Path(f"loop{suffix}").symlink_to(f"loop{suffix}")
    assert "cannot be" in fails(line.format(stem + suffix), status)


def test_a_link_and_the_permissions_of_an_old_file_are_kept(run):
    Path("real.json").touch(0o600)
    Path("link.json").symlink_to("real.json")
    run("list --json link.json")
    assert Path("link.json").is_symlink() and "passes" in Path("real.json").read_text()
    assert Path("real.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("line", ["list --json", "--help"])
def test_standard_output_that_is_full(line):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "fxfusion", *line.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    (message,) = (each for each in done.stderr.splitlines() if not each.startswith("Starting PyTorch"))
    assert done.returncode == 1 and message.startswith("Error: ") and "No space left" in message


STOPPED = """
import signal, sys
from pathlib import Path
from fxfusion.cli.files import replacing
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with replacing(Path(sys.argv[1])) as file:
    file.write(b"new")
    signal.raise_signal(int(sys.argv[2]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_while_saving_leaves_only_the_old_file(number, tmp_path):
    output = tmp_path / "m.pt"
    output.write_text("old")
    command = [sys.executable, "-c", STOPPED, str(output), str(int(number))]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -number
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "old"
