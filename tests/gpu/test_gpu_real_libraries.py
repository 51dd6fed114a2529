"""What NVIDIA's real compiler and libraries can confirm with no GPU."""

import importlib.util
import json
import math
import os
import re
import struct
import subprocess
import zipfile
from io import BytesIO
from pathlib import Path

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import largest_first, minilm, python

from collage.errors import UnavailableError
from collage.graph.form import Form
from collage.graph.layout import PLAIN
from collage.optimizer.lower.steps import Conversion
from collage.runtime.cuda.api import Gpu
from collage.runtime.externals import cublas, cudnn_graph
from collage.targets.cuda import nvcc as cuda_nvcc
from scripts.gpu import launches as gpu_launches
from scripts.gpu import offline as gpu_offline
from scripts.gpu.cases import (
    CASES,
    Sketch,
    attention,
    convolutions,
    embeddings,
    kernels,
    long_kernels,
    ranged_edges,
    ranged_kernels,
    ranged_rows,
    rare_kernels,
    rows,
    transposed_convolutions,
)
from scripts.gpu.modules import workshop

AMPERE, HOPPER = Gpu("A100", (8, 0), 0), Gpu("H100", (9, 0), 0)
EM_CUDA = 190


def or_skip(probe):
    try:
        return probe()
    except UnavailableError as error:
        pytest.skip(str(error))


def assert_real_cubins(library, at_least):
    with zipfile.ZipFile(BytesIO(library)) as parts:
        modules = [parts.read(name) for name in parts.namelist() if name != "host.so"]
    assert len(modules) >= at_least
    for module in modules:
        assert module[8:13] == b"cubin" and b"__global__" not in module
        assert struct.unpack_from("<H", module, module.index(b"\x7fELF") + 18) == (EM_CUDA,)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_a_whole_model_compiles_to_cubins(name):
    or_skip(cuda_nvcc.version)
    model, gpu, dims = "workload:resnet50", HOPPER, None
    if name == "minilm":
        model, gpu, dims = minilm(), AMPERE, {"batch_size": 1, "sequence_length": 128}
    with workshop(model, ["tvm"], gpu, dims=dims) as shop:
        program = shop.builder.model(largest_first(shop, ["tvm"]))
    assert not program.externals
    assert_real_cubins(program.library, 10)
    sizes = {o.index: math.prod(o.shape) for o in program.operands if o.kind == "block"}
    ends = {}
    for block in program.segments[0].blocks:
        ends[block.number] = max(map(ends.get, block.above), default=0) + sizes[block.number]
    assert max(ends.values()) < sum(sizes.values()) / 4


def wide_product(s):
    s.op("MatMul", s.x(128, 256), s.w(256, 192))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "backend", "precision"),
    [
        (kernels, "tvm", "fp32"),
        (rare_kernels, "tvm", "fp32"),
        (long_kernels, "tvm", "fp32"),
        (wide_product, "tvm", "bf16"),
        (attention, "cudnn", "bf16"),
    ],
)
def test_other_kernels_compile_to_cubins(draw, backend, precision):
    or_skip(cuda_nvcc.version)
    draw(sketch := Sketch())
    with workshop(sketch.model(), [backend], AMPERE, precision=precision) as shop:
        by_kind = {(c.group.key, c.variant.name): c for c in shop.candidates(backend)}
        chosen = list(by_kind.values())[: 1 if backend == "cudnn" else None]
        shop.builder.compile(chosen)
        for candidate in chosen:
            program = shop.builder.link([candidate], candidate.inputs, candidate.outputs)
            assert_real_cubins(program.library, int(any(spec.nbytes for spec in program.outputs)))


@pytest.mark.slow
def test_kernels_with_symbolic_sizes_compile_to_cubins():
    or_skip(cuda_nvcc.version)
    (case,) = (case for case in CASES if case.sketch is ranged_kernels)
    with workshop(case.model(), ["tvm"], HOPPER, dims=case.dims) as shop:
        program = shop.builder.model(largest_first(shop, ["tvm"]))
    assert program.symbols
    assert_real_cubins(program.library, 4)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [AMPERE, HOPPER], ids=lambda gpu: gpu.arch)
