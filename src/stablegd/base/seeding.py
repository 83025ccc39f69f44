"""The global random generators, which users' training code draws from."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and afterwards put them back."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count() * torch.cuda.is_initialized())
            stack.enter_context(torch.random.fork_rng(devices))
            torch.manual_seed(seed)
        yield


def with_random_state(estimator: Any, seed: int) -> Any:
    """Set each `random_state` of a scikit-learn estimator that is None, in place."""
    parameters = estimator.get_params().items()
    unseeded = [k for k, v in parameters if k.endswith("random_state") and v is None]
    estimator.set_params(**dict.fromkeys(unseeded, seed))
    return estimator
