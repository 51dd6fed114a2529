"""The stages of the GPU check.

This process never touches the GPU, and never imports the compiler. Modules are built in forked
copies of it, several at once, and run one at a time in a worker that starts again after a fault.
"""

import functools
import hashlib
import importlib
import importlib.util
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import collage
from collage.backends import registry
from collage.cache import default_folder, digest
from collage.errors import CollageError, UnavailableError, first_line
from collage.runtime import host
from collage.runtime.cuda import api as cuda_api
from collage.runtime.format import archive
from collage.workers import forked
from collage.workers.scratch import local_worker, scratch

from . import features as gpu_features
from . import libraries as gpu_libraries
from . import offline as gpu_offline
from . import serving as gpu_serving
from . import verify as gpu_verify
from .cases import Case, Mixture, Sketch, activations_of_nan, mixed
from .results import DECLINED, FAILED, OK, SKIPPED, Results
from .verify import NarrowEdges

STAGES = {"libraries": 1.0, "optimize": 5.0, "benchmark": 4.0}
STAGES |= {"mixed": 2.0, "patterns": 4.0, "serving": 1.0, "ranges": 3.0, "features": 2.0}
"""Each one's minutes. The first 10 give the table, and the rest say where a fault lies."""
_RUN_SECONDS = 180.0  # after which a small module has hung
_UNLIMITED = 1e6  # seconds, for what only the stage's own limit should stop
_RIVALS = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime", "torch": "PyTorch"}
_Buildable = Case | Mixture | NarrowEdges


@dataclass(frozen=True)
class Settings:
    cases: list[Case]
    models: list[str]
    dims: list[str]
    backends: str | None
    precision: str
    rounds: int
    absent: cuda_api.Gpu | None
    """With --no-gpu, the GPU to build for."""

    @functools.cached_property
    def key(self) -> str:
        """It changes with the code, and with whatever else decides a result."""
        files = [*Path(collage.__file__).parent.rglob("*"), *Path(__file__).parent.glob("*.py")]
        code = hashlib.sha256()
        for path in sorted(p for p in files if p.is_file() and p.suffix not in (".pyc", ".so")):
            code.update(path.read_bytes())
        return digest(code.hexdigest(), self.dims, self.backends, self.precision, str(self.absent))


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    dims: list[str]
    flags: list[str]
    backends: list[str]
    """None of these may turn down all that it is asked about."""


