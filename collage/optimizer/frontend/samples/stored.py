"""A made-up call for a module that has been built."""

from dataclasses import replace

import numpy as np

from collage.optimizer.frontend.samples import decoders, generate
from collage.runtime.format.archive import Contents
from collage.runtime.sizes import evaluate
from collage.runtime.spec import Arrays


def typical_call(contents: Contents, seed: int) -> Arrays | None:
    """At the sizes of the report's own latency. None if it needs real data."""
    specs = [spec for spec in contents.program.inputs if spec.name not in contents.defaults]
    if any(spec.opaque for spec in specs):
        return None
    sizes = contents.report["points"][0]["sizes"] if contents.ranges else {}
    bounds = {name: limit.size for name, limit in contents.limits.items()}
    fixed = [replace(spec, shape=evaluate(spec.dims, sizes)) for spec in specs]
    call = generate(fixed, bounds, np.random.default_rng(seed))
    for spec in contents.program.outputs:
        past = call.get(contents.state.get(spec.name, ""))
        if past is not None and past.ndim > 1 and not spec.opaque:
            rows = past.shape[-2]
            if (new := evaluate(spec.dims[-2:-1], sizes)[0] - rows) > 0:
                call = decoders.agreeing(call, rows, new, bounds)
                break
    return with_unread(contents, call)


def with_unread(contents: Contents, call: Arrays) -> Arrays:
    """A call of the first branch, with the inputs that choose it and those that it leaves."""
    call = dict(call)
    for spec in (spec for spec in contents.declared if spec.name not in call):
        choice = contents.when.get(spec.name)
        value = max(choice.values) + choice.others if choice else 0
        shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
        call[spec.name] = np.full(shape, value, spec.dtype)
    return call
