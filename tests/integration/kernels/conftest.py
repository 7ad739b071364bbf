import pytest

from foreknow.kernels.jit.compiler import get_instruction_sets


@pytest.fixture(params=get_instruction_sets(), ids=lambda instruction_set: instruction_set.name)
def instruction_set(request):
    """Each instruction set that this CPU can run."""
    return request.param
