"""What Collage builds loads wherever ONNX Runtime does: on glibc 2.28, as in RHEL 8."""

import platform
import re
import subprocess
from dataclasses import replace

import pytest
from models import assert_same, expected, normal, parse

import collage
from collage.api.module import Module
from collage.tools.cli import main

NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
MODEL = """g (float[n,8] x) => (y) {
    p = MatMul(x, w)  d = Cast<to=11>(p)  e = Exp(d)  l = Log(e)  y = Pow(e, l) }"""
"""In float64, it calls functions that glibc 2.29 has new versions of."""


@pytest.fixture(scope="module")
def made():
    model = parse(MODEL, w=normal(8, 40) / 8)
    return model, collage.optimize(model, dims="n=1..8", backends="tvm-tiled", search="op")


@pytest.mark.slow
def test_nothing_in_a_module_or_a_bundle_needs_a_newer_symbol(made, tmp_path):
    _, module = made
    module.save(path := tmp_path / "maths.collage")
    for kind in ([], ["--c"], ["--onnxruntime"]):
        assert main(["bundle", str(path), *kind, "-o", str(tmp_path / "out")]) == 0
    for number, program in enumerate(module.contents.every_program):
        (tmp_path / f"program{number}.so").write_bytes(program.library)
    files = [p for p in tmp_path.rglob("*") if p.is_file() and p.read_bytes()[:4] == b"\x7fELF"]
    needs = {}
    for file in files:
        text = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", file], text=True)
        for symbol, family, version in re.findall(r" UND (\w+)@([A-Z]+)_([\d.]+)", text):
            assert tuple(map(int, version.split("."))) <= NEWEST[family], (file.name, symbol)
            needs.setdefault(symbol, []).append(text)
    assert len(files) >= 6 and len(needs["pow"]) >= 3
    assert all("[libpthread.so.0]" in text for text in needs["pthread_create"])


def test_an_older_module_that_needs_a_newer_glibc_says_so_or_falls_back(made, monkeypatch):
    model, module = made
    program = module.contents.program
    old = replace(program, library=program.library + b"\0GLIBC_2.29\0")
    contents = replace(module.contents, program=old)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.28"))
    assert Module(module.contents).runs_here
    with pytest.raises(collage.ModuleFileError, match=r"need glibc 2\.29.*fallback=True"):
        Module(contents)
    with pytest.warns(match="glibc 2.29"):
        served = Module(contents, fallback=True)
    assert_same(served.run(call := {"x": normal(3, 8)}), expected(model, call))
