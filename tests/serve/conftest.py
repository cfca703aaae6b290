import pytest

from serve import rig


@pytest.fixture
def folder(tmp_path):
    return rig.write_project(tmp_path)


@pytest.fixture
async def registry(folder):
    async with rig.registry_in(folder) as opened:
        yield opened


@pytest.fixture
async def url(registry):
    async with rig.gateway(registry) as address:
        yield address


@pytest.fixture(params=rig.ERAS)
def era(request):
    return request.param


@pytest.fixture(params=["stdio", "http"])
async def connect(request, folder, era):
    """Makes the Python SDK's client, for each transport and era."""
    if request.param == "stdio":
        yield lambda **options: rig.over_stdio(folder, era, **options)
    else:
        async with rig.registry_in(folder) as registry, rig.gateway(registry) as url:
            yield lambda **options: rig.over_http(url, era, **options)
