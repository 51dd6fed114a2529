"""The text of `--read`: an output's name and then, in brackets, a mask's name or a slice."""

import re
from dataclasses import dataclass

from collage.settings.values import WrongValueError

Part = int | tuple[int | None, int | None]
"""An index, or where a slice starts and ends."""

_WHOLE = re.compile(r"(.+)\[([^\[\]]+)\]")
_PART = re.compile(r"(-?\d+)|(-?\d+)?:(-?\d+)?")
_EXPECTED = "an output and what is read of it, such as 'hidden[attention_mask]' or 'logits[:, -1]'"


@dataclass(frozen=True)
class Read:
    output: str
    mask: str = ""
    slices: tuple[Part, ...] = ()

    @classmethod
    def parse(cls, text: object) -> "Read":
        if not isinstance(text, str) or not (found := _WHOLE.fullmatch(text.strip())):
            raise WrongValueError(text, _EXPECTED)
        output, inside = (part.strip() for part in found.groups())
        if re.search(r"[^-\d\s:,.]", inside) and "," not in inside:
            return cls(output, inside)
        slices: list[Part] = []
        for part in map(_PART.fullmatch, "".join(inside.split()).split(",")):
            if not part:
                raise WrongValueError(text, _EXPECTED)
            start, end = (None if each is None else int(each) for each in part.groups()[1:])
            slices.append(int(part[1]) if part[1] else (start, end))
        return cls(output, slices=tuple(slices))

    def __str__(self) -> str:
        def spelled(part: Part) -> str:
            ends = [part] if isinstance(part, int) else part
            return ":".join("" if each is None else str(each) for each in ends)

        return f"{self.output}[{self.mask or ', '.join(map(spelled, self.slices))}]"
