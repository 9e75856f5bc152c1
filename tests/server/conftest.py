import pytest

from tests.server.servers import serving


@pytest.fixture(scope="module")
def server():
    with serving(names=["tiny", "org/tiny"]) as running:
        yield running
