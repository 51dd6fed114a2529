"""A module that `torch.compile` has stored is reused only for the same computation."""

import importlib.metadata
import shutil

from places import RELEASED
from pytorch_support import compiler, same, torch  # noqa: F401 - `compiler` is a fixture

import collage
from collage.adapters.pytorch import cache_key
from collage.backends import registry
from collage.settings.options import Options

STORED = RELEASED / "cache" / "torch-v1"
PLUG_IN = """
import collage

class Idle(collage.Backend):
    name = "idle"

    def lower(self, match, variant, target): ...
"""


def key(tensor=None, **options):
    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    tensors = [torch.ones(2, 2) if tensor is None else tensor]
    return cache_key.of(graph, tensors, {}, Options.parse(**options))


def test_the_default_type_is_part_of_the_key(compiled):
    def function(x):
        return x / 3

    x = torch.arange(4)
    try:
        for dtype in (torch.float32, torch.float16, torch.float32):
            torch.compiler.reset()
            torch.set_default_dtype(dtype)
            result = compiled(function)(x)
            assert result.dtype == dtype
            torch.testing.assert_close(result, function(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert compiled.calls == [3, 2]


def test_so_are_strides_and_collages_version_and_code(monkeypatch):
    keys = [key(), key(torch.ones(2, 2).T)]
    assert key() == keys[0]
    monkeypatch.setattr(collage, "__version__", "0.0.1")
    keys.append(key())
    monkeypatch.setattr(cache_key, "_own_code", lambda: "edited")
    assert len({*keys, key()}) == 4


def test_so_is_a_plug_ins_code_and_its_librarys_version(tmp_path, monkeypatch):
    (tmp_path / "idle_plug_in.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(tmp_path)
    without, unaffected = key(), key(backends="tvm")
    point = importlib.metadata.EntryPoint("idle", "idle_plug_in:Idle", registry.ENTRY_POINTS)
    monkeypatch.setattr(registry, "plug_ins", lambda: {"idle": point})
    keys = [without, key()]
    (tmp_path / "idle_plug_in.py").write_text(PLUG_IN + "# edited")
    keys.append(key())
    monkeypatch.setattr(point.load(), "probe", lambda self: "2.0")
    keys.append(key())
    assert len(set(keys)) == 4 and all(lasting for _, lasting in keys)
    assert key(backends="tvm") == unaffected
    monkeypatch.setattr(point.load(), "__repr__", lambda self: "alike")
    first, second = point.load()(), point.load()()
    assert key(backends=[first]) != key(backends=[second]) and not key(backends=[first])[1]


def test_what_an_earlier_release_stored_is_left_alone(compiled):
    folder = shutil.copytree(STORED, compiled.folder / "torch-v1")
    (old,) = STORED.iterdir()
    same(compiled(lambda x: x * 2 + 1)(torch.ones(3)), torch.full((3,), 3.0))
    assert compiled.calls == [2] and len(list(folder.iterdir())) == 2
    assert (folder / old.name).read_bytes() == old.read_bytes()
