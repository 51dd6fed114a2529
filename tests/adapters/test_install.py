"""A program that makes its own sessions is recorded, and then served, with one line added."""

import copy
import gc
import multiprocessing
import pickle
import threading
import warnings
import weakref

import numpy as np
import onnx
import pytest
from models import assert_same, expected, normal, ort, parse, python
from places import RELEASED

import collage
from collage.tools.cli import main

Session = ort.InferenceSession  # as a library has it that was imported before the install
errors = ort.capi.onnxruntime_pybind11_state


def network(seed=0):
    text = """g (int64[?,?] ids, float[1] gain) => (float[?,?,24] y, float[?,?,16] e) {
        e = Gather(table, ids)  p = MatMul(e, w)  y = Mul(p, gain) }"""
    return parse(text, table=normal(30, 16), w=normal(16, 24, seed=seed), gain=np.full(1, 2, "f"))


def call(rows, length):
    return {"ids": np.random.default_rng(length).integers(30, size=(rows, length))}


def answers(session, feed):
    return dict(zip("ye", session.run(None, feed), strict=True))


def is_served(session):
    assert isinstance(session, collage.InferenceSession) == hasattr(session, "module")
    return hasattr(session, "module")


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
    assert 48 <= len(files) <= 54
    assert {path.stat().st_mode & 0o077 for path in (folder / "calls").glob("*/*")} == {0}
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
    assert subclass.module.stats["calls"] == 1 and not is_served(other)
    assert Session.__init__ is before and not is_served(Session("m.onnx"))


