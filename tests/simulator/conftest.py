import pytest
from cuda_api import Driver


@pytest.fixture
def driver(simulator):
    """The simulator's CUDA driver."""
    return Driver.simulator()
