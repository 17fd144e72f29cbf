import pytest

from support.services.network import Network


@pytest.fixture(scope="session")
def loopback_only():
    return Network()
