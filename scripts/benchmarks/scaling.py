"""A model, not a measurement, of the best speed-up that more cores could give a module.

    python -m scripts.benchmarks.scaling MODULE [--cores 16 64] [--loop-us 2] [--inputs X.npz]

The module runs on one thread, with each loop cut as the pool would cut it for that many cores.
Every piece is timed by the thread's CPU clock. The pieces are then dealt out as the pool deals
them. All that is outside a loop counts as serial, libraries and engines included.

Sharing memory bandwidth, moving values between cores' caches and slower clocks all count as free.
So does starting and ending a loop, unless --loop-us gives that a cost.
"""

import argparse
import ctypes
import heapq
import itertools
import tempfile
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import cast
from unittest import mock

import numpy as np

import collage
from collage.optimizer.report.profile import ProfileRow
from collage.runtime.context import Action
from collage.runtime.cpu.context import CpuContext
from collage.runtime.native import build
from collage.runtime.native.library import native
from collage.tools import benchmark

Shares = list[list[float]]
"""A loop: for each thread's share, the microseconds of its pieces."""

_BLANKS = 200


@dataclass(frozen=True)
class Step:
    serial_us: float
    loops: list[Shares]

    def modelled_us(self, loop_us: float) -> float:
        return self.serial_us + sum(span(loop) + loop_us * (len(loop) > 1) for loop in self.loops)


def span(shares: Shares) -> float:
    """When a loop ends, if each thread does its own share and then takes from the next's back."""
    left = [deque(share) for share in shares]
    free, end = [(0.0, seat) for seat in range(len(left))], 0.0
    while free:
        end, seat = heapq.heappop(free)
        if share := next(filter(None, left[seat:] + left[:seat]), None):
            heapq.heappush(free, (end + (share.popleft() if left[seat] else share.pop()), seat))
    return end


class Probe:
    """The pool's stand-in, in scaling_probe.cc."""

    def __init__(self) -> None:
        source = Path(__file__).with_name("scaling_probe.cc")
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            Path(file.name).write_bytes(build.compiled("-shared", f"-I{build.FOLDER}", str(source)))
            self._library = ctypes.CDLL(file.name)
        self._library.probe_in_loops.restype = ctypes.c_int64
        self._library.probe_start(_BLANKS)
        self._library.probe_launch(self._library.probe_blank, None, 0)
        self._clock_us = float(np.median(self._records()[:, 2])) / 1e3

    def as_the_pool(self) -> AbstractContextManager[object]:
        """For the kernels that are loaded meanwhile."""
        usual = native().entry

        def entry(name: str) -> int:
            own = getattr(self._library, f"probe_{name}", None)
            return (own and ctypes.cast(own, ctypes.c_void_p).value) or usual(name)

        return mock.patch.object(native(), "entry", entry)

    def run(self, calls: Sequence[Action], cores: int) -> tuple[np.ndarray, np.ndarray]:
        """Each piece's loop and share; and the microseconds of each, then of the serial rest."""
        self._library.probe_start(cores)
        whole = sum(cast(float, call()) for call in calls)  # in seconds, by the executor's clock
        records, serial = self._records(), whole * 1e6 - self._library.probe_in_loops() / 1e3
        return records[:, :2], np.append(records[:, 2] / 1e3 - self._clock_us, serial)

    def _records(self) -> np.ndarray:
        records = np.empty(self._library.probe_count(), np.int64)
        self._library.probe_read(ctypes.c_void_p(records.ctypes.data))
        return records.reshape(-1, 3)


def measure(
    probe: Probe, steps: Sequence[Sequence[Action]], teams: Sequence[int], runs: int
) -> dict[int, list[Step]]:
    """For each size of team. They take turns, and each time is its median over the runs."""
    found = defaultdict(list)
    for _, cores in itertools.product(range(1 + runs), teams):
        for number, calls in enumerate(steps):
            found[cores, number].append(probe.run(calls, cores))
    return {cores: [_step(found[cores, n][1:]) for n in range(len(steps))] for cores in teams}


def _step(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Step:
    *pieces, serial = np.maximum(np.median([times for _, times in runs], axis=0), 0).tolist()
    loops: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (loop, share), us in zip(runs[0][0].tolist(), pieces, strict=True):
        loops[loop][share].append(us)
    return Step(serial, [list(shares.values()) for shares in loops.values()])


def _name(row: ProfileRow) -> str:
    if row["kind"] == "conversion":
        return f"conversion to {row['to']}"
    return f"{row['pattern'][:32]} ({row['variant'] or row['backend']})"


def show(
    rows: Sequence[ProfileRow],
    alone: Sequence[Step],
    shared: Sequence[Step],
    cores: int,
    loop_us: float,
    most: int,
) -> None:
    """The speed-up, and the kinds of step that lose the most against an even split."""
    before, after = (np.array([s.modelled_us(loop_us) for s in own]) for own in (alone, shared))
    loops = sum(len(loop) > 1 for step in shared for loop in step.loops)
    print(
        f"\n{cores} cores: a modelled speed-up of {before.sum() / after.sum():.1f}, "
        f"from {before.sum() / 1e3:.2f} to {after.sum() / 1e3:.2f} ms, with {loops} shared loops"
    )
    kinds = defaultdict(list)
    for number, row in enumerate(rows):
        kinds[_name(row), tuple(sum(map(len, loop)) for loop in shared[number].loops)].append(
            number
        )
    lost = after - before / cores
    print(f"{'lost ms':>8} {'serial ms':>9} {'speed-up':>8} {'steps':>5}  step: its loops' pieces")
    for (name, pieces), own in sorted(kinds.items(), key=lambda kind: -lost[kind[1]].sum())[:most]:
        serial = sum(shared[number].serial_us for number in own)
        print(
            f"{lost[own].sum() / 1e3:8.3f} {serial / 1e3:9.3f} "
            f"{before[own].sum() / (after[own].sum() or 1):8.1f} {len(own):5}  "
            f"{name}: {' '.join(map(str, pieces)) or 'no loop'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("module", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--inputs", type=Path, help="a call (default: a made-up one)")
    parser.add_argument("--loop-us", type=float, default=0, help="a cost for each shared loop")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--steps", type=int, default=6, help="how many kinds of step to list")
    given = parser.parse_args()
    if given.runs < 1 or not all(1 <= cores <= 256 for cores in given.cores):
        parser.error("--runs must be 1 or more, and --cores from 1 to 256")
    probe = Probe()
    with probe.as_the_pool():
        module = collage.load(given.module, threads=1)
        if module.target != "cpu":
            parser.error("the module is not for a CPU")
        module.run(call := benchmark.call_for(module, given.inputs))
    rows = benchmark.steps_that_ran(module, call)
    context = module.instance(call)
    if not isinstance(context, CpuContext) or context.whole:
        parser.error("the module has no steps of its own: it is one engine's, or of format 1")
    calls = iter(context.calls())
    steps = [list(itertools.islice(calls, row["calls"])) for row in rows]
    found = measure(probe, steps, sorted({1, *given.cores}), given.runs)
    print("A model from one thread's times. Nothing was measured on more cores.")
    for cores in given.cores:
        show(rows, found[1], found[cores], cores, given.loop_us, given.steps)


if __name__ == "__main__":
    main()
