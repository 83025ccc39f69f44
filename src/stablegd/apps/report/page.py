"""A page that needs no other file, no script and no network."""

from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from stablegd.apps.report import words


def render_page(template: str, values: Mapping[str, object], **filters: Callable[..., Any]) -> str:
    """Fill in a template. All of the user's text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablegd.apps.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=words.number, count="{:,}".format, percent="{:.0%}".format, **filters
    )
    return environment.get_template(template).render(values)
