"""Reading a placement back from a report."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collage.errors import OptionError
from collage.optimizer.placement.replay import FIX
from collage.optimizer.report.data import FORMAT
from collage.optimizer.rewrites.rule import PIECES


@dataclass(frozen=True)
class Replay:
    groups: list[dict[str, Any]]
    rewrites: list[str]
    otherwise: list[dict[str, Any]] | None
    """The groups for calls that fail a guard, if those have a placement in the report."""


def when_guarded(when: str) -> str:
    return ", ".join(filter(None, [when, "calls that fail a guard"]))


def read_placement(source: Path | Mapping[str, Any], when: str = "") -> Replay:
    """`when` names one of the ways that a model's branches can go."""

    def groups(report: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            dict(own, backend=str(own["backend"]).lower(), nodes=list(map(str, own["nodes"])))
            for own in report["groups"]
        ]

    try:
        report = json.loads(source.read_bytes()) if isinstance(source, Path) else source
        others = {each["when"]: each for each in dict(report).get("branches", ())}
        report, plain = others.get(when, report), others.get(when_guarded(when))
        used = [str(each["name"]) for each in report.get("rewrites", ()) if each["used"]]
        used = [name for name in used if name != PIECES]  # which is chosen afresh
        version, replay = (
            int(report["format"]),
            Replay(groups(report), used, plain and groups(plain)),
        )
    except OSError as error:
        raise OptionError(f"Cannot read --placement {source}: {error.strerror}. {FIX}") from None
    except (LookupError, TypeError, ValueError):
        raise OptionError("--placement is not a report. Write one with --report R.json.") from None
    if version > FORMAT:
        raise OptionError(
            f"--placement has format {version}, newer than {FORMAT}. Upgrade Collage."
        )
    return replay
