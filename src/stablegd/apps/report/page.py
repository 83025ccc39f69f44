"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode

import jinja2
from matplotlib.figure import Figure

from stablegd.apps.report import words
from stablegd.apps.report.drawing import as_svg


def render(template: str, **values: object) -> str:
    """Fill in a template. All of the user's text is escaped, and none of it enters a figure."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablegd.apps.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=words.number,
        count="{:,}".format,
        percent="{:.0%}".format,
        image=_data_address,
    )
    return environment.get_template(template).render(**values)


def _data_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(as_svg(figure)).decode()
