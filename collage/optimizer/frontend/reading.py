"""`--read`: what the program reads of an output. The rest becomes zero, in the model itself.

So every path gives the same answers, and the rewrites find what nobody reads as they would in a
model that pooled its own results.
"""

import difflib
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import onnx

from collage.errors import OptionError
from collage.graph.model import Model, renamed
from collage.graph.site import Rewrite
from collage.runtime.spec import NATIVE_DTYPES
from collage.settings.reads import Read

_FIRST_OPSET = 11
_END = 2**63 - 1


def with_reads(model: Model, reads: Iterable[Read]) -> None:
    """The model's values must have their types."""
    by_output: dict[str, list[Read]] = defaultdict(list)
    for read in reads:
        _check(model, read)
        by_output[read.output].append(read)
    model.metadata = model.metadata | ({"read": list(by_output)} if by_output else {})
    for name, own in by_output.items():
        whole = model.fresh(f"{name}/whole")
        model.nodes = [renamed(node, {name: whole}) for node in model.nodes]
        model.types[whole] = model.types[name]
        node = onnx.helper.make_node("Identity", [whole], [name], model.fresh(f"{name}/read"))
        model.nodes = [*model.nodes, node]
        r = Rewrite(node, model)
        where = functools.reduce(functools.partial(r.op, "Or"), (_where(r, each) for each in own))
        for axis, part in enumerate(own[0].slices if len(own) == 1 else ()):
            if isinstance(part, int):
                whole = r.slice(whole, axis, part, part + 1 or _END)
        r.replace(r.op("Where", where, whole, r.constant(0, model.spec(name).dtype)))


def _where(r: Rewrite, read: Read) -> str:
    """True for what is read."""

    shape = r.op("Shape", r.input(0))

    def leading(truths: str, axes: int) -> str:
        """With ones for the output's further axes, whose number is not yet known."""
        ones = r.op("Cast", r.op("Equal", shape, shape), to=onnx.TensorProto.INT64)
        own = r.op("Concat", r.op("Shape", truths), r.slice(ones, 0, axes, _END), axis=0)
        return r.op("Reshape", truths, own)

    if read.mask:
        mask = r.op("Cast", read.mask, to=onnx.TensorProto.BOOL)
        return leading(mask, len(r.model.spec(read.mask).shape or ()))
    tests = [r.constant(True, "bool")]
    for axis, part in enumerate(read.slices):
        start, end = (part, part + 1 or None) if isinstance(part, int) else part
        size = r.op("Gather", shape, r.constant(axis, "int64"))
        places = r.op("Range", r.constant(0, "int64"), size, r.constant(1, "int64"))
        places = r.op("Reshape", places, r.constant([*[1] * axis, -1], "int64"))
        for bound, inside in ((start, False), (end, True)):
            if bound is not None:
                limit = r.sum(r.constant(bound, "int64"), size if bound < 0 else "")
                before = r.op("Less", places, limit)
                tests.append(leading(before if inside else r.op("Not", before), axis + 1))
    return functools.reduce(functools.partial(r.op, "And"), tests[1:] or tests)


def _check(model: Model, read: Read) -> None:
    def refuse(why: str) -> None:
        raise OptionError(f"--read {str(read)!r} {why}")

    for name, kind, known in (
        (read.output, "output", model.outputs),
        (read.mask, "input", model.inputs),
    ):
        if name and name not in known:
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.3) or known[:8]
            refuse(f"names no {kind} of the model. Did you mean {' or '.join(map(repr, near))}?")
    spec, mask = model.spec(read.output), read.mask and model.spec(read.mask)
    if model.opsets.get("", 0) < _FIRST_OPSET:
        refuse(f"needs opset {_FIRST_OPSET} or later. Export the model again, or drop the flag.")
    if spec.dtype not in NATIVE_DTYPES or not model.producer(read.output):
        refuse("is for a tensor of numbers that the model computes. Drop the flag.")
    if mask and mask.shape is None:
        refuse("needs the rank of its mask. Give that input's shape with --input-shapes.")
    if read.output in model.state:
        refuse("names a stream's state, all of which the next call reads. Drop the flag.")
    if spec.shape is None:  # until the inputs have sizes
        listed = {each["name"]: each["shape"] for each in model.metadata.get("outputs", ())}
        spec = replace(spec, shape=tuple(size or "?" for size in listed.get(read.output, ())))
    shape = spec.shape or ()
    own = (mask.shape or ()) if mask else read.slices
    if shape and len(own) > len(shape):
        refuse(f"has {len(own)} axes, and the output is {spec.describe()}. Give at most as many.")
    for part, size in zip(own, shape, strict=False):
        if isinstance(part, int) and isinstance(size, int):
            if part != size if mask else not -size <= part < size:
                refuse(f"does not fit the output, which is {spec.describe()}. Check its axes.")
