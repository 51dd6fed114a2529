"""What the GPU tests share."""

import functools
import gc
import subprocess
import sys
import time
import traceback
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from collage.runtime import externals
from collage.runtime.compare import Tolerance, compare
from collage.runtime.cuda.memory import Memory
from collage.runtime.module import RuntimeModule
from collage.tools.benchmark import benchmark


def call(test, arguments):
    """Run a test in the stand-ins' process. Gives its traceback if it fails."""
    try:
        test(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None


def worst_error(built, module=None):
    """The largest relative error on any sample, which must be within the tolerance."""
    module, errors = module or RuntimeModule(built.contents), []
    for inputs, expected in built.samples * (3 if built.contents.ranges else 1):  # to replay too
        verdict = compare(module.run(inputs), expected, Tolerance(built.rtol))
        assert verdict.fault is None, f"{built.label}: {verdict.fault}"
        errors += verdict.errors.values()
    assert not module.stats["fallback_calls"]
    return max(errors)


def collect():
    """A dropped module's finalizer holds its contexts, so they may go only in a second pass."""
    gc.collect()
    gc.collect()


def counts(*names):
    import standin

    return np.array([standin.count(name) for name in names])


def busy_steps(path, seconds=0.05):
    """Profile a module while each call of a library keeps the device busy for `seconds`.

    Gives the steps that show that time, how many such calls were launched, and how many ran.
    """
    import standin

    load, launches, runs = externals.load, [], []

    def busy_load(external, weights, device):
        loaded = load(external, weights, device)

        def busy(call, *arguments):  # returns at once, and keeps the device busy later
            launches.append(1)
            standin.enqueue(device.stream, lambda: runs.append(time.sleep(seconds)))
            call(*arguments)

        return SimpleNamespace(bind=lambda context: functools.partial(busy, loaded.bind(context)))

    with mock.patch.object(externals, "load", busy_load):
        steps = benchmark(path, None, None, None, 1, profile=True)["profile"]["steps"]
    return [step for step in steps if step["ms"] > 500 * seconds], len(launches), len(runs)


class Foreign:
    """Another framework's array on the GPU, whose owner insists on being told the stream."""

    def __init__(self, array, ordinal=0):
        self.memory, self.ordinal = Memory(), ordinal
        address = self.memory.upload(array)  # still in its queue
        self.tensor = self.memory.tensor(address, array.shape, array.dtype.name)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream):
        assert stream > 2
        self.memory.wait()
        return self.tensor.__dlpack__()


def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def largest_first(shop, backends):
    """A placement with no measuring: each backend in turn takes the largest groups left."""
    left, chosen = set(range(len(shop.graph.nodes))), []
    for offers in map(shop.catalog.offers.get, backends):
        while matches := offers.cover(left):
            for match in sorted(matches, key=lambda m: -len(m.group.indices)):
                if match.group.members <= left:
                    chosen.append(offers.candidates(match)[0])
                    left -= match.group.members
    return sorted(chosen, key=lambda candidate: candidate.group.indices[-1])


def python(*arguments, **settings):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **settings)
