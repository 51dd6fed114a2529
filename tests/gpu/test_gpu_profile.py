"""The profile over the stand-ins, where work waits in a queue as it does on a GPU."""

import time

import pytest

pytest.importorskip("onnxruntime")

import collage
from collage.runtime import externals
from collage.tools.benchmark import benchmark
from scripts.gpu.cases import Sketch

pytestmark = pytest.mark.standins

_BUSY_SECONDS = 0.05


@pytest.mark.slow
def test_the_profile_is_of_the_devices_work_and_not_of_the_launches(tmp_path):
    import standin

    s = Sketch()
    x = s.op("Tanh", s.x(2, 4, 9, 10), name="before")
    s.op("Exp", s.op("MaxPool", x, kernel_shape=[3, 2], name="pool"), name="after")
    pin = {"*": "tvm", "pool": "cudnn"}
    module = collage.optimize(s.model(), backends=["cudnn"], pin=pin, search="op")
    module.save(tmp_path / "m.collage")
    load, launches, runs = externals.load, [], []

    def busy_load(external, weights, device):
        call = load(external, weights, device)

        def busy(*arguments):  # returns at once, and keeps the device busy later
            launches.append(1)
            standin.enqueue(device.stream, lambda: runs.append(time.sleep(_BUSY_SECONDS)))
            call(*arguments)

        return externals.OneAtATime(busy, device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(externals, "load", busy_load)
        profile = benchmark(tmp_path / "m.collage", None, None, None, 1, profile=True)["profile"]
    slow = [step["nodes"] for step in profile["steps"] if step["ms"] > 500 * _BUSY_SECONDS]
    assert slow == [["pool"]]
    assert len(launches) == 6 < len(runs)  # a warm-up and a capture: module, whole and step
