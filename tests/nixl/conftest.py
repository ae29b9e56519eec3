import pytest

pytest.register_assert_rewrite("rig")


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpu",
        action="store_true",
        help="run test_gpu.py and test_mapping.py on this machine's GPU",
    )


@pytest.fixture
def lab():
    # Imported late, so that pytest explains the rig's assertions too.
    from rig.lab import Lab

    with Lab(shows_logs=True) as made:
        yield made


@pytest.fixture(params=["tcp", "host"])
def path(request):
    return request.param
