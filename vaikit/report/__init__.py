"""This package writes a Report as JSON, as a terminal summary and as an HTML page."""

from vaikit.report.page import render_html
from vaikit.report.partition_json import partition_json

__all__ = ["partition_json", "render_html"]
