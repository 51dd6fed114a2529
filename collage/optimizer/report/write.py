"""Writing a report."""

import json
from pathlib import Path
from typing import Any

from collage.runtime.files import replacing


def write(report: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """The report as JSON gives it back, having written it if there is a path."""
    text = json.dumps(report, indent=1) + "\n"
    if path is not None:
        with replacing(path) as file:
            file.write(text.encode())
    return dict(json.loads(text))
