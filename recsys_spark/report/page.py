from typing import Any

from jinja2 import Environment, PackageLoader

from recsys_spark import __version__
from recsys_spark.evaluation.backtest import POLICY_TITLES
from recsys_spark.report import charts, lists, quality


def render_page(sections: dict[str, Any]) -> str:
    """Render the report as HTML. Every value is escaped, so captions and ids cannot be markup."""
    loader = PackageLoader("recsys_spark.report")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_number"] = lambda value, spec=",": (
        "–" if value is None else format(value, spec)
    )
    environment.globals |= {
        "layout": charts,
        "policy_titles": POLICY_TITLES,
        "combine_findings": quality.combine_findings,
    }
    return environment.get_template("page.html").render(
        sections, version=__version__, top_k=lists.TOP_K
    )
