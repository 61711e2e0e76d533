def pytest_addoption(parser):
    parser.addoption("--chains", type=int, default=32, help="how many random chains the loop generator gets")
    parser.addoption(
        "--all-builds", action="store_true", help="also test the kernels for other CPUs and compilers"
    )
