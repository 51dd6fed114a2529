"""What a schedule must not do on a GPU, though its answers would be right."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import s_tir, tirx

from collage.targets.cuda import loops

_MOST_PASSES = 64  # a sort or a scan makes one for each bit of its length
_LONGEST_WALK = 1024  # steps
_FEWEST_THREADS, _FEW_THREADS = 16, 256
_OPEN_ENDED = 1 << 20  # stands for a size that has no top
_MOST_WASTE, _TRIFLE = 16, 1 << 16  # times the work, and steps in all
_SHAREABLE = (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)


class _Block(NamedTuple):
    work: int
    """The iterations that it needs."""
    steps: int
    """How often each thread comes to it."""
    threads: int


def fault(function: Any) -> str | None:
    """Why a scheduled function is unfit for a GPU, at any size in the ranges, or None."""
    for launch, repeated in _launches(function.body, False):
        if repeated:
            return "it launches a kernel inside a loop on the host"
        for block in _blocks(launch):
            if block.steps > _LONGEST_WALK and block.work < block.steps * _FEWEST_THREADS:
                return f"a thread would take {block.steps:,} steps, while most of the GPU waits"
    return None


def is_poor(function: Any, unscheduled: Any) -> bool:
    """Whether its threads mostly stand idle, do needless work, or are few for long work."""
    needed = max((b.work for b in _blocks(unscheduled.body)), default=0)  # with no padding
    for launch, _ in _launches(function.body, False):
        blocks = list(_blocks(launch))
        work = min(max((block.work for block in blocks), default=0), needed)
        if any(b.steps * b.threads > max(work * _MOST_WASTE, _TRIFLE) for b in blocks):
            return True
        if any(b.steps > _LONGEST_WALK and work < b.steps * _FEW_THREADS for b in blocks):
            return True
    return False


def _launches(statement: Any, repeated: bool) -> Iterator[tuple[Any, bool]]:
    """Each, and whether it is in a host loop that no sort or scan would need."""
    if _is_launch(statement):
        yield statement, repeated
        return
    if isinstance(statement, tirx.For):
        # TVM's handwritten kernels bind their threads by attributes, and schedules by loops.
        scheduled = any(map(loops.axis, loops.find(statement, tirx.For)))
        passes = loops.bounds(statement.extent)[1]
        repeated |= passes > 1 if scheduled else _MOST_PASSES < passes < math.inf
    for part in _parts(statement):
        yield from _launches(part, repeated)


def _blocks(statement: Any, steps: int = 1, threads: int = 1) -> Iterator[_Block]:
    """Those that say which of their steps could run at once. Handwritten loops do not."""
    if isinstance(statement, s_tir.SBlock) and (axes := statement.iter_vars):
        if all(axis.iter_type in _SHAREABLE for axis in axes):
            yield _Block(math.prod(_top(axis.dom.extent) for axis in axes), steps, threads)
        return
    if isinstance(statement, tirx.For) and _is_launch(statement):
        threads *= _top(statement.extent)
    elif isinstance(statement, tirx.For):
        steps *= _top(statement.extent)
    for part in _parts(statement):
        yield from _blocks(part, steps, threads)


def _top(extent: Any) -> int:
    most = loops.bounds(extent)[1]
    return int(most) if most < math.inf else _OPEN_ENDED


def _is_launch(statement: Any) -> bool:
    if isinstance(statement, tirx.For):
        return loops.axis(statement).startswith(("blockIdx", "threadIdx"))
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent"


def _parts(statement: Any) -> list[Any]:
    if isinstance(statement, tirx.SeqStmt):
        return list(statement.seq)
    parts = (getattr(statement, name, None) for name in ("block", "body", "then_case", "else_case"))
    return [part for part in parts if part is not None]
