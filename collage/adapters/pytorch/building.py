"""A part's module: from the cache on disk, or else optimized, compared with PyTorch, and saved."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import collage
from collage.adapters.pytorch import cache_key, exporting, forks
from collage.adapters.pytorch.behaviour import Unplaceable
from collage.api.module import Module
from collage.cache import default_folder
from collage.errors import CheckError, InputError, ModelError, UsageError, first_line
from collage.runtime import host
from collage.runtime.compare import Tolerance, compare
from collage.settings.options import Options

FOLDER = "torch-v1"
_IN_USE: weakref.WeakValueDictionary[Path, Module] = weakref.WeakValueDictionary()
"""Dynamo makes a new graph once it has seen sizes vary, which can share the old one's modules."""


def module(
    graph: Any, tensors: Sequence[Any], fixed: Mapping[int, Any], keywords: Mapping[str, Any]
) -> Module:
    """`fixed` has the contents of those tensors that are built in, by position."""
    if forks.interrupted():
        raise Unplaceable("this process was forked while another thread was optimizing")
    made = [node.meta.get("val") for node in graph.graph.nodes]
    devices = {value.device for value in (*tensors, *made) if isinstance(value, torch.Tensor)}
    if len(devices) > 1 or (device := devices.pop()).index:
        raise Unplaceable("its tensors are not all on the CPU, or all on the first GPU")
    threads = min(torch.get_num_threads(), host.cores())
    keywords = {"target": device.type, "threads": threads, **keywords}
    options = Options.parse(**{key: keywords[key] for key in keywords.keys() - {"progress"}})
    with forks.TRACING:  # it may import plug-ins, and a fork must not cut an import short
        key, lasting = cache_key.of(graph, tensors, fixed, options)
    path = (options.cache_dir or default_folder()) / FOLDER / f"{key}.collage"
    if (built := _IN_USE.get(path)) is None and lasting:
        with contextlib.suppress(UsageError):  # it is missing or damaged, and is made anew
            built = collage.load(path, options.threads)
    if built is None:
        with forks.optimizing():
            built = _optimize(graph, tensors, fixed, keywords)
        with contextlib.suppress(OSError, UsageError):  # a full cache costs only time
            if lasting:
                path.parent.mkdir(parents=True, exist_ok=True)
                built.save(path)
    _IN_USE[path] = built
    return built


def call(module: Module, tensors: Sequence[Any]) -> list[Any]:
    specs = module.contents.program.inputs
    feed = {spec.name: tensors[_position(spec.name)].detach() for spec in specs}
    # In the order of PyTorch's own stream, so that the host goes on as it does in eager mode.
    stream = torch.cuda.current_stream(0) if module.target == "cuda" else None
    results = module.run(feed, cuda_stream=stream)
    return [torch.from_dlpack(result) for result in results.values()]


def _position(name: str) -> int:
    return int(name.removeprefix("input"))


def _optimize(
    graph: Any, tensors: Sequence[Any], fixed: Mapping[int, Any], keywords: Mapping[str, Any]
) -> Module:
    from collage.optimizer.frontend.load import describe, load

    with torch.no_grad():  # first, so that a wrong call raises PyTorch's own error
        results = graph(*tensors)
    wanted = [_array(r) for r in (results if isinstance(results, list | tuple) else [results])]
    try:
        model = load(exporting.to_onnx(graph, tensors))
    except Exception as error:
        raise Unplaceable(f"it has no ONNX form ({first_line(error.__cause__ or error)})") from None
    arrays = {name: _array(tensors[_position(name)]) for name in model.inputs}
    model.constants |= {name: array for name, array in arrays.items() if _position(name) in fixed}
    model.inputs = [name for name in model.inputs if name not in model.constants]
    model.metadata = describe(model)
    try:
        call_data = {name: arrays[name] for name in model.inputs}
        built: Module = collage.optimize(model, inputs=call_data, **keywords)
        got = [_array(result) for result in call(built, tensors)]
    except (CheckError, InputError, ModelError) as error:
        raise Unplaceable(str(error).rstrip(".")) from None
    allowed = Tolerance(built.report["tolerance"]["rtol"], built.report["tolerance"]["atol"])
    ours, theirs = ({f"output {n}": a for n, a in enumerate(side)} for side in (got, wanted))
    whole = ours.keys() == theirs.keys()
    if fault := compare(ours, theirs, allowed).fault if whole else "some are missing":
        raise Unplaceable(f"its ONNX form does not give PyTorch's answers ({fault})")
    return built


def _array(tensor: Any) -> np.ndarray:
    """A copy. `tensor.numpy()` would leave the storage open to writes that PyTorch cannot see."""
    return np.from_dlpack(tensor.detach().to("cpu", copy=True).contiguous())
