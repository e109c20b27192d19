"""Fills the HTML templates. Everything is escaped, so users' text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from headwalk.results.summary import format_number


@cache
def _environment() -> Environment:
    loader = PackageLoader("headwalk.results.views", "assets")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = format_number
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
