import pytest
import torch


@pytest.fixture
def float64():
    """torch's NAdam keeps a running product in the default dtype, whatever that of its parameters."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
