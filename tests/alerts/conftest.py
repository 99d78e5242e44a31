import pytest

from support.webhook import Webhook


@pytest.fixture
def hook():
    server = Webhook()
    yield server
    server.end()
