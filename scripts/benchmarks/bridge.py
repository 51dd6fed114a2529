"""Programs in other languages, from end to end, with and without the bridge.

    pip install sherpa-onnx silero-vad && apt-get install espeak-ng
    python -m scripts.benchmarks.bridge FOLDER node sherpa c --headers INCLUDE

INCLUDE has onnxruntime_c_api.h. Each program is recorded on some data, optimized from the recording
alone, and bundled. It then runs on other data with no Python on its path, in turns with itself on
ONNX Runtime. What is already in FOLDER is not made again. Run it with nothing else running.
"""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from collage.optimizer import workloads
from collage.tools import bridge
from scripts.benchmarks import shared
from scripts.benchmarks.shared import texts

HERE = Path(__file__).with_name("bridge_programs")
RECORDED, UNSEEN = 1, 0


@dataclass(frozen=True)
class Program:
    command: list[str | Path]
    """It is also given the file of its data, and one for its answers."""
    jobs: dict[str, Callable[[int, Path], object]]
    """Each writes some data, from a seed."""


def run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def installed(package: str, pattern: str) -> Path:
    files = importlib.metadata.files(package) or ()
    return next(Path(file.locate()) for file in files if file.match(pattern))


def node(folder: Path, headers: Path) -> Program:
    if not (folder / "node_modules").exists():
        run("npm", "install", "--prefix", folder, "--ignore-scripts", "@huggingface/transformers@4")

    def batches(count: int, size: int, fewest: int, most: int) -> Callable[[int, Path], object]:
        def write(seed: int, path: Path) -> None:
            own = texts(seed, count * size, fewest, most)
            path.write_text("\n".join("\t".join(own[at::count]) for at in range(count)))

        return write

    jobs = {"500 short queries": batches(500, 1, 3, 12), "256 passages": batches(32, 8, 40, 110)}
    script = shutil.copy(HERE / "embed.mjs", folder)
    return Program([shutil.which("node") or "node", script, shared.minilm().parents[1]], jobs)


def sherpa(folder: Path, headers: Path) -> Program:
    library = installed("sherpa-onnx-core", "libsherpa-onnx-c-api.so")
    flags = f"-I{library.parents[1] / 'include'}", f"-Wl,-rpath,{library.parent}"
    run("cc", "-O2", HERE / "speech.c", library, *flags, "-o", folder / "speech")

    def sound(seed: int, path: Path) -> None:
        run("espeak-ng", "-w", path, ". ".join(texts(seed, 300, 4, 12)))
        with wave.open(str(path)) as file:
            rate, samples = file.getframerate(), np.frombuffer(file.readframes(1 << 30), np.int16)
        places = np.arange(600 * 16_000) * rate / 16_000
        np.interp(places, np.arange(len(samples)), samples / 32768).astype(np.float32).tofile(path)

    model = installed("silero-vad", "silero_vad.onnx")
    return Program([folder / "speech", model], {"10 minutes of speech": sound})


def c(folder: Path, headers: Path) -> Program:
    library = folder / "libonnxruntime.so.1"
    shutil.copy(installed("onnxruntime", "libonnxruntime.so.*"), library)
    flags = f"-I{headers}", f"-Wl,-rpath,{folder}"
    run("cc", "-O2", HERE / "classify.c", library, *flags, "-o", folder / "classify")
    if not (model := folder / "resnet50.onnx").exists():
        model.write_bytes(workloads.build("resnet50").SerializeToString())

    def pictures(seed: int, path: Path) -> None:
        np.random.default_rng(seed).standard_normal((100, 3, 224, 224), np.float32).tofile(path)

    return Program([folder / "classify", model], {"100 pictures": pictures})


def prepare(program: Program, folder: Path) -> None:
    collage = sys.executable, "-m", "collage"
    calls, modules, answers = folder / "calls", folder / "modules", folder / "answers"
    is_recorded = calls.exists()
    for number, write in enumerate(program.jobs.values()):
        if not is_recorded:
            write(RECORDED, data := folder / f"data{number}")
            run(*collage, "exec", "--record", calls, "--", *program.command, data, answers)
            write(UNSEEN, data)
    if not any(modules.glob("*.collage")):
        shared.optimize("--inputs", calls, "-o", modules)
    run(*collage, "bundle", modules, "--onnxruntime", "-o", folder / "bundle")
    for number in range(len(program.jobs)):
        served = "exec", modules, "--strict", "--stats", folder / "stats.json", "--"
        run(*collage, *served, *program.command, folder / f"data{number}", answers)
        print(json.loads((folder / "stats.json").read_text()))


def race(program: Program, folder: Path, rounds: int) -> None:
    ours = {"LD_PRELOAD": str(folder / "bundle" / bridge.LIBRARY), "COLLAGE_STRICT": "1"}
    for number, name in enumerate(program.jobs):
        times = np.zeros((2, 2, rounds))  # with and without, of the work and of the whole process
        for turn in range(rounds):
            for side in (0, 1)[:: 1 - turn % 2 * 2]:
                command = *program.command, folder / f"data{number}", folder / f"answers{side}"
                started = time.perf_counter()
                work = subprocess.check_output(command, env={} if side else ours)
                times[side, :, turn] = float(work), 1e3 * (time.perf_counter() - started)
        got, want = (np.fromfile(folder / f"answers{side}", np.float32) for side in (0, 1))
        difference = np.abs(got - want).max() / np.abs(want).max()
        print(f"{folder.name}, {name}: {len(want)} numbers, which differ by {difference:.1e}")
        for what, own, its in zip(("work", "process"), *times, strict=True):
            medians = f"{np.median(own):.0f} ms, without {np.median(its):.0f} ms"
            print(f"  {what}: {medians}, {shared.speedup(its, own)}")


def main() -> None:
    programs = {each.__name__: each for each in (node, sherpa, c)}
    parser = shared.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="+", choices=programs)
    parser.add_argument("--headers", type=Path, default=Path("/usr/include/onnxruntime"))
    parser.add_argument("--rounds", type=int, default=5, help="with 0, nothing is timed")
    parser.add_argument("--prepared", action="store_true", help="only time what FOLDER has")
    options = parser.parse_args()
    for name in options.programs:
        (folder := options.folder.absolute() / name).mkdir(parents=True, exist_ok=True)
        program = programs[name](folder, options.headers)
        if not options.prepared:
            prepare(program, folder)
        if options.rounds:
            race(program, folder, options.rounds)


if __name__ == "__main__":
    main()
