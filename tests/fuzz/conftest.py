import pytest
from fuzz.oracle import Tally

from fxfusion.driver.tuning import Tuner

TALLY = pytest.StashKey[Tally]()


def pytest_addoption(parser):
    parser.addoption(
        "--fuzz-programs", type=int, default=150, help="how many distinct programs the fuzzer tries"
    )
    parser.addoption("--fuzz-seed", type=int, default=0, help="another seed gives other programs")
    parser.addoption("--fuzz-first", type=int, default=0, help="the number of the program to start from")
    parser.addoption(
        "--fuzz-targets", default="portable,native,codegen", help="the targets that each program is run on"
    )


@pytest.fixture(autouse=True)
def tuning_keeps_everything(monkeypatch):
    """Some rewrites are made only with tune=True. A stopwatch would make them come and go."""
    monkeypatch.setattr(Tuner, "_measure", lambda tuner, rewrite: 0.5)


@pytest.fixture
def tally(request):
    return request.config.stash.setdefault(TALLY, Tally())


def pytest_terminal_summary(terminalreporter, config):
    if TALLY in config.stash:
        terminalreporter.write_line(f"Fuzzer: {config.stash[TALLY]}")
