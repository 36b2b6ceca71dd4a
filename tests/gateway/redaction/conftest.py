import pytest

from specfleet_gateway.redaction import Redactor


@pytest.fixture
async def redactor():
    async with Redactor(personal_data=True, names=False) as redactor:
        yield redactor
