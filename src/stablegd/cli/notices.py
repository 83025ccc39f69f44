"""Turn the library's warnings into the commands' notices."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def warnings_into(notices: list[str]) -> Iterator[None]:
    """Add each different warning about the data or the numbers to `notices`, and show none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        sentence = str(warning.message)
        # Deprecations and the like are for a programmer, and say nothing about the result.
        if warning.category in (UserWarning, RuntimeWarning) and sentence not in notices:
            notices.append(sentence)
