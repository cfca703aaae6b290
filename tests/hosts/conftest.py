import pytest

from hosts.endpoint import OFFLINE_ENV, REPLIES, Endpoint


@pytest.fixture(autouse=True)
def nothing_leaves_loopback(monkeypatch):
    for name, value in OFFLINE_ENV.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture(params=REPLIES)
def provider(request):
    return request.param
