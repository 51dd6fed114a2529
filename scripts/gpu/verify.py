"""The check's jobs on the GPU. One that raises ends its worker, and with it any sticky error."""

import importlib.util
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import collage
from collage.backends.registry import UNTUNED
from collage.errors import CollageError, UnavailableError, first_line
from collage.runtime.compare import Tolerance, compare
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.plans import NO_PLAN, Description
from collage.runtime.spec import Arrays

from .results import DECLINED, FAILED, OK

Samples = Sequence[tuple[Arrays, Arrays]]
"""Inputs, and the reference's outputs for them."""

_FAULTS = ("planning ", "its backend failed on it", "crashed", "hung", "failed to")
_GUARDED = ("given NaN", "given infinities")


class Wrong(Exception):
    """What a check has found."""


@dataclass(frozen=True)
class Saved:
    """A module that is built and waits to be checked."""

    label: str
    path: Path
    samples: Samples
    rtol: float
    graphs: list[Description]


@dataclass(frozen=True)
class NarrowEdges:
    """The case of TensorRT regions that pass 16-bit values to each other."""

    precision: str
    batches: str = ""
    tensorrt = required = True

    @property
    def name(self) -> str:
        return f"{'ranged ' * bool(self.batches)}tensorrt with {self.precision} edges"


def check(path: Path, samples: Samples, rtol: float) -> tuple[str, str]:
    """Run a saved module until it replays, with the right answers. Gives a status and details."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            status, details = _check(collage.load(path), samples, rtol)
    except UnavailableError as error:
        return FAILED, str(error)
    except CollageError as error:
        if NO_PLAN not in str(error):
            raise
        return DECLINED, first_line(error)
    return status, "; ".join([details, *(str(w.message) for w in caught if status == FAILED)])


def _check(module: collage.Module, samples: Samples, rtol: float) -> tuple[str, str]:
    run, worst, on_gpu = _runner(module), 0.0, module.target == "cuda"
    # Each replay must see its own inputs. Where sizes vary, the third round is the first of them.
    for turn in range(3):
        for inputs, expected in samples:
            if (verdict := compare(run(inputs), expected, Tolerance(rtol))).fault:
                return FAILED, verdict.fault
            if module.stats["fallback_calls"]:
                return FAILED, "a call within its ranges went to an engine"
            if module.stats["guarded_calls"]:
                return FAILED, "an ordinary call failed a guard"
            if on_gpu and turn == 2 and not module.instance().captured:
                return FAILED, "it does not replay as a CUDA graph"
            worst = max(worst, *verdict.errors.values())
    return OK, f"error {worst:.1e}, {module.instance().time(False) * 1e6:.1f} us"


def _runner(module: collage.Module) -> Callable[[Arrays], Arrays]:
    contents = module.contents
    if contents.graph:
        return module.run
    # One candidate alone has no graph for an engine to run, so its own error must come out.
    ranges, instance = contents.ranges.items(), module.instance()
    return lambda call: instance.run(call, {n: call[at.input].shape[at.axis] for n, at in ranges})


def check_against(path: Path, model: str, dims: list[str], rtol: float) -> tuple[str, str]:
    """`check`, on inputs that the optimizer never saw, against ONNX Runtime on the model itself."""
    from collage.optimizer import workloads
    from collage.optimizer.frontend.job import prepare
    from collage.runtime.externals import onnxruntime
    from collage.settings.options import Options

    source: Any = model
    if model.startswith(workloads.PREFIX):
        source = workloads.build(model.removeprefix(workloads.PREFIX)).SerializeToString()
    calls = prepare(model, Options.parse(dims=dims, seed=1)).samples
    expected = onnxruntime.answers(source, calls)
    return check(path, list(zip(calls, expected, strict=True)), rtol)


def check_nan(path: Path) -> tuple[str, str]:
    """Whether each output of a call of NaNs is NaN, and whether it would be with no guard."""
    module = collage.load(path)
    call = {spec.name: np.full(spec.dims, np.nan, spec.dtype) for spec in module.inputs}

    def losing() -> str:
        return ", ".join(name for name, y in module.run(call).items() if not np.isnan(y).all())

    if lost := losing():
        return FAILED, f"a NaN is lost in {lost}"
    if not module.stats["guarded_calls"]:
        return OK, "every NaN is kept, with no guard"
    with mock.patch.object(CudaDevice, "check_flags"):
        return OK, f"every NaN is kept behind a guard; lost without it: {losing() or 'none'}"


def faults(report: dict[str, Any]) -> list[tuple[str, str]]:
    """The rejections in a report that are not a backend's refusal, each with what it rejected.

    A row with a variant was built and run, so only a size with no plan can excuse it, or a
    library's loss of a NaN or an infinity, which only keeps it off the plain path.
    """
    return [
        (f"{row['backend']} {row['pattern']} {row['nodes'][0]}", row["reason"])
        for row in report["rejected"]
        if NO_PLAN not in row["reason"] and ("variant" in row or row["reason"].startswith(_FAULTS))
        if row["backend"] == UNTUNED or not row["reason"].endswith(_GUARDED)
    ]


def groups(report: dict[str, Any]) -> str:
    counts = Counter(group["backend"] for group in report["groups"])
    return ", ".join(f"{count} {backend}" for backend, count in counts.items())


def without_pytorch() -> str | None:
    """Why PyTorch cannot use the GPU, if it cannot."""
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch has no CUDA"
