"""What `--read` would gain, where the user's calls are padded and an output has every position."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from collage.errors import OptionError
from collage.optimizer.built import Built
from collage.optimizer.frontend import reading
from collage.optimizer.frontend.job import rewritten
from collage.optimizer.rewrites.clean import clean
from collage.optimizer.rewrites.packing import Packing
from collage.settings.options import Options
from collage.settings.reads import Read

_WORTH_SAYING = 1.1


def could_read(best: Built, options: Options) -> dict[str, Any] | None:
    """The flag's values, and their speed-up on the most typical call, by the measured costs."""
    plain = best.otherwise or best
    job, spec = plain.job, plain.job.model.spec
    for mask in job.model.inputs if job.real and not (options.read or job.model.state) else ():
        values, shape = job.points[0][mask], spec(mask).shape or ()
        if len(shape) != 2 or not np.isin(values, (0, 1)).all() or not np.any(values, 1).all():
            continue
        reads = [Read(n, mask) for n in job.model.outputs if (spec(n).shape or ())[:2] == shape]
        if not reads or np.mean(values) * _WORTH_SAYING > 1:
            continue
        with contextlib.suppress(NotImplementedError, OptionError):
            reading.with_reads(model := job.model.copy(), reads)
            clean(model, symbolic=True)
            packed = rewritten(replace(job, model=model), Packing, options).model
            speedup = best.ms[0] / (plain.ms[0] * (1 - plain.saved_shares(packed)[0]))
            if speedup >= _WORTH_SAYING:
                return {"read": list(map(str, reads)), "speedup": speedup}
    return None
