import random
import signal

import numpy as np
import pytest
import torch


def seed_global_generators():
    """A layer's first weights, for one, come from these. No test may pass or fail by luck."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)


def pytest_collectstart():
    seed_global_generators()


def pytest_runtest_setup():
    seed_global_generators()


@pytest.fixture
def ctrl_c():
    """Let SIGINT raise KeyboardInterrupt. A shell starts a background job with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