def test_kernels_on_narrow_values_compile_to_cubins(gpu):
    or_skip(cuda_nvcc.version)
    sketches = (rows, embeddings, ranged_rows, ranged_edges)
    for case in (case for case in CASES if case.sketch in sketches):
        settings = {"precision": case.precision, "dims": case.dims}
        with workshop(case.model(), ["tvm"], gpu, **settings) as shop:
            chosen = [c for c in shop.of_variants("tvm", case.variants) if is_narrow(c)]
            name, form = next(port for c in chosen for port in c.inputs if Form(port[1]).dtype)
            casts = [Conversion(name, form, PLAIN), Conversion(name, PLAIN, form)]
            casts = [] if case.dims else casts  # the other two cases have both types
            shop.builder.compile([*chosen, *casts])
            for piece in (*chosen, *casts):
                program = shop.builder.link([piece], piece.inputs, piece.outputs)
                assert_real_cubins(program.library, int(bool(program.instructions)))


def is_narrow(candidate):
    return any(Form(form).dtype for form in candidate.layouts)


def test_a_normalization_loads_vectors_and_sums_float32_across_warps():
    (case,) = (case for case in CASES if case.sketch is rows)
    with workshop(case.model(), ["tvm"], HOPPER, precision="fp16") as shop:
        found = {c.match.pattern: c for c in shop.of_variants("tvm", "by rows*") if is_narrow(c)}
        norm = found["add_add_reducemean_7more_add"]
        text = norm.backend.lower(norm.match, norm.variant, shop.target).build().script()
    assert text.count('"float32", "__shfl_xor_sync"') == 2 * 5  # the mean, and then the variance
    loads = re.findall(r"= flat\w*\[(.*)\]", text)
    assert len(loads) >= 5 and all(re.fullmatch(r"T\.Ramp\(.*, [48]\)|.*:.*", at) for at in loads)


