"""Turn the library's warnings into the commands' notices."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stablegd.base.errors import Notice


@contextmanager
def warnings_into(notices: list[Notice]) -> Iterator[None]:
    """Add each different warning about the data or the numbers to `notices`, and show none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        notice = warning.message
        if warning.category in (UserWarning, RuntimeWarning):
            notice = Notice(str(notice))
        # Deprecations and the like are for a programmer, and say nothing about the result.
        if isinstance(notice, Notice) and str(notice) not in map(str, notices):
            notices.append(notice)
