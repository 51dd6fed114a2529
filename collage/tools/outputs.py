"""Keeping a command from writing over what it reads."""

import os
from pathlib import Path

from collage.errors import OptionError
from collage.runtime.files import check_writable


def check_output(output: Path, *others: object) -> None:
    check_writable(output)
    for other in others:
        if isinstance(other, str | os.PathLike):
            if Path(other).expanduser().resolve() == output.resolve():
                raise OptionError(f"Writing {output} would overwrite {other}. Choose another name.")
