"""How well each class is found, and what a threshold on the rarest one's probability would do."""

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from stablegd.base.arrays import Floats, Indices

_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9)
# Added for a class whose share is below the second number
_LOW_THRESHOLDS = {0.001: 0.005, 0.005: 0.02, 0.01: 0.05, 0.02: 0.1}


def with_threshold(probabilities: Floats, rare: int, threshold: float) -> Indices:
    """Choose the class `rare` where it reaches the threshold, and else the likeliest other one."""
    others = np.where(np.arange(probabilities.shape[1]) == rare, -1, probabilities)
    return np.where(probabilities[:, rare] >= threshold, rare, others.argmax(axis=1))


def by_class(probabilities: Floats, given: Indices) -> pd.DataFrame:
    """Score each class against the rest. What the rows cannot tell, such as 0 of 0, is NaN."""
    predicted, lines = probabilities.argmax(axis=1), []
    for place, chances in enumerate(probabilities.T):
        member, chosen = given == place, predicted == place
        found, mixed = int((member & chosen).sum()), 0 < member.sum() < len(member)
        lines.append(
            {
                "rows": int(member.sum()),
                "found": found,
                "recall": _share(found, member.sum()),
                "precision": _share(found, chosen.sum()),
                "auc": roc_auc_score(member, chances) if mixed else np.nan,
                "average_precision": average_precision_score(member, chances) if mixed else np.nan,
            }
        )
    return pd.DataFrame(lines)


def threshold_table(probabilities: Floats, given: Indices, rare: int) -> pd.DataFrame:
    """Count what each of a few thresholds finds of the class `rare`, and what it takes for it."""
    member, lines = given == rare, []
    low = [threshold for threshold, share in _LOW_THRESHOLDS.items() if member.mean() < share]
    for threshold in (*low, *_THRESHOLDS):
        chosen = with_threshold(probabilities, rare, threshold) == rare
        found = int((chosen & member).sum())
        lines.append(
            {
                "threshold": threshold,
                "found": found,
                "missed": int(member.sum()) - found,
                "false_alarms": int(chosen.sum()) - found,
                "recall": _share(found, member.sum()),
                "precision": _share(found, chosen.sum()),
            }
        )
    return pd.DataFrame(lines)


def _share(part: int, whole: int) -> float:
    return float(part / whole) if whole else np.nan
