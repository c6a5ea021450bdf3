import pytest
from adopt.desks import Bank, clerk
from model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer(clerk) as server:
        yield server
        assert not server.refusals


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "ledger")
