"""A module as a C library, and one file for several kinds of CPU."""

import contextlib
import platform
import shutil
import subprocess
from dataclasses import replace

import decoders
import kernel_support
import numpy as np
import pytest
from c_calls import Library
from models import assert_same, expected, normal, parse, small_network
from places import RELEASED, SUPPORT

import collage
from collage.cache import Cache
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering
from collage.runtime import host
from collage.runtime.format import archive
from collage.runtime.packing import Weight
from collage.tools.cli import main

OPTIONS = {"backends": "tvm-tiled", "search": "op"}
ARM = "aarch64-linux-gnu"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


pytestmark = needs("make", "cc")


def rows():
    text = "g (float[n,8] x) => (float[n,20] y) { p = MatMul(x, w)  q = Tanh(p)  y = MatMul(q, v) }"
    return parse(text, w=normal(8, 40), v=normal(40, 20))


def bundled(module, folder, name="rows"):
    module.save(folder / f"{name}.collage")
    assert main(["bundle", str(folder / f"{name}.collage"), "--c", "-o", str(folder / name)]) == 0
    return folder / name


def run(*command, cwd, **settings):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **settings)


@pytest.fixture(scope="module")
def ranged():
    return collage.optimize(rows(), dims="n=1..8", **OPTIONS)


def test_the_example_passes_with_no_environment_and_sees_damage(ranged, tmp_path):
    folder = bundled(ranged, tmp_path)
    done = run(shutil.which("make"), "example", cwd=folder, env={})
    assert (done.returncode, done.stderr) == (0, "") and "y: float32[n,20], error" in done.stdout
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1e6
    assert not {"python", "tvm"} & set(
        run("ldd", "example", cwd=folder).stdout.replace("lib", " ").split("_")
    )
    for name, words in (("example.call", ""), ("rows.weights", "is damaged")):
        data = bytearray((folder / name).read_bytes())
        data[-2] ^= 0x40
        (folder / name).write_bytes(data)
        done = run(folder / "example", cwd="/")
        assert done.returncode == 1 and words in done.stderr


def test_what_cannot_be_a_c_library_is_refused_with_the_fix(ranged, tmp_path, capsys):
    model, _ = small_network()
    collage.optimize(model, backends="onnxruntime", search="op").save(tmp_path / "engine.collage")
    ranged.save(tmp_path / "rows.collage")
    (tmp_path / "Makefile").write_text("mine")
    old = RELEASED / "fixed.collage"
    for module, words in [
        ("engine.collage", "--backends tvm-tiled"),
        (old, "format 1"),
        ("rows.collage", "has a Makefile"),
    ]:
        assert main(["bundle", str(tmp_path / module), "--c", "-o", str(tmp_path)]) == 2
        assert words in capsys.readouterr().err
    assert (tmp_path / "Makefile").read_text() == "mine"


@pytest.mark.slow
def test_a_stream_a_branch_and_a_range_give_just_what_they_do_in_python(tmp_path):
    module = collage.optimize(model := decoders.merged(), dims=decoders.DIMS, **OPTIONS)
    library = Library(module.contents, tmp_path)
    for last in (False, True):
        ours, theirs, talk = module.stream(last), library.stream(last), decoders.Conversation(model)
        for count in (7, 1, 20, 2):
            call = talk.call(step := talk.step(count))
            np.testing.assert_equal(theirs(step), ours.run(step))
            np.testing.assert_equal(library.run(call), module.run(call))
            talk.follow(module.run(call))
        with pytest.raises(ValueError, match=r"4: Input 'input_ids' has seq=21, but .* 1\.\.20"):
            theirs(talk.step(21))
    resumed = library.stream(True)  # its results last as long as it does
    np.testing.assert_equal(resumed(step | ours.state), ours.run(step))


@pytest.mark.slow
@needs("unshare")
def test_it_keeps_to_its_control_groups_quota(ranged, tmp_path):
    """In a private view of the files, where the process's own group allows half a CPU."""
    folder = bundled(ranged, tmp_path)
    (tmp_path / "self").mkdir()
    files = {"cpu.max": "500 1000", "self/cgroup": "0::/"}
    files["self/mountinfo"] = "36 27 0:32 / /proc rw - cgroup2 cgroup2 rw"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (folder / "threads.c").write_text(
        '#include "rows.h"\nint main() { rows_model* m; '
        'return rows_load("rows.weights", 2, &m) ? 99 : rows_threads(m); }'
    )
    assert not run("cc", "threads.c", "-L.", "-lrows", "-Wl,-rpath,.", cwd=folder).returncode
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if run(*private, "mount --bind .. /proc", cwd=folder).returncode:
        pytest.skip("it cannot make a private mount here")
    assert run("./a.out", cwd=folder).returncode == min(2, host._limits()[1])
    assert run(*private, "mount --bind .. /proc && ./a.out", cwd=folder).returncode == 1


