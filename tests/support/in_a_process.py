"""For test_pool.py: calls the module of a product by ones, in a process of some kind."""

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

import numpy as np
from waiting import until

import collage

ONES = np.ones((1024, 256), np.float32)


def on_a_thread(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    thread.join()
    return results[0]


def products(module, scale=1.0):
    """Their distinct elements, over enough calls for every thread to have had a share."""
    given = {"x": ONES * np.float32(scale)}
    return lambda: {
        float(y) for _ in range(20) for y in np.unique(module.run(given)["y"].view("i"))
    }


def flush_denormals(on):
    libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(state)
    state[7] = state[7] | 0x8040 if on else state[7] & ~0x8040
    libm.fesetenv(state)


def right(path):
    module = collage.load(path)
    assert products(module)() == {np.float32(256).view("i")}
    return module


def denormals(path):
    tiny = products(collage.load(path), 2.0**-140)
    kept = {np.float32(2.0**-132).view("i")}
    assert on_a_thread(lambda: (flush_denormals(True), tiny())[1]) == {0}
    for on in (False, True, False):
        flush_denormals(on)
        assert tiny() == ({0} if on else kept)


def pinned(path):
    cpus = os.sched_getaffinity(0)
    module = on_a_thread(lambda: (os.sched_setaffinity(0, [min(cpus)]), right(path))[1])
    workers = []
    for task in Path("/proc/self/task").iterdir():
        # The pinned thread has been joined, but Linux may still be ending it.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text() == "collage\n":
                workers.append(int(task.name))
    assert module.threads == 2 and workers
    assert all(len(os.sched_getaffinity(worker)) >= len(cpus) - 1 for worker in workers)
    # A worker leaves its caller's core by narrowing its CPUs until it next runs.
    until(lambda: all(os.sched_getaffinity(worker) == cpus for worker in workers), 10)


def nested(path):
    """From inside the program's own parallel region."""
    call, found = products(right(path)), []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(call()))
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(body, None, 2, 0)
    assert found == [{np.float32(256).view("i")}] * 2


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1])
