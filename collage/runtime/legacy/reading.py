"""The parts of a module's file that older formats have in another way."""

from collections.abc import Callable
from typing import Any

from collage.runtime.legacy.program import VmProgram
from collage.runtime.program import BaseProgram, Program


def version_of(program: BaseProgram) -> int | None:
    """The format that it has to be saved in, if that is not today's."""
    return 1 if isinstance(program, VmProgram) else None


def program(
    version: int, data: dict[str, Any], member: Callable[[str], bytes], **known: Any
) -> Program | VmProgram:
    if version == 1:
        return VmProgram.from_json(data, bytecode=member(data["bytecode"]), **known)
    # Each segment began where the one before it ended. The executor that it carries is not used.
    segments, listed = list(map(dict, data["segments"])), data["instructions"]
    starts = {each.pop("instructions"): number for number, each in enumerate(segments, 1)}
    listed = [each | {"starts": starts.get(at)} for at, each in enumerate(listed)]
    return Program.from_json(data | {"segments": segments, "instructions": listed}, **known)
