"""Which command wrote a file. A command replaces only its own."""

import re
from pathlib import Path

# Every release has written these. The user's own text cannot imitate one, as it is escaped.
_MARKS = {
    "stablegd fit": (
        rb": stablegd model</title>",
        rb'\n  "held_out_risk_se": ',
        rb'\A\{\n  "format_version": \d+,\n  "targets": ',
        rb"\Astep,train_risk,held_out_risk,gap(,target)?\r?\n",
        rb"\A(line|row),.*given,held_out_prediction,suspicion(,\"?probability_.*)?"
        rb"(,instability(,target)?)?\r?\n",
        rb"(?s)\APK.{28}model\.json",
    ),
    "stablegd analyse": (
        rb": stablegd report</title>",
        rb'\n  "stop_reason": ',
        rb"\Astep,train_risk,.*,safe_train_risk,",
    ),
    "stablegd predict": (
        rb"\A([^,\n]*,|\".*\",)?prediction,"
        rb"(lower,upper|\"?probability_.*,prediction_set)(,new_ground)?\r?\n",
        rb"\A([^,\n]*,|\".*\",)?.*_prediction\"?,.*_(upper|prediction_set)\"?,new_ground\n",
    ),
    "stablegd study": (rb"\Aseed,.*_measured",),
    "Run.report": (rb"<title>A training run: stablegd</title>",),
    "HeldOut.report": (rb"<title>Held-out results: stablegd</title>",),
}
_BYTES_READ = 1 << 20


def author_of(path: Path) -> str | None:
    """Return the command that wrote a file, or None if it is absent, unreadable or not ours."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            head = stream.read(_BYTES_READ)
    except OSError:
        return None
    found = (name for name, marks in _MARKS.items() if any(re.search(m, head) for m in marks))
    return next(found, None)
