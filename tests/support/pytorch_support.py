"""What the tests of `torch.compile` share. Importing this skips them without PyTorch."""

import contextlib
import warnings

import pytest

import collage
from collage.api.optimize import optimize

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")
QUICK = {"backends": "onnxruntime", "search": "op", "threads": 1}


class Compiler:
    """`torch.compile` with its own cache. `built` has the modules that were optimized."""

    def __init__(self, folder):
        self.folder, self.built = folder, []

    def __call__(self, model, **more):
        options = QUICK | {"cache_dir": self.folder} | more
        return torch.compile(model, backend="collage", options=options)

    def optimize(self, *arguments, **keywords):
        self.built.append(optimize(*arguments, **keywords))
        return self.built[-1]

    @property
    def calls(self):
        """How many each module has served. One of them is its check."""
        return [module.stats["calls"] for module in self.built]


@pytest.fixture(name="compiled")
def compiler(monkeypatch, tmp_path):
    """Running in PyTorch is a failure, unless `stays` expects it."""
    made = Compiler(tmp_path)
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(collage, "optimize", made.optimize, raising=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Part of the model")
        yield made


@contextlib.contextmanager
def stays(reason):
    """Expects exactly one warning that something runs in PyTorch, for this reason."""
    with pytest.warns(UserWarning, match=f"runs in PyTorch.*{reason}") as caught:
        yield
    assert sum("runs in PyTorch" in str(warning.message) for warning in caught) == 1


def same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_stride=True)
