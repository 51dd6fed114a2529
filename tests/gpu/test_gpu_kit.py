"""The kit for a GPU machine that has no network."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import python
from packaging.requirements import Requirement

from collage.errors import CollageError, OptionError, UnavailableError
from scripts.gpu import kit as gpu_kit

HERE = "{}.{}".format(*sys.version_info)
MACHINE = """
    cloudpickle cuda-bindings cuda-pathfinder ml-dtypes networkx numpy nvidia-cublas
    nvidia-cuda-runtime nvidia-cudnn-cu13 onnx onnxruntime psutil rich typing-extensions
    nvidia-cuda-nvcc
"""
"""What the GPU machine has. Its nvcc is a toolkit's."""


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """A folder that pip takes small wheels from, each built for two versions of Python."""
    (folder := tmp_path / "wheels").mkdir()
    files = {"tvm/lib/libtvm_compiler.so": "compiler", "tvm/3rdparty/unused.h": ""}
    for tag in {"cp312", "cp" + HERE.replace(".", "")}:
        with zipfile.ZipFile(folder / f"demo-1.0-{tag}-none-any.whl", "w") as wheel:
            wheel.writestr(
                "demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n"
            )
            wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            for name, text in (files | {"demo.py": f"TAG = {tag!r}"}).items():
                wheel.writestr(name, text)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(gpu_kit, "carried", lambda: {"demo": "1.0"})
    return folder


def test_after_a_change_only_the_sources_are_sent_again(wheels, tmp_path, monkeypatch, capsys):
    kit, root = tmp_path / "kit", tmp_path / "clone"
    (root / "collage").mkdir(parents=True)
    monkeypatch.setattr(gpu_kit, "_ROOT", root)
    for number in (1, 2):
        (root / "collage" / "__init__.py").write_text(f"NUMBER = {number}")
        (root / "collage" / "native.cc").touch(), (root / "collage" / "built.so").touch()
        gpu_kit.write(kit, "sm_90", HERE)
        lines = capsys.readouterr().out.splitlines()
        code = "import collage, demo, os; "
        code += "print(collage.NUMBER, *sorted(os.listdir(collage.__path__[0])))"
        done = python(
            kit / "check.py", "python", "-B", "-c", code, cwd=Path(gpu_kit.__file__).parents[2]
        )
        assert done.stdout == f"{number} __init__.py native.cc\n", done.stderr
    assert [line.split()[0] for line in lines if line.endswith("send")] == ["collage.tar.xz"]
    assert not [line for line in lines if line.startswith(("Compressing", "Downloading"))]
    (unpacked,) = (tmp_path / "cache").glob("collage/kit/packages-*")
    assert (unpacked / "tvm/lib/libtvm_compiler.so").read_text() == "compiler"
    assert not (unpacked / "tvm/3rdparty").exists()

    shutil.rmtree(unpacked)
    (kit / "compiler.xz").write_bytes((kit / "compiler.xz").read_bytes()[:-1])
    done = python(kit / "check.py")
    assert done.returncode == 1 and "compiler.xz is damaged" in done.stderr
    (kit / "compiler.xz").unlink()
    assert "lacks compiler.xz" in python(kit / "check.py").stderr


@pytest.mark.skipif(HERE == "3.12", reason="it needs another Python than the kit's")
def test_it_is_made_for_the_python_that_is_asked_for(wheels, tmp_path):
    gpu_kit.write(kit := tmp_path / "kit", "sm_90", "3.12")
    shutil.unpack_archive(kit / "packages.tar.xz", tmp_path / "packages")
    assert (tmp_path / "packages" / "demo.py").read_text() == "TAG = 'cp312'"
    done = python(kit / "check.py")
    assert done.returncode == 1 and "This kit is for Python 3.12" in done.stderr


def test_it_refuses_to_be_too_large_or_to_overwrite(wheels, tmp_path, monkeypatch):
    with pytest.raises(OptionError, match="is not a kit"):
        gpu_kit.write(wheels, "sm_90", HERE)
    monkeypatch.setattr(gpu_kit, "LARGEST_FILE", 1000)
    with pytest.raises(CollageError, match="A kit may have"):
        gpu_kit.write(tmp_path / "kit", "sm_90", HERE)
    assert not (tmp_path / "kit").exists()


def with_dependencies(names):
    found, due = set(), list(names)
    while due:
        if (name := due.pop()) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            due += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture
def machine(tmp_path):
    """A Python that has only what the GPU machine has, and a path with what the kit carries."""
    try:
        has, carried = with_dependencies(MACHINE.split()), gpu_kit.carried()
    except (ImportError, UnavailableError):
        pytest.skip("the cuda extra is not installed")
    assert gpu_kit.ON_THE_MACHINE.issubset(MACHINE.split())
    venv.create(tmp_path / "python", symlinks=True)
    (site := tmp_path / "site").mkdir()
    for name in has | set(carried):
        for top in {file.parts[0] for file in importlib.metadata.files(name)} - {
            "..",
            "__pycache__",
        }:
            if not (site / top).exists():
                (site / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    return tmp_path / "python" / "bin" / "python", site


@pytest.mark.slow
def test_it_needs_only_what_the_gpu_machine_has(machine, wheels, tmp_path):
    """The real wheels take minutes to pack, so the same packages come from this environment."""
    (interpreter, site), kit = machine, tmp_path / "kit"
    gpu_kit.write(kit, "sm_90", HERE, "cudnn-convolutions-fp32")
    stages = ["libraries", "patterns", "mixed", "optimize", "benchmark"]
    command = [interpreter, kit / "check.py", *stages, "--no-gpu", "--models", "workload:dcgan"]
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [*command, "--rounds=1"], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped  torch: not installed" in done.stdout and "kit/sources-" in done.stdout
    assert "ok       mixed: cudnn+tvm+cublas: built for sm_90; cuDNN plans" in done.stdout
    assert "ok       mixed.onnx: onnxruntime" in done.stdout
