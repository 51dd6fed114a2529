"""Reading a placement's groups back from a report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from collage.errors import OptionError
from collage.optimizer.placement.replay import FIX
from collage.optimizer.report.data import FORMAT


def read_groups(source: Path | Mapping[str, Any], when: str = "") -> list[dict[str, Any]]:
    """`when` names one of the ways that a model's branches can go."""
    try:
        report = json.loads(source.read_bytes()) if isinstance(source, Path) else source
        others = report["branches"] if when and "branches" in report else ()
        report = next((each for each in others if each["when"] == when), report)
        version, groups = int(report["format"]), [dict(group) for group in report["groups"]]
        for group in groups:
            group.update(
                backend=str(group["backend"]).lower(), nodes=list(map(str, group["nodes"]))
            )
    except OSError as error:
        raise OptionError(f"Cannot read --placement {source}: {error.strerror}. {FIX}") from None
    except (LookupError, TypeError, ValueError):
        raise OptionError("--placement is not a report. Write one with --report R.json.") from None
    if version > FORMAT:
        raise OptionError(
            f"--placement has format {version}, newer than {FORMAT}. Upgrade Collage."
        )
    return groups