@pytest.mark.slow
def test_an_output_can_be_the_next_calls_input(tmp_path):
    text = """g (float[n,64] x) => (y, twice) { y = MatMul(x, w)  twice = Concat<axis=0>(y, x) }"""
    model = parse(text, w=normal(64, 64) / 8)
    library = Library(collage.optimize(model, dims="n=1..64", **OPTIONS).contents, tmp_path)
    outputs = {"y": normal(8, 64)}
    for name in ("y", "y", "y", "twice", "twice", "y"):
        want = expected(model, {"x": outputs[name].copy()})
        assert_same(outputs := library.run({"x": outputs[name]}), want)


@pytest.mark.slow
@pytest.mark.parametrize("decoder", [decoders.grouped, decoders.merged])
def test_two_libraries_on_several_threads_are_clean(decoder, ranged, tmp_path, monkeypatch):
    module = collage.optimize(decoder(), dims=decoders.DIMS, **OPTIONS)
    monkeypatch.setenv("CXX", "c++ -fsanitize=address,undefined -fno-sanitize-recover=all")
    bundled(ranged, tmp_path)
    bundled(module, tmp_path, "chat")
    flags = [
        flag
        for name in ("rows", "chat")
        for flag in (f"-I{name}", f"-L{name}", f"-l{name}", f"-Wl,-rpath,{name}")
    ]
    source = SUPPORT / "c_client.c"
    built = run("cc", "-fsanitize=address", source, *flags, "-pthread", "-lm", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    done = run("./a.out", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    talk, want, seen = decoders.Conversation(decoder()), [], 0
    for count in (7, 1, 20, 1, 1):
        step = talk.step(count) | {"input_ids": np.arange(seen, seen := seen + count)[None]}
        want.append(talk.follow(expected(talk.model, talk.call(step)))["logits"][0, -1, -1])
    np.testing.assert_allclose(np.float32(done.stdout.split()), want * 6, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in host.flags(), reason="needs AVX2")
@needs("qemu-x86_64")
def test_one_file_serves_a_fleet(tmp_path, monkeypatch):
    module = collage.optimize(rows(), dims="n=1..8", cpu="x86-64-v2, x86-64-v3", **OPTIONS)
    folder, call = bundled(module, tmp_path), {"x": normal(3, 8)}
    assert [r["when"] for r in (module.report, *module.report["branches"])] == [
        "cpu=x86-64-v3",
        "cpu=x86-64-v2",
    ]
    assert run("make", "example", cwd=folder).returncode == 0
    assert run("qemu-x86_64", "-cpu", "Nehalem", "./example", cwd=folder).returncode == 0
    done = run("qemu-x86_64", "-cpu", "core2duo", "./example", cwd=folder)
    assert done.returncode == 1 and "which this CPU lacks" in done.stderr
    flags = host.flags()
    for lacking, level in ((set(), 0), ({"avx2"}, 1)):
        monkeypatch.setattr(host, "flags", lambda lacking=lacking: flags - lacking)
        loaded = collage.load(tmp_path / "rows.collage")
        assert_same(loaded.run(call), expected(rows(), call))
        assert loaded.instance(call).program in loaded.contents.every_branch[level].programs
    with pytest.raises(collage.OptionError, match="cannot measure code for --cpu neon"):
        collage.optimize(rows(), dims="n=1", cpu=["x86-64-v2", "neon"], **OPTIONS)


def pictures():
    text = """g (float[1,32,14,14] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)
        d = Conv<group=32, strides=[2,2]>(r, each)  p = MaxPool<kernel_shape=[2,2]>(d)
        e = Conv(p, across)  y = Softmax(e) }"""
    shapes = {"w": (32, 32, 3, 3), "each": (32, 1, 3, 3), "across": (20, 32, 1, 1)}
    return parse(text, **{name: normal(*shape) / 8 for name, shape in shapes.items()})


def quantized():
    """Exact sums of bytes, and weights of four bits by bytes."""
    text = """g (uint8[5,64] q, float[1,7,64] x) => (y, z) { y = MatMulInteger(q, w, point)
        z = com.microsoft.MatMulNBits<K=64, N=20, bits=4, block_size=32, accuracy_level=4>(
            x, b, s) }"""
    rng = np.random.default_rng(0)
    weights = {
        "w": rng.integers(-128, 128, (64, 20), np.int8),
        "b": rng.integers(0, 256, (20, 2, 16), np.uint8),
    }
    return decoders.fused(text, **weights, point=np.uint8(3), s=normal(40))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests then run NEON itself")
@needs(f"{ARM}-g++", "qemu-aarch64")
@pytest.mark.parametrize(
    ("model", "options", "word"),
    [
        (pictures, {}, "winograd"),
        (decoders.grouped, {"dims": "seq=1..20 past=0..70 total=past+seq head=16"}, "6x16"),
        (quantized, {}, "int8 sdot"),
    ],
)
def test_the_neon_kernels_give_the_right_values(model, options, word, tmp_path, monkeypatch):
    """Nothing can be timed for Arm here, so it gets the kernels with `word`, or the first."""
    contents = collage.optimize(model(), **options, **OPTIONS).contents
    arm = host.Processor("made up", "aarch64", frozenset(["asimd", "asimddp"]), 2, 1 << 20, 1 << 24)
    catalog, _ = kernel_support.offered(model(), arm, **options)
    left, chosen = set(range(len(catalog.graph.nodes))), []
    for each in sorted(
        catalog.candidates,
        key=lambda c: (word not in c.variant.name, c.backend.name == "tvm", -len(c.group.indices)),
    ):
        if each.group.members <= left:
            chosen.append(each)
            left -= each.group.members
    assert not left and any(word in each.variant.name for each in chosen)
    monkeypatch.setenv("CXX", f"{ARM}-g++")
    with contextlib.closing(Cache(tmp_path / "cache")) as cache:
        builder = Builder(Lowering(catalog.graph, catalog.lineup, catalog.target), cache, tmp_path)
        program = builder.model(sorted(chosen, key=lambda each: each.group.indices[-1]))
    flags = sorted({"asimd"}.union(*(each.variant.needs for each in chosen)))
    weights = dict(contents.weights) | {
        name: catalog.graph.weight(name) for name in program.sources
    }
    report = contents.report | {"tolerance": {"rtol": 1e-4}}
    own = {
        "program": program,
        "others": (),
        "plain": None,
        "weights": weights,
        "objects": builder.objects([program]),
    }
    archive.write(
        replace(contents, **own, needs={"machine": "aarch64", "flags": flags}, report=report),
        tmp_path / "arm.collage",
    )
    assert main(["bundle", str(tmp_path / "arm.collage"), "--c", "-o", str(tmp_path / "arm")]) == 0
    qemu = f"RUN=qemu-aarch64 -L /usr/{ARM} -cpu"
    done = run("make", "example", f"CC={ARM}-gcc", f"{qemu} max", cwd=tmp_path / "arm")
    assert done.returncode == 0, done.stdout + done.stderr
    if "asimddp" in flags:
        done = run("make", "example", f"CC={ARM}-gcc", f"{qemu} cortex-a53", cwd=tmp_path / "arm")
        assert "need asimddp" in done.stderr


@pytest.mark.slow
def test_a_weight_is_stored_once_however_it_is_packed(tmp_path):
    """Each output shows one way to pack a table, which the last has under a second name."""
    names, table = "abcde", normal(700, 401)
    start = Weight("table", table.shape, "float32")
    ways = [
        start,
        start.pad(1, 416).reshape(700, 26, 16).transpose(1, 0, 2),
        start.reshape(7, 100, 401).take(1, [*range(99, -1, -1), 5]).transpose(2, 0, 1),
        start.reshape(4, 70175).mix(normal(9, 4).round()),
        Weight("tied", table.shape[::-1], "float32").pad(0, 402).transpose(1, 0),
    ]
    sums = {n: normal(way.nbytes // 4) for n, way in zip(names, ways, strict=True)}
    nodes = " ".join(f"y{name} = Mul(x, {name})" for name in names)
    model = parse(f"g (float[1] x) => ({','.join('y' + n for n in names)}) {{ {nodes} }}", **sums)
    contents = collage.optimize(model, backends="tvm", search="op").contents
    weights = [ways[names.index(w.source)].reshape(*w.shape) for w in contents.program.weights]
    contents = replace(
        contents,
        program=replace(contents.program, weights=tuple(weights)),
        weights={"table": table, "tied": table.T.copy()},
    )
    want = {
        f"y{n}": way.pack(contents.weights[way.source]).ravel()
        for n, way in zip(names, ways, strict=True)
    }
    assert_same(Library(contents, tmp_path).run({"x": np.ones(1, "float32")}), want)
    assert (tmp_path / "model.weights").stat().st_size < 1.01 * table.nbytes


@pytest.mark.slow
def test_threads_are_the_serving_machines_unless_they_were_given(ranged, tmp_path):
    elsewhere = replace(ranged.contents, threads=1)
    given = collage.optimize(rows(), dims="n=1..8", threads=1, **OPTIONS).contents
    for name, contents, threads in [("elsewhere", elsewhere, host.cores()), ("given", given, 1)]:
        (folder := tmp_path / name).mkdir()
        library = Library(contents, folder)
        assert library.c.model_threads(library.model) == threads
        assert collage.load(folder / "model.collage").threads == threads
