import pytest

from tests.support.webhook import Webhook


@pytest.fixture
async def webhook():
    async with Webhook() as running:
        yield running
