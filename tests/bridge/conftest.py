import pytest
from bridged import OPTIONS, Client, model

import collage
from collage.tools.cli import main


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A folder with a model, its module in `modules`, and that in `bundle`."""
    folder = tmp_path_factory.mktemp("bridge")
    (folder / "rows.onnx").write_bytes(model().SerializeToString())
    (folder / "modules").mkdir()
    collage.optimize(folder / "rows.onnx", **OPTIONS).save(folder / "modules/rows.collage")
    bundling = ["bundle", str(folder / "modules"), "--onnxruntime", "-o", str(folder / "bundle")]
    assert main(bundling) == 0
    return folder


@pytest.fixture(scope="session")
def client(made):
    return Client(made)
