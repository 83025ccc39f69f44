"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode

import jinja2
from matplotlib.figure import Figure

from stablegd.apps.analyse.experiment import Analysis, measured
from stablegd.apps.report import figures, words
from stablegd.apps.report.drawing import as_svg


def report_html(analysis: Analysis) -> str:
    """Render the page of an analysis."""
    return render(
        "report.html",
        analysis=analysis,
        findings=words.findings(analysis),
        held_out=words.held_out_phrase(analysis),
        audit=words.audit_sentence(analysis),
        safe_neighbours=len(measured(analysis.safe.run.held_out_predictions)),
        has_oracle=any(b.quantity == "oracle" and b.applies for b in analysis.safe.bounds),
        figures=figures,
    )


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
        verdict=words.verdict,
        count="{:,}".format,
        percent="{:.0%}".format,
        image=_data_address,
    )
    return environment.get_template(template).render(**values)


def _data_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(as_svg(figure)).decode()
