"""Turn the library's warnings into the commands' notices."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stablegd.base.errors import Notice


@contextmanager
def warnings_into(notices: list[str]) -> Iterator[None]:
    """Add each different warning about the data or the numbers to `notices`, and show none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        sentence, kind = str(warning.message), warning.category
        # Deprecations and the like are for a programmer, and say nothing about the result.
        about_result = issubclass(kind, Notice) or kind in (UserWarning, RuntimeWarning)
        if about_result and sentence not in notices:
            notices.append(sentence)
