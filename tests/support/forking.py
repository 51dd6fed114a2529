"""For test_forks.py: forks at every stage of a module's life, and checks each child."""

import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import warnings

import numpy as np

warnings.simplefilter("ignore")
path, stages = sys.argv[1], sys.argv[2:]
inputs, answer = {"x": np.load("x.npy")}, np.load("y.npy")
modules = []


def check(module):
    np.testing.assert_allclose(module.run(inputs)["y"], answer, atol=1e-4)


def load():
    import collage

    return collage.load(path)


def fork(stage, again=True):
    """The child uses what it inherits, loads its own, forks in turn, and exits in the usual way."""
    if pid := os.fork():
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            print(f"after {stage}, a child ended with {code}", file=sys.stderr, flush=True)
            os._exit(1)
        return
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(200)  # which covers its exit too
    for module in modules:
        check(module)
    modules[:] = [load()]
    gc.collect()
    thread = threading.Thread(target=check, args=modules)
    thread.start()
    check(modules[0])
    thread.join()
    if again:
        fork(f"{stage} and another fork", again=False)
    sys.exit()


def fork_during(stage, work):
    began, done = threading.Event(), threading.Event()

    def repeat():
        while not done.is_set():
            began.set()
            work()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    began.wait()
    for pause in (0.001, 0.004, 0.02):
        done.wait(pause)
        fork(stage, again=False)
    done.set()
    thread.join()


for stage in stages:
    if stage == "openmp":  # as PyTorch leaves it, with a team that belongs to this thread
        body = ctypes.CDLL(None).getpid
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(body, None, 2, 0)
    elif stage == "pytorch":
        import torch

        torch.set_num_threads(2)
        (torch.ones(1 << 20).exp() @ torch.ones(1 << 20)).item()
    elif stage == "importing":
        importlib.import_module("collage")
    elif stage == "load":
        modules.append(load())
    elif stage == "run":
        check(modules[0])
    elif stage == "drop":
        modules.clear()
        gc.collect()
    if stage in ("importing", "loading"):
        fork_during(stage, load)
    elif stage == "running":
        fork_during(stage, lambda: check(modules[0]))
    else:
        fork(stage, again=stage == "run")
print("done")
