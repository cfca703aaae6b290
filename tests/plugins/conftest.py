import pytest

from skillrack import Registry


@pytest.fixture
def load():
    """Open a registry that does not watch, until the test ends."""
    opened = []

    def load(plugins, **options):
        opened.append(Registry(plugins=plugins, watch=False, **options))
        return opened[-1].open_sync()

    yield load
    for registry in opened:
        registry.close()
