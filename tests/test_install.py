"""A program that makes its own sessions is recorded, and then served, with one line added."""

import multiprocessing
import pickle
import threading
import warnings

import numpy as np
import onnx
import pytest
from models import assert_same, expected, normal, ort, parse

import collage
from collage.tools.cli import main

RELEASED = __file__.replace("test_install.py", "released/files/")
Session = ort.InferenceSession  # as a library has it that was imported before the install
errors = ort.capi.onnxruntime_pybind11_state


def network(seed=0):
    text = """g (int64[?,?] ids, float gain) => (float[?,?,24] y, float[?,?,16] e) {
        e = Gather(table, ids)  p = MatMul(e, w)  y = Mul(p, gain) }"""
    return parse(text, table=normal(30, 16), w=normal(16, 24, seed=seed), gain=np.float32(2))


def call(rows, length):
    return {"ids": np.random.default_rng(length).integers(30, size=(rows, length))}


def answers(session, feed):
    return dict(zip("ye", session.run(None, feed), strict=True))


def client(model, calls, number):
    with collage.install(record=calls):
        session = Session(model)
    for step in range(300):
        session.run(None, call(1 + step % 3, 4 + step % 9 + 20 * (step == 250) * number))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose sizes have no names, optimized on what three processes have recorded."""
    folder = tmp_path_factory.mktemp("install")
    onnx.save(network(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    start = multiprocessing.get_context("spawn").Process
    workers = [
        start(target=client, args=(folder / "m.onnx", folder / "calls", n)) for n in range(3)
    ]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()
    flags = [
        "--inputs",
        folder / "calls",
        "--backends",
        "tvm-tiled",
        "--search",
        "op",
        "-o",
        folder,
    ]
    assert main(list(map(str, ["optimize", folder / "m.onnx", *flags]))) == 0
    return folder


@pytest.fixture
def session(folder):
    with collage.install(folder / "m.collage"):
        return Session(str(folder / "m.onnx"), providers=["CPUExecutionProvider"])


def test_a_recording_is_bounded_private_and_has_the_extremes(folder, session):
    files = list((folder / "calls").glob("*/*.npz"))
    assert 48 < len(files) <= 54 and {file.stat().st_mode & 0o077 for file in files} == {0}
    lengths = {np.load(file)["ids"].shape[1] for file in files}
    assert (min(lengths), max(lengths)) == (4, 51)
    for feed in (call(1, 4), call(3, 51), call(2, 60)):
        assert_same(answers(session, feed), expected(network(), feed))
    assert session.module.stats == {"calls": 3, "fallback_calls": 0, "guarded_calls": 0}


def test_calls_for_another_model_are_refused_with_its_name(folder):
    with pytest.raises(collage.InputError, match=r"no calls recorded for this model.*m\.onnx"):
        collage.optimize(network(1), inputs=folder / "calls")


def test_it_is_found_by_its_contents_and_undone(folder, tmp_path, monkeypatch):
    class Doubling(Session):
        def run(self, *arguments):
            return [2 * each for each in super().run(*arguments)]

    before, feed = Session.__init__, call(1, 5)
    monkeypatch.chdir(folder)
    with collage.install(folder):
        own, subclass = Session(path_or_bytes=(folder / "m.onnx").read_bytes()), Doubling("m.onnx")
        other = Session(parse("g (float[1] x) => (y) { y = Neg(x) }").SerializeToString())
    assert isinstance(own, Session) and isinstance(subclass, Doubling)
    assert_same(answers(subclass, feed), {k: 2 * v for k, v in answers(own, feed).items()})
    assert subclass.module.stats["calls"] == 1 and type(other) is Session
    assert Session.__init__ is before and type(Session("m.onnx")) is Session


def test_what_cannot_be_served_gives_one_warning_and_the_engines_session(
    folder, tmp_path, monkeypatch
):
    def opened(module, model):
        with warnings.catch_warnings(record=True) as seen, collage.install(module):
            warnings.simplefilter("always")
            assert [type(Session(model)) for _ in range(2)] == [Session] * 2
        (only,) = seen
        return str(only.message)

    onnx.save(network(1), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    onnx.save(network(2), tmp_path / "new.onnx")
    (tmp_path / "cut.collage").write_bytes((folder / "m.collage").read_bytes()[:999])
    assert "m.data has changed" in opened(folder, tmp_path / "m.onnx")
    assert "not the file that it was made from" in opened(folder, tmp_path / "new.onnx")
    assert "does not say which file" in opened(RELEASED + "fixed.collage", RELEASED + "fixed.onnx")
    assert "damaged" in opened(tmp_path / "cut.collage", folder / "m.onnx")
    monkeypatch.setattr(collage.runtime.host, "flags", frozenset)
    assert "instructions that this CPU lacks" in opened(folder, folder / "m.onnx")
    for wrong, words in [
        ([], "Name modules"),
        ([tmp_path / "no"], "not exist"),
        ([tmp_path / "m.onnx"], "is a model"),
    ]:
        with pytest.raises(collage.OptionError, match=words):
            collage.install(*wrong)


def test_a_folder_that_cannot_be_written_costs_one_warning(folder):
    with collage.install(record=folder / "m.onnx" / "calls"):
        session = Session(folder / "m.onnx")
    with pytest.warns(UserWarning, match="not being recorded") as seen:
        for length in (3, 4):
            assert_same(answers(session, call(1, length)), expected(network(), call(1, length)))
    assert len(seen) == 1


def every_way(session):
    """What a client sees by each of the ways to call a session."""
    value, found = ort.OrtValue.ortvalue_from_numpy, {}
    found["lists"] = session.run(["e"], {"ids": [[1, 2, 3, 4]], "gain": np.array(3, "f4")})[0]
    found["values"] = session.run(["y"], {"ids": value(call(1, 5)["ids"])})[0]
    found["wrapped"] = session.run_with_ort_values(None, {"ids": value(call(2, 6)["ids"])})[
        1
    ].numpy()
    binding, ids, y = session.io_binding(), call(2, 7)["ids"], np.zeros((2, 7, 24), "f4")
    binding.bind_input("ids", "cpu", 0, np.int64, ids.shape, ids.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_output("e")
    session.run_with_iobinding(binding)
    found |= {"bound": y.copy(), "made": binding.copy_outputs_to_cpu()[1]}
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data
    ids[0, 0] = 29  # bound memory is read at each run
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output(
        "y", own := ort.OrtValue.ortvalue_from_shape_and_type(y.shape, np.float32)
    )
    session.run_with_iobinding(binding)
    direct = ort.IOBinding(session)  # as Optimum makes it
    direct.bind_cpu_input("ids", call(1, 4)["ids"])
    direct.bind_output("y")
    session.run_with_iobinding(direct)
    found["direct"] = direct.copy_outputs_to_cpu()[0]
    done = threading.Event()
    session.run_async(
        ["y"],
        call(3, 9),
        lambda out, into, fault: (into.update(late=out[0].copy()), done.set()),
        found,
    )
    assert done.wait(30)
    return found | {"again": own.numpy()}


def two_threads():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2  # its `run_async` needs them
    return options


def test_every_way_to_call_it_gives_the_engines_answers_and_is_recorded(folder, session, tmp_path):
    with collage.install(record=tmp_path):
        theirs = Session(folder / "m.onnx", two_threads())
    assert_same(every_way(session), every_way(theirs))
    shapes = {np.load(file)["ids"].shape for file in tmp_path.glob("*/*.npz")}
    assert shapes == {(1, 4), (1, 5), (2, 6), (2, 7), (3, 9)}
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        own, other = ([(p.name, p.type) for p in getattr(s, method)()] for s in (session, theirs))
        assert own == other
    session.set_providers(["CPUExecutionProvider"])
    session.disable_fallback()
    for method in ("get_providers", "get_provider_options", "end_profiling"):
        assert getattr(session, method)() == getattr(theirs, method)()


def test_a_kernel_writes_straight_to_bound_memory(session):
    from collage.runtime.executor.frame import empty_aligned

    y, feed = empty_aligned((2, 7, 24), np.dtype("f4")), call(2, 7)
    route, own = session.module.routed(feed)
    assert session.module.run_placed(route, own, {"y": y}, {})["y"] is y
    assert_same({"y": y}, {"y": expected(network(), feed)["y"]})


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, {"ids": np.zeros((1, 4), np.int32)}),
        (None, {"ids": np.zeros(4, np.int64)}),
        (None, {"ids": np.full((1, 4), 30)}),
        (None, call(1, 4) | {"other": np.zeros(1)}),
        (["z"], call(1, 4)),
    ],
)
def test_an_except_clause_for_the_engines_error_still_catches(folder, session, names, feed):
    with pytest.raises((ValueError, errors.InvalidArgument)) as theirs:
        Session(folder / "m.onnx").run(names, feed)
    with pytest.raises(theirs.type) as ours:
        session.run(names, feed)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), collage.InputError)


def test_a_session_on_a_module_is_one_of_the_engines(folder):
    session = collage.InferenceSession(path_or_bytes=folder / "m.collage")
    assert isinstance(session, Session) and isinstance(session, collage.InferenceSession)
    faults, done = [], threading.Event()
    session.run_async(None, {}, lambda out, _, fault: (faults.append(fault), done.set()), None)
    assert done.wait(30) and "'ids' is missing" in faults[0]