class Check:
    """Each stage is a method."""

    def __init__(self, settings: Settings, results: Results) -> None:
        self._settings, self._results = settings, results
        self._on_gpu = settings.absent is None
        self._has_tensorrt = importlib.util.find_spec("tensorrt") is not None
        self._modules = default_folder() / "gpu-check"
        try:
            ((_, found),) = forked.run([lambda: settings.absent or cuda_api.gpu()], 1, _RUN_SECONDS)
        except UnavailableError as error:
            raise UnavailableError(f"{error} --no-gpu does all that needs no card.") from None
        if isinstance(found, Exception):
            raise CollageError(f"Asking the driver for its GPU {found}. Check nvidia-smi.")
        self._gpu = found

    def run(self, stages: Sequence[str], minutes: float | None) -> None:
        """They share `minutes`, and the time that one does not use goes to the next."""
        self._modules.mkdir(parents=True, exist_ok=True)
        shares = {name: share for name, share in STAGES.items() if name in stages}
        usual = sum(shares.values()) if self._on_gpu else _UNLIMITED / 60
        scale, deadline = 60 * (minutes or usual) / sum(shares.values()), time.monotonic()
        with scratch() as self._folder, local_worker() as self._worker:
            for name, share in shares.items():
                deadline += share * scale
                with self._results.stage(name, max(deadline - time.monotonic(), 1e-3)):
                    getattr(self, name)()

    def libraries(self) -> None:
        """each library loads, and its version"""
        where = f"{self._gpu.name}, {self._gpu.arch}" if self._on_gpu else "not asked for"
        self._results.add(OK if self._on_gpu else SKIPPED, "GPU", where)
        probes = gpu_libraries.probes(self._gpu.arch, self._on_gpu)
        for name in gpu_libraries.OPTIONAL:
            if importlib.util.find_spec(name) is None:
                self._results.add(SKIPPED, name, "not installed")
                del probes[name]
        for name, answer in _apart(probes, 1):
            self._results.add(FAILED if isinstance(answer, Exception) else OK, name, str(answer))

    def patterns(self) -> None:
        """each candidate of each pattern, alone, against ONNX Runtime"""
        self._check_built([case for case in self._settings.cases if not case.dims])

    def mixed(self) -> None:
        """modules that have every backend, and their replay as one CUDA graph, and a NaN's fate"""
        self._check_built([Mixture(False), Mixture(True), *map(NarrowEdges, ("fp16", "bf16"))])
        if self._on_gpu:
            self._optimize(self._small_model(""))
            for backend in ["cudnn", *["tensorrt"] * self._has_tensorrt]:
                self._follow_nan(backend)

    def serving(self) -> None:
        """pinned copies, pooled outputs, a caller's stream and tensors, and threads"""
        if not self._on_gpu:
            return self._results.add(SKIPPED, "serving", "it needs a card")
        if not (due := [name for name in gpu_serving.CHECKS if self._results.is_due(name)]):
            return None
        job = functools.partial(
            _build, Mixture(self._has_tensorrt), self._gpu, self._folder / "serving"
        )
        ((_, modules),) = _apart({"serving": job}, 1)
        if isinstance(modules, Exception):
            return self._results.add(FAILED, "serving", f"its module does not build: {modules}")
        for name in due:
            with self._results.unit(name):
                status, details = self._ask(gpu_serving.check, name, modules[0])
                self._results.add(status, name, details)
        return None

    def ranges(self) -> None:
        """patterns and mixed modules whose sizes vary"""
        cases = [case for case in self._settings.cases if case.dims]
        self._check_built(
            [Mixture(False, "1..8"), Mixture(True, "1..8"), NarrowEdges("fp16", "1..8"), *cases]
        )
        if self._on_gpu and cases:
            self._optimize(self._small_model("1..8"))

    def features(self) -> None:
        """a stream, an error budget, tuning, a profile, a bad index, a session, torch.compile"""
        if not self._on_gpu:
            return self._results.add(SKIPPED, "features", "it needs a card")
        due = filter(self._results.is_due, gpu_features.CHECKS)
        jobs = {n: functools.partial(gpu_features.check, n, self._folder / n) for n in due}
        for name, answer in _apart(jobs, len(jobs)):  # a process each, for its own faults
            with self._results.unit(name):
                status, details = (FAILED, str(answer)) if isinstance(answer, Exception) else answer
                self._results.add(status, name, details)
        return None

    def optimize(self) -> None:
        """`collage optimize` on each model, and the saved module's answers"""
        for model in self._models():
            if self._on_gpu:
                self._optimize(model)
            elif self._command(model, "optimize", model.source, *model.flags, "--dry-run"):
                self._results.add(OK, model.name, "a dry run lists its candidates")
        if not self._on_gpu:
            self._optimize(self._small_model(""))

    def benchmark(self) -> None:
        """the table: each saved module beside TensorRT, ONNX Runtime and PyTorch"""
        for model in (self._on_gpu and self._models()) or [self._small_model("")]:
            if self._results.is_due(model.name):
                with self._results.unit(model.name):
                    if self._saved(model).exists() or self._make(model):
                        self._race(model)

    def _check_built(self, cases: Sequence[_Buildable]) -> None:
        jobs, required = {}, {case.name: case.required for case in cases}
        for case in cases:
            if case.tensorrt and self._on_gpu and not self._has_tensorrt:
                self._results.add(SKIPPED, case.name, "TensorRT is not installed")
            elif self._results.is_due(case.name):
                folder = self._folder / case.name
                jobs[case.name] = functools.partial(_build, case, self._gpu, folder)
        for name, modules in _apart(jobs, max(host.cores() // 2, 1)):
            with self._results.unit(name):
                if isinstance(modules, Exception):
                    self._results.add(FAILED, name, f"it does not build: {modules}")
                else:
                    self._check_modules(name, modules, required[name])

    def _check_modules(self, case: str, modules: list[gpu_verify.Saved], required: bool) -> None:
        statuses = defaultdict(set)
        for saved in modules:
            if self._on_gpu:
                status, details = self._ask(gpu_verify.check, saved.path, saved.samples, saved.rtol)
            else:
                status, details = self._ask(gpu_offline.plan, saved.graphs, self._gpu)
            self._results.add(status, f"{case}: {saved.label}", details)
            statuses[" ".join(saved.label.split()[:2])].add(status)
        for place, seen in statuses.items():  # a library may decline one layout, but not all
            if required and seen == {DECLINED}:
                self._results.add(FAILED, f"{case}: {place}", "the library declined every variant")

    def _ask(self, job: Any, *arguments: Any, timeout: float = _RUN_SECONDS) -> tuple[str, str]:
        try:
            status, details = self._worker.call(job, *arguments, timeout=timeout)
        except CollageError as error:
            return FAILED, str(error)
        return status, details

    def _small_model(self, batches: str) -> Model:
        name, dims = ("ranged.onnx", [f"n={batches}"]) if batches else ("mixed.onnx", [])
        mixed(sketch := Sketch(), "n" if batches else 2)
        (path := self._folder / name).write_bytes(sketch.model().SerializeToString())
        flags = ["--search=op", *(f"--dim={dim}" for dim in dims)]
        if not self._on_gpu:
            return Model(name, str(path), dims, ["--target=cpu", *flags], [registry.UNTUNED])
        backends = ["cudnn", "cublas", *["tensorrt"] * self._has_tensorrt]
        flags += ["--target=cuda", f"--precision={self._settings.precision}"]
        return Model(
            name, str(path), dims, [*flags, *(f"--pin={b}/*={b}" for b in backends)], backends
        )

    def _follow_nan(self, backend: str) -> None:
        activations_of_nan(sketch := Sketch())
        (path := self._folder / f"nan-{backend}.onnx").write_bytes(
            sketch.model().SerializeToString()
        )
        flags = [f"--backends={backend}", f"--precision={self._settings.precision}", "--search=op"]
        model = Model(path.name, str(path), [], [*flags, "--no-race"], [backend])
        if self._results.is_due(model.name):
            with self._results.unit(model.name):
                if report := self._make(model):
                    status, details = self._ask(gpu_verify.check_nan, self._saved(model))
                    self._results.add(status, model.name, f"{gpu_verify.groups(report)}; {details}")

    def _models(self) -> list[Model]:
        settings, second = self._settings, "tensorrt" if self._has_tensorrt else "cublas"
        backends, dims = settings.backends or f"cudnn,{second}", settings.dims
        flags = [f"--backends={backends}", f"--precision={settings.precision}", "--target=cuda"]
        flags += [f"--dim={dim}" for dim in dims]
        return [Model(name, name, dims, flags, backends.split(",")) for name in settings.models]

    def _saved(self, model: Model) -> Path:
        """Outside the results, since it is large, and so that a later command finds it."""
        return self._modules / f"{_stem(model)}-{digest(self._settings.key, model.name)}.collage"

    def _optimize(self, model: Model) -> None:
        if not self._results.is_due(model.name):
            return
        with self._results.unit(model.name):
            if not (report := self._make(model)):
                return
            for subject, reason in gpu_verify.faults(report):
                self._results.add(FAILED, f"{model.name}: {subject}", reason)
            working = {name for names in report["supports"].values() for name in names}
            refusing = {row["backend"] for row in report["rejected"]}
            for name in refusing.intersection(model.backends) - working:
                self._results.add(FAILED, f"{model.name}: {name}", "it turned down every node")
            question = (self._saved(model), model.source, model.dims, report["tolerance"]["rtol"])
            status, details = self._ask(gpu_verify.check_against, *question, timeout=_UNLIMITED)
            status = FAILED if status == DECLINED else status
            self._results.add(status, model.name, f"{gpu_verify.groups(report)}; {details}")

    def _make(self, model: Model) -> dict[str, Any] | None:
        """Optimize a model as a user would, and give its report."""
        for older in self._modules.glob(f"{_stem(model)}-*.collage"):
            older.unlink()
        report = self._results.folder / f"{_stem(model)}.json"
        files = [f"--output={self._saved(model)}", f"--report={report}"]
        if not self._command(model, "optimize", model.source, *model.flags, *files):
            return None
        return dict(json.loads(report.read_text()))

    def _race(self, model: Model) -> None:
        module, rounds = str(self._saved(model)), f"--rounds={self._settings.rounds}"
        timing = ["benchmark", module, rounds, "--json"]
        text, error = self._run(model, *timing, f"--against={model.source}")
        if "nothing to compare with" in error:
            self._left_out(f"{model.name}: rivals", error)
            text, error = self._run(model, *timing)
        if error:
            return self._results.add(FAILED, model.name, error)
        result, report = json.loads(text), archive.read(Path(module)).report
        own = f"{result['latency_ms']['p50']:.3f}"
        self._results.add(OK, f"{model.name}: collage", f"{own} ms")
        for name, why in result.get("left_out", {}).items():
            self._left_out(f"{model.name}: {name}", why)
        device, precision = (report["environment"][key] for key in ("device", "precision"))
        row = {"Model": model.name, "Device": device, "Precision": precision, "Collage": own}
        row |= dict.fromkeys(_RIVALS.values(), "left out") | {"Groups": gpu_verify.groups(report)}
        for name, peer in result.get("peers", {}).items():
            figures = f"{peer['ms']:.3f} ms, error {peer['relative_error']:.1e}"
            details = "; ".join(filter(None, [figures, peer.get("settings")]))
            self._results.add(OK, f"{model.name}: {name}", details)
            row |= {_RIVALS[name]: f"{peer['ms']:.3f}"} if name in _RIVALS else {}
        return self._results.add_row(f"{model.name} {device} {precision}", row)

    def _left_out(self, subject: str, why: str) -> None:
        """A rival that is installed must run, or a win over the others would say too much."""
        broken = any(sign in why for sign in ("none of its settings", "crashed", "hung"))
        self._results.add(FAILED if broken else SKIPPED, subject, why)

    def _command(self, model: Model, *arguments: str) -> bool:
        if error := self._run(model, *arguments)[1]:
            self._results.add(FAILED, model.name, error)
        return not error

    def _run(self, model: Model, *arguments: str) -> tuple[str, str]:
        """What `collage ARGUMENTS` prints, and its error. Its log goes among the results."""
        with open(log := self._results.folder / f"{_stem(model)}.log", "a") as file:
            print("$ collage", *arguments, file=file, flush=True)
            command = [sys.executable, "-m", "collage", *arguments, "--debug"]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=file, text=True)
            file.write(done.stdout)
        if not done.returncode:
            return done.stdout, ""
        last = log.read_text(errors="replace").splitlines()[-1]
        return "", f"collage {arguments[0]} exits with {done.returncode}: {last} (see {log})"


def _apart(jobs: Mapping[str, Callable[[], Any]], processes: int) -> Iterator[tuple[str, Any]]:
    """Each job's name and its result or error, from forked processes, as they finish."""

    def guarded(job: Callable[[], Any]) -> Any:
        try:
            return job()
        except (CollageError, OSError) as error:  # which would end the other jobs too
            return RuntimeError(first_line(error))

    names, calls = list(jobs), [functools.partial(guarded, job) for job in jobs.values()]
    for index, result in forked.run(calls, processes, _UNLIMITED):
        yield names[index], result


def _build(case: _Buildable, gpu: cuda_api.Gpu, folder: Path) -> list[gpu_verify.Saved]:
    from . import modules as gpu_modules

    return gpu_modules.write(case, gpu, folder)


def _stem(model: Model) -> str:
    return Path(model.name.removeprefix("workload:")).stem
