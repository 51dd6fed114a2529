"""The profile over the stand-ins, where work waits in a queue as it does on a GPU."""

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import busy_steps

import collage
from scripts.gpu.cases import Sketch

pytestmark = pytest.mark.standins


@pytest.mark.slow
def test_the_profile_is_of_the_devices_work_and_not_of_the_launches(tmp_path):
    s = Sketch()
    x = s.op("Tanh", s.x(2, 4, 9, 10), name="before")
    s.op("Exp", s.op("MaxPool", x, kernel_shape=[3, 2], name="pool"), name="after")
    pin = {"*": "tvm", "pool": "cudnn"}
    module = collage.optimize(s.model(), backends=["cudnn"], pin=pin, search="op")
    module.save(tmp_path / "m.collage")
    busy, launches, runs = busy_steps(tmp_path / "m.collage")
    assert [step["nodes"] for step in busy] == [["pool"]]
    assert launches == 6 < runs  # a warm-up and a capture: module, whole and step
