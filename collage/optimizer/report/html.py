"""The report as one page that works offline. It is drawn in the browser, from the report alone."""

import base64
import hashlib
import json
from html import escape
from importlib import resources
from string import Template
from typing import Any

from collage.errors import ModuleFileError
from collage.optimizer.report import verdict
from collage.optimizer.report.terminal import printable
from collage.runtime.format.archive import Contents

_SCRIPTS = (
    *("dom", "model", "reasons"),
    *("layers", "align", "layout"),
    *("camera", "view"),
    *("charts", "precision", "races", "sizes", "rewrites", "tree"),
    *("header", "overview", "details", "main"),
)


def page(contents: Contents, title: str) -> str:
    if "graph" not in contents.report:
        raise ModuleFileError("The module's report has no graph to draw. Optimize the model again.")
    style = _read("page.css")
    script = '"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # JSON has no infinity. With no "<" in the data, nothing in it can end its element.
    report = json.loads(json.dumps(contents.report), parse_constant=lambda _: None)
    _add_verdicts(report)
    return Template(_read("page.html")).substitute(
        title=escape(printable(title)),
        verdict=escape(printable(verdict.line(contents.report))),
        outcome=_outcome(contents.report),
        engines=escape(json.dumps(verdict.ENGINES)),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
    )


def frame(contents: Contents, title: str) -> str:
    """The page for a notebook, in a frame that can reach nothing outside itself."""
    return (
        f'<iframe title="{escape(printable(title))}" sandbox="allow-scripts" '
        f'style="width:100%;height:680px;border:1px solid #8884;box-sizing:border-box" '
        f'srcdoc="{escape(page(contents, title))}"></iframe>'
    )


def _add_verdicts(whole: dict[str, Any]) -> None:
    """Gives each race its `line` and `outcome`, and each branch its part of the user's calls."""
    parts = (whole.get("speedup") or {}).get("parts", ())
    for branch in (whole, *whole.get("branches", ())):
        races = _races(branch)
        when = branch.get("when")
        if own := [part for part in parts if f"{part['when']}, ".startswith(f"{when}, ")]:
            branch["traffic"] = verdict.combined(own)
            races.append(branch["traffic"])
        known = {key: branch[key] for key in ("environment", "budget") if key in branch}
        for race in races:
            alone = known | {"speedup": race}
            race |= {"line": verdict.line(alone), "outcome": _outcome(alone)}


def _races(report: verdict.Report) -> list[dict[str, Any]]:
    """Against the engines: the verdict's own race, and that of each size or kind of call."""
    found = [each["speedup"] for each in (report, *report.get("points", ())) if each.get("speedup")]
    return found + [part for race in found for part in race.get("parts", ())]


def _outcome(report: verdict.Report) -> str:
    """What colours a verdict. It is "mixed" if its races disagree, unless the mean call loses."""
    if not (found := report.get("speedup")):
        return "unraced"
    own, *others = map(verdict.outcome, _races(report))
    return own if {*others} <= {own} or (own == "loss" and "calls" in found) else "mixed"


def _read(name: str) -> str:
    return resources.files("collage.optimizer.report").joinpath("page", name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
