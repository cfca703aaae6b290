from itertools import count

import pytest

from servers.rig import Unruly, UnrulyHttp


@pytest.fixture
def unruly(tmp_path):
    numbers = count()
    return lambda **script: Unruly(tmp_path / f"journal-{next(numbers)}", script)


@pytest.fixture
def remote(tmp_path):
    started = []

    def start(**script):
        started.append(UnrulyHttp(tmp_path / f"http-journal-{len(started)}", script).start())
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def gate(tmp_path):
    """The name of a file that is not there yet."""
    return str(tmp_path / "gate")


@pytest.fixture(autouse=True)
def no_stray_errors(caplog):
    """An error in a background task is only ever logged."""
    yield
    stray = [
        record for record in caplog.get_records("call") if record.name == "asyncio" and record.levelname == "ERROR"
    ]
    stray += [record for record in caplog.get_records("call") if "background task" in record.getMessage()]
    assert not stray