def test_what_cannot_be_served_gives_one_warning_and_the_engines_session(
    folder, tmp_path, monkeypatch
):
    def opened(module, model):
        with warnings.catch_warnings(record=True) as seen, collage.install(module):
            warnings.simplefilter("always")
            assert not any(is_served(Session(model)) for _ in range(2))
        (only,) = seen
        with pytest.raises(collage.ModuleFileError, match="cannot be used"):
            with collage.install(module, strict=True):
                Session(model)
        return str(only.message)

    onnx.save(network(1), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    onnx.save(network(2), tmp_path / "new.onnx")
    (tmp_path / "cut.collage").write_bytes((folder / "m.collage").read_bytes()[:999])
    assert "m.data has changed" in opened(folder, tmp_path / "m.onnx")
    assert "not the file that it was made from" in opened(folder, tmp_path / "new.onnx")
    assert "does not say which file" in opened(RELEASED / "fixed.collage", RELEASED / "fixed.onnx")
    assert "damaged" in opened(tmp_path / "cut.collage", folder / "m.onnx")
    assert "holds no .collage" in opened(folder / "calls", folder / "m.onnx")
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
    found["lists"] = session.run(["e"], {"ids": [[1, 2, 3, 4]], "gain": np.full(1, 3, "f")})[0]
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
    found["vector"] = direct.get_outputs_as_ortvaluevector()[0].numpy().copy()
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
    for method in ("get_providers", "get_provider_options", "end_profiling", "get_tuning_results"):
        assert getattr(session, method)() == getattr(theirs, method)()
    for method in ("get_input_memory_infos", "get_output_memory_infos"):
        own, other = (
            [(m.name, m.device_id) for m in getattr(s, method)()] for s in (session, theirs)
        )
        assert own == other
    assert [each.ep_name for each in session.get_input_epdevices()] == ["CPUExecutionProvider"]
    assert isinstance(session.get_session_options(), ort.SessionOptions)
    assert session.module.stats == {"calls": 7, "fallback_calls": 0, "guarded_calls": 0}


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


class Portable(Session):
    """As libraries write one, with names of its own that a session might have used."""

    def __init__(self, path):
        super().__init__(path)
        self.path, self.module, self._outputs, self._run = path, "theirs", None, None

    def __reduce__(self):
        return type(self), (self.path,)


class Explicit(collage.InferenceSession):
    def __init__(self, path):
        super().__init__(path)
        self.path, self.module = path, "theirs"

    def __reduce__(self):
        return type(self), (self.path,)


def test_a_subclass_keeps_its_class_and_its_names(folder, tmp_path):
    wanted = expected(network(), feed := call(1, 5))
    for settings in ({"record": tmp_path}, {}):
        with collage.install(*([] if settings else [folder]), **settings) as installed:
            for own in (Portable(folder / "m.onnx"), Explicit(folder / "m.collage")):
                for twin in (own, pickle.loads(pickle.dumps(own)), copy.deepcopy(own)):
                    assert (type(twin), twin.module) == (type(own), "theirs")
                    assert_same(answers(twin, feed), wanted)
            assert type(Portable(folder / "m.onnx")) is Portable
    assert installed.stats == {"m.onnx": {"calls": 3, "fallback_calls": 0, "guarded_calls": 0}}
    assert len(list(tmp_path.glob("*/*.npz"))) == 3


@pytest.mark.filterwarnings("ignore")
def test_the_counts_outlast_the_sessions_and_include_what_the_engine_served(folder):
    with collage.install(folder) as installed:
        served, refused = Session(folder / "m.onnx"), Session(folder / "m.onnx", unknown=1)
    for session, feed in ((served, call(1, 5)), (served, call(40, 5)), (refused, call(1, 5))):
        session.run(None, feed)
    assert pickle.loads(pickle.dumps([v for k, v in vars(refused).items() if "collage" in k])) == [
        []
    ]
    module = weakref.ref(served.module)
    del served
    gc.collect()
    assert module() is None
    assert installed.stats == {"m.onnx": {"calls": 3, "fallback_calls": 1, "guarded_calls": 0}}


OTHER = ort.OrtValue.ortvalue_from_numpy(normal(16, 24, seed=7))


@pytest.mark.parametrize(
    ("give", "doubt"),
    [
        (lambda o: o.add_initializer("w", OTHER), "add_initializer"),
        (lambda o: o.add_external_initializers(["w"], [OTHER]), "add_external_initializers"),
        (lambda o: o.add_session_config_entry("next.year", "1"), "the config entry 'next.year'"),
        (lambda o: setattr(o, "optimized_model_filepath", "/dev/null"), "optimized_model_filepath"),
        (lambda o: o.add_session_config_entry("session.intra_op.allow_spinning", "0"), None),
        (lambda o: setattr(o, "enable_cpu_mem_arena", False), None),
    ],
)
def test_only_options_that_are_known_to_be_harmless_are_served(folder, give, doubt):
    with warnings.catch_warnings(record=True) as seen, collage.install(folder):
        warnings.simplefilter("always")
        give(options := ort.SessionOptions())
        session = Session(folder / "m.onnx", options)
    assert [doubt in str(each.message) for each in seen] == ([True] if doubt else [])
    assert is_served(session) == (doubt is None)
    feed = call(2, 5)
    assert_same(answers(session, feed), answers(Session(folder / "m.onnx", options), feed))


def adapted(path, gain):
    form, adapter = ort.AdapterFormat(), ort.LoraAdapter()
    form.set_parameters({"gain": ort.OrtValue.ortvalue_from_numpy(np.full(1, gain, "f"))})
    form.export_adapter(str(path))
    adapter.Load(str(path))
    (options := ort.RunOptions()).add_active_adapter(adapter)
    return options, adapter


def test_a_call_with_an_adapter_is_left_to_the_engine(folder, tmp_path):
    (options, _kept), feed = adapted(tmp_path / "a.onnx_adapter", 5), call(1, 5)
    with collage.install(folder) as installed:
        session = Session(folder / "m.onnx", shared := two_threads())
    shared.add_initializer("w", OTHER)  # for a later session, and not for this one
    with pytest.warns(UserWarning, match="add_active_adapter"):
        got = session.run(["y"], feed, options)[0]
    assert_same({"y": got}, {"y": 2.5 * session.run(["y"], feed, ort.RunOptions())[0]})
    assert installed.stats["m.onnx"] == {"calls": 2, "fallback_calls": 1, "guarded_calls": 0}
    with collage.install(folder, strict=True), pytest.raises(collage.OptionError, match="adapter"):
        Session(folder / "m.onnx").run(None, feed, options)
    with pytest.raises(collage.InputError, match="Pass its weights as inputs"):
        collage.InferenceSession(folder / "m.collage").run(None, feed, options)


@pytest.mark.filterwarnings("ignore:.*is not used")
def test_a_method_that_is_not_known_hands_the_session_to_the_engine(folder):
    with collage.install(folder) as installed:
        session, theirs = (Session(folder / "m.onnx", two_threads()) for _ in "ab")
    session.set_tuning_results([])
    assert_same(every_way(session), every_way(theirs))
    assert installed.stats["m.onnx"] == {"calls": 14, "fallback_calls": 7, "guarded_calls": 0}


EARLY = """
import numpy as np, onnxruntime as ort, collage, pytest, warnings
warnings.simplefilter("ignore")
plain, shared, injected, lora = *(ort.SessionOptions() for _ in "abc"), ort.RunOptions()
other = ort.OrtValue.ortvalue_from_numpy(np.full(2, 7, "f"))
shared.add_initializer("w", other), injected.add_external_initializers(["w"], [other])
(adapter := ort.LoraAdapter()).Load("a.onnx_adapter"), lora.add_active_adapter(adapter)
with pytest.raises(collage.OptionError, match="other weights, from add_initializer"):
    collage.InferenceSession("m.collage", shared)
collage.install("m.collage")
for options, run in ((plain, None), (shared, None), (plain, lora)):
    session = ort.InferenceSession("m.onnx", options)
    print(hasattr(session, "module"), session.run(None, {"x": [1.0, 1.0]}, run)[0][0])
with pytest.raises(Exception, match="non-external|not.*external"):  # as without Collage
    ort.InferenceSession("m.onnx", injected)
"""


def test_options_that_were_made_before_the_install_are_looked_into(tmp_path):
    text = """g (float[2] x, float[1] gain) => (float[2] y) {
        p = Mul(x, w)  y = Mul(p, gain) }"""
    onnx.save(parse(text, w=np.full(2, 3, "f"), gain=np.full(1, 2, "f")), tmp_path / "m.onnx")
    collage.optimize(tmp_path / "m.onnx", backends="tvm", search="op").save(tmp_path / "m.collage")
    adapted(tmp_path / "a.onnx_adapter", 5)
    done = python("-c", EARLY, cwd=tmp_path)
    assert done.stdout.split() == ["True", "6.0", "False", "14.0", "True", "15.0"], done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("providers", "served"),
    [
        (["AzureExecutionProvider", ("CPUExecutionProvider", {"device_id": 1})], True),
        (["NoSuchExecutionProvider", "CPUExecutionProvider"], True),
        ([("CUDAExecutionProvider", {"device_id": 1})], False),
        ([("CPUExecutionProvider", {"next_year": 1})], False),
    ],
)
def test_a_module_for_the_cpu_serves_only_a_session_that_would_run_there(folder, providers, served):
    with collage.install(folder):
        assert is_served(Session(folder / "m.onnx", providers=providers)) == served
