import pytest

CASES_IN_A_MODEL = 8


def pytest_addoption(parser):
    parser.addoption("--chains", type=int, default=32, help="how many random chains the loop generator gets")
    parser.addoption("--blocks", type=int, default=8, help="how many random blocks the kernels get")
    parser.addoption(
        "--all-builds", action="store_true", help="also test other CPUs and compilers, and more libraries"
    )


@pytest.fixture
def all_builds(request):
    if not request.config.getoption("--all-builds"):
        pytest.skip("needs --all-builds")


def pytest_generate_tests(metafunc):
    """``chains`` and ``blocks`` are the seeds for one model."""
    for name in {"chains", "blocks"} & set(metafunc.fixturenames):
        seeds = range(metafunc.config.getoption(name))
        models = [seeds[first : first + CASES_IN_A_MODEL] for first in seeds[::CASES_IN_A_MODEL]]
        metafunc.parametrize(name, models, ids=lambda seeds: f"from{seeds[0]}")
