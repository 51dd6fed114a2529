"""How large a piece of a batch is, where its rows are independent and so need not run together."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collage.graph import sizes
from collage.graph.rows import batched_inputs
from collage.graph.work import product_weights, total_work
from collage.optimizer.alternatives import Considered
from collage.optimizer.frontend.job import Job
from collage.optimizer.frontend.samples.stored import with_unread
from collage.optimizer.rewrites.rule import PIECES
from collage.runtime import jobs
from collage.runtime.format.archive import Contents, Pieces
from collage.runtime.spec import Arrays
from collage.settings.options import ALL, Options
from collage.workers.process import JobRunner, WorkerError

_USES, _WORK = 2048, 2e9
"""For each thread, a piece uses each weight so often, and has so much work, before any race."""
_SCALES = 1, 4, 1 / 4, 1 / 16  # of that. The first is kept unless another is `_WORTH` times as fast
_WORTH, _PATIENCE = 1.02, 1800.0


def chosen(
    contents: Contents, parts: Sequence[Job], options: Options, worker: JobRunner | None
) -> tuple[Pieces | None, Considered]:
    """`parts` are the graphs before any rewrite. It is raced if a real call is large enough."""
    modes, job = options.rewrite_modes, parts[0]
    if (mode := modes.get(PIECES, modes[ALL])) == "off":
        return None, Considered(PIECES, reason="it is off")
    if contents.target != "cpu":
        return None, Considered(PIECES, reason="a GPU takes a batch whole", matched=False)
    found = {batched_inputs(part.model) for part in parts}
    if len(found) > 1 or not (names := found.pop()):
        why = "the model has no batch of any size whose rows are independent"
        return None, Considered(PIECES, reason=why, matched=False)

    def elements(call: Arrays) -> int:
        return max(np.size(call[name]) for name in names)

    least = max(2 * _USES * product_weights(job.model), _WORK)
    usual = math.ceil(elements(job.points[0]) * least / max(sizes.at(total_work(job.model), 0), 1))
    pieces, call = Pieces(names, usual), max(job.sent, key=elements, default=None)
    scales: dict[int, float] = {}
    if call and worker and mode != "on":
        rows, most = len(call[names[0]]), max(_SCALES) * usual * contents.threads
        kept = max(min(rows, int(rows * most / max(elements(call), 1))), 1)
        call = call | {name: call[name][:kept] for name in names}
        for scale in _SCALES:
            count = min(kept, math.ceil(elements(call) / (scale * usual * contents.threads)))
            scales.setdefault(count, scale)
    if not (call and worker and len(scales) > 1):
        return pieces, Considered(PIECES, True, reason="to bound the memory of larger batches")
    limits = [math.ceil(scale * usual) for scale in scales.values()]
    given = replace(contents, pieces=pieces), with_unread(contents, call) | contents.fixed, limits
    try:
        times = worker.call(jobs.race_pieces, *given, timeout=_PATIENCE)
    except WorkerError as error:
        return None, Considered(PIECES, reason=f"in its race, the module {error}", matched=True)
    best = min(range(len(times)), key=lambda at: times[at] * (_WORTH if at else 1))
    whole = times[list(scales).index(min(scales))]
    words = f"with {math.ceil(kept / list(scales)[best])} rows of {kept} at a time"
    return Pieces(names, limits[best]), Considered(PIECES, True, whole / times[best], words, True)
