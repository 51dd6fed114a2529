"""A model, and a C program that runs it on ONNX Runtime, with and without the bridge."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from models import normal, parse

from collage.tools.bridge import LIBRARY

HERE = Path(__file__).parent
FETCHED = HERE.parents[1] / ".state"
"""Where .ci/onnxruntime puts ONNX Runtime's headers, and its oldest version."""
HEADERS = FETCHED / "onnxruntime-cpp/include/onnxruntime/core/session"
RUNTIME = next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*"))

_CALL = {"x": normal(4, 64), "ids": np.arange(4), "scale": normal(64)}
OPTIONS = {"dims": "n=1..8", "fix": {"mode": 1}, "inputs": [_CALL]}
OPTIONS |= {"backends": "tvm-tiled", "search": "op", "race": False}


def model(seed=0):
    """Of its inputs with defaults, the module takes `scale` and has `form` built in."""
    text = """rows (float[n,64] x, int64[n] ids, int64[1] mode, float[64] scale, int64[2] form)
        => (float[n,64] y, int64[n] ids) {
        e = Gather(table, ids)  s = Add(x, e)  b = Add(s, bias)  m = Cast<to=1>(mode)
        t = Mul(b, scale)  u = Reshape(t, form)  v = Mul(u, m)  y = MatMul(v, w) }"""
    shapes = {"table": (10, 64), "w": (64, 64), "bias": (64,), "scale": (64,)}
    weights = {name: normal(*own, seed=seed + len(name)) for name, own in shapes.items()}
    made = parse(text, 17, form=np.array([-1, 64]), **weights)
    made.ir_version, made.producer_name, made.model_version = 8, "tests", 7
    onnx.helper.set_model_props(made, {"language": "Welsh"})
    return made


def headers():
    if not HEADERS.is_dir():
        pytest.skip("it needs ONNX Runtime's headers: run .ci/onnxruntime")
    return f"-I{HEADERS}"


@dataclass
class Outcome:
    code: int
    lines: list[str]
    warnings: list[str]
    counts: tuple[int, int]
    """Of calls and fallback calls, in all its processes."""

    def is_like(self, other):
        lines = [pytest.approx(x, 1e-5) if type(x) is float else x for x in _read(other.lines)]
        return (self.code, _read(self.lines)) == (other.code, lines)


def _read(lines):
    return [float(line) if re.fullmatch(r"[\d.]+", line) else line for line in lines]


class Client:
    def __init__(self, folder, *flags):
        self.folder, self.program = folder, folder / f"client{len(flags)}"
        if not (link := folder / "libonnxruntime.so.1").exists():
            link.symlink_to(RUNTIME)
        linking = link, f"-Wl,-rpath,{folder}", "-pthread", "-o", self.program
        subprocess.run(["cc", "-w", headers(), *flags, HERE / "client.c", *linking], check=True)

    def alone(self, steps, model="rows.onnx"):
        return self.run(steps, model, bundle=None)

    def run(self, steps, model="rows.onnx", bundle="bundle", before=(), **settings):
        """With no Python on its path."""
        with tempfile.TemporaryDirectory() as counts:
            own = {"LD_PRELOAD": str(self.folder / bundle / LIBRARY)} if bundle else {}
            own |= {"COLLAGE_STATS": counts, "ORT_DISABLE_TELEMETRY": "1"} | settings
            command = [*before, self.program, model, *steps.split()]
            done = subprocess.run(
                command, cwd=self.folder, env=own, capture_output=True, text=True, timeout=300
            )
            each = [json.loads(file.read_text()) for file in Path(counts).iterdir()]
        totals = tuple(sum(line[key] for line in each) for key in ("calls", "fallback_calls"))
        return Outcome(done.returncode, done.stdout.splitlines(), done.stderr.splitlines(), totals)
