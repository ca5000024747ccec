"""Writes a Report as one page that needs no other file and no network."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from vaikit.records import Report, main_layer
from vaikit.report import figures, verdict
from vaikit.report.page import advice, charts
from vaikit.report.page.facts import Facts
from vaikit.report.page.map_data import MapData
from vaikit.runtime import printable

# dist/dagre.min.js of the npm package @dagrejs/dagre, unchanged. It includes @dagrejs/graphlib, under the same licence.
_DAGRE = "dagre-3.1.5.min.js"
_SCRIPTS = ("dom.js", "layout.js", "camera.js", "map.js", "details.js", "search.js", "page.js")
_STYLES = ("page.css", "map.css")
_CODE = re.compile(
    r"`((?:vaikit|python3|predict|--)[^`]*)`"
    r"|(?<![\w-])(--effort high|--[a-z]+ (?:'[^']*'|\"'\")+|--cpu \S+(?=\.$)|--[a-z][a-z-]*[a-z](?: \S+=\S*\w)?)"
)


def render_html(report: Report) -> str:
    """The same report always gives the same bytes."""
    facts = Facts(report)
    scripts = (_dagre(), '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS)))
    return _template().render(
        report=report,
        facts=facts,
        map=MapData(facts),
        style=Markup("\n".join(map(_asset, _STYLES))),
        scripts=[Markup(script) for script in scripts],
        script_hashes=" ".join(map(_hash_source, scripts)),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _dagre() -> str:
    """Returns the library's code, with its licence in place of its references to other files."""
    code = _asset(_DAGRE).partition("/*! For license information")[0]
    return f"/* {_DAGRE}\n\n{_asset('dagre-LICENSE.txt')}*/\n{code}"


def _hash_source(script: str) -> str:
    """Returns a script's hash for the page's content security policy, under which no other script can run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _shown(value: object) -> object:
    """All text passes here before it is escaped, so that control characters in names are spelled out."""
    is_plain = not isinstance(value, str) or isinstance(value, Markup) or value.isprintable()
    return value if is_plain else printable(value)


def _prose(text: str) -> Markup:
    """Flags, and commands between backticks, are set as code."""
    pieces = enumerate(_CODE.split(printable(text)))
    return Markup().join(Markup("<code>%s</code>") % piece if index % 3 else piece for index, piece in pieces if piece)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        bytes=figures.byte_size,
        compact=figures.compact,
        counted=figures.count,
        decibels=figures.decibels,
        duration=figures.duration,
        fine_share=figures.fine_share,
        prose=_prose,
        sentence=lambda text: text[0].upper() + text[1:],
        shape=figures.shape_text,
        share=figures.describe_share,
        some=figures.some,
    )
    environment.globals.update(advice=advice, charts=charts, main_layer=main_layer, verdict=verdict)
    return environment.get_template("report.html")
