"""A process may fork while another of its threads is inside a compiled function."""

import contextlib
import faulthandler
import logging
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytorch_support import compiler, same, stays, torch  # noqa: F401 - `compiler` is a fixture

import collage
from collage.adapters.pytorch import weights

SECONDS = 20


def in_a_child(function):
    def watched():
        faulthandler.dump_traceback_later(SECONDS - 1, exit=True, file=sys.__stderr__)
        function()

    child = multiprocessing.get_context("fork").Process(target=watched)
    child.start()
    child.join(SECONDS)
    child.kill()
    assert child.exitcode == 0


@contextlib.contextmanager
def held_up(owner, name, call):
    """Runs `call` on another thread, which stops in `owner.name` until the given event is set."""
    original, inside, resume = getattr(owner, name), threading.Event(), threading.Event()

    def pause(*arguments, **keywords):
        if not inside.is_set():
            inside.set()
            assert resume.wait(SECONDS)
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, pause)
        running = pool.submit(call)
        try:
            assert inside.wait(SECONDS)
            yield resume
        finally:
            resume.set()
        running.result(SECONDS)


@pytest.fixture
def model():
    return torch.nn.Linear(4, 3).requires_grad_(False)


@pytest.fixture
def call(compiled, model):
    fast, x = compiled(model), torch.randn(2, 4)
    return lambda: same(fast(x), model(x))


def test_while_it_is_hashing_a_weight_or_just_running(compiled, model, monkeypatch):
    def served():
        call()
        assert compiled.calls[0] > 2

    # The thread that keeps running skips PyTorch's guards, whose own lock a fork can catch held.
    backend, direct = torch._dynamo.lookup_backend("collage"), []

    def noting(graph, inputs, **options):
        function = backend(graph, inputs, **options)
        direct.append(lambda: function(*inputs))
        return function

    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "collage", noting)
    fast, x = compiled(model), torch.randn(2, 4)

    def call():
        same(fast(x), model(x))

    call()
    model.weight.data.mul_(1)
    with held_up(weights.xxhash, "xxh3_128_hexdigest", call):
        in_a_child(served)
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [direct[0]() for _ in iter(done.is_set, True)])
        try:
            for _ in range(5):
                in_a_child(served)
        finally:
            done.set()
        running.result(SECONDS)
    assert len(compiled.built) == 1


def test_while_it_is_optimizing(call):
    def in_pytorch():
        with stays("forked while another thread was optimizing"):
            call()

    with held_up(collage, "optimize", call):
        in_a_child(in_pytorch)
    in_a_child(call)


def test_while_it_is_tracing_the_fork_waits(call):
    stderr = sys.stderr

    def untouched():
        assert sys.stderr is stderr and not logging.root.manager.disable
        with contextlib.suppress(UserWarning):  # the thread may have gone on to optimize
            call()
        call()

    with held_up(torch.export, "export", call) as resume:
        threading.Timer(0.2, resume.set).start()
        in_a_child(untouched)