@pytest.mark.slow
def test_the_launches_of_bert_are_counted_with_no_gpu():
    or_skip(cuda_nvcc.version)
    done = python("-m", gpu_launches.__name__, "workload:bert", cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    heading, row = (line.split() for line in done.stdout.splitlines()[:2])
    counted = dict(zip(heading[1:], map(int, row[1:]), strict=True))
    assert counted["launches"] <= 110 and counted["casts"] <= 4
    assert (counted["cudnn"], counted["cublas"]) == (12, 12 * 4 + 1)
    assert "Nothing was timed" in done.stdout


@pytest.mark.slow
def test_a_wide_fp16_product_uses_tensor_cores():
    or_skip(cuda_nvcc.version)
    wide_product(sketch := Sketch())
    with workshop(sketch.model(), ["tvm"], AMPERE, precision="fp16") as shop:
        (narrow,) = (c for c in shop.candidates("tvm") if c.variant.name == "fp16")
        kernel = narrow.backend.lower(narrow.match, narrow.variant, shop.target)
        function, folder = kernel.build(), shop.builder.folder
        assert "wmma" in function.script()
        code = shop.target.compile(function, "product", folder)
        assert_real_cubins(shop.target.link([code], folder), 1)


def planned(description):
    or_skip(cudnn_graph.library)
    status, details = gpu_offline.plan([description], HOPPER)
    return status == "ok" and "cuDNN plans" in details


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("draw", [convolutions, transposed_convolutions])
def test_cudnn_plans_every_convolution_pattern_in_both_layouts(draw, precision):
    draw(sketch := Sketch())
    with workshop(sketch.model(), ["cudnn"], precision=precision) as shop:
        candidates = shop.candidates("cudnn")
    assert len(candidates) >= 6
    if draw is transposed_convolutions:  # cuDNN compiles their fusions, which takes a driver
        candidates = [c for c in candidates if not c.variant.settings.description["epilogue"]]
        assert {c.match.pattern for c in candidates} >= {"conv", "conv_add", "conv_add_add_relu"}
    without = [
        (c.match.pattern, c.group.nodes[0].name, c.variant.name)
        for c in candidates
        if not planned(c.variant.settings.description)
    ]
    assert without == []


@pytest.mark.slow
def test_cudnn_plans_every_convolution_of_resnet50_in_fp16():
    with workshop("workload:resnet50", ["cudnn"], precision="fp16") as shop:
        narrow = shop.of_variants("cudnn", "channels_last float16*")
    convolutions = [c for c in narrow if c.match.pattern.startswith("conv")]
    assert len(convolutions) >= 23
    assert [c.group for c in convolutions if not planned(c.variant.settings.description)] == []


def test_a_wrong_description_is_a_failure_and_not_a_refusal():
    with workshop(CASES[0].model(), ["cudnn"]) as shop:
        description = shop.candidates("cudnn")[0].variant.settings.description
    assert planned(description)
    description["window"]["stride"].reverse()
    with pytest.raises((RuntimeError, ValueError)) as caught:
        planned(description)
    assert not cudnn_graph.is_refusal(caught.value)


def test_cublaslt_accepts_our_descriptors():
    or_skip(cublas.library)
    case, made = next(case for case in CASES if case.name == "cublas-batched_products-bf16"), []
    with workshop(case.model(), ["cublas"]) as shop:
        for candidate in shop.candidates("cublas"):
            kernel = candidate.backend.lower(candidate.match, candidate.variant, shop.target)
            description = json.loads(kernel.blob) | {"bias_stride": 128}
            description["epilogue"] = ["bias", "relu"]
            cublas.Product(description, lambda *pair: made.append(pair) or pair[0])
    assert len(made) >= 15
    for handle, destroy in made:
        destroy(handle)
    assert cublas.version().startswith("13.")


_COMPARE = """
import ast, inspect, re, sys
import tensorrt_bindings as real

def check(owner, function):
    own = [argument.arg for argument in function.args.args]
    found = re.findall(rf"{function.name}\\((.*?)\\) ->", getattr(owner, function.name).__doc__)
    assert own in [re.findall(r"(?:^|, )(\\w+): ", text) for text in found], (function.name, found)
    print(function.name)

for item in ast.parse(open(sys.argv[1]).read()).body:
    if isinstance(item, ast.ClassDef):
        for method in (m for m in item.body if isinstance(m, ast.FunctionDef)):
            if method.decorator_list:
                assert isinstance(getattr(getattr(real, item.name), method.name), property)
            elif not method.name.startswith("_"):
                check(getattr(real, item.name), method)
    elif isinstance(item, ast.FunctionDef) and not item.name.startswith("_"):
        check(real, item)
for name in re.findall(r"(?:trt|library\\(\\))\\.([A-Z][\\w.]+)", open(sys.argv[2]).read()):
    print(name, eval(f"real.{name}"))
real.IBuilderConfig.max_aux_streams, real.ICudaEngine.device_memory_size_v2
type("Logger", (real.ILogger,), {"log": print})()
"""


def test_the_tensorrt_standin_has_the_real_signatures(tmp_path):
    if not (spec := importlib.util.find_spec("tensorrt_bindings")):
        pytest.skip("tensorrt-cu13-bindings is not installed")
    # The bindings import over libraries that have the names of their entry points and no more.
    binary = Path(spec.origin).with_name("tensorrt.so").read_bytes()
    entries = (
        rb"\0(create\w+_INTERNAL|get\w*PluginRegistry|getNvOnnx\w+|initLibNvInferPlugins)(?=\0)"
    )
    source = b"".join(b"int %s() { return 0; }" % name for name in set(re.findall(entries, binary)))
    for name in set(re.findall(rb"libnv\w+\.so\.\d+", binary)):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name.decode()]
        subprocess.run(command, input=source, check=True)
    standin = Path(__file__).with_name("standins") / "python" / "tensorrt.py"
    runtime = Path(cublas.__file__).with_name("tensorrt.py")
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = python("-c", _COMPARE, standin, runtime, env=env)
    assert done.returncode == 0, done.stderr
    assert "execute_async_v3" in done.stdout and "BuilderFlag.TF32" in done.stdout
