"""What the summary.json files share."""

import math
from typing import Any

import numpy as np

FORMAT_VERSION = 1


def plain_values(value: Any) -> Any:
    """Replace NumPy's scalars by Python's, and infinities by null."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
