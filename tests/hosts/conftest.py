import pytest

from hosts.endpoint import QUIET, Endpoint


@pytest.fixture(autouse=True)
def nothing_leaves_loopback(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint
