"""The built-in and the installed backends, and which of them take part in a run."""

import importlib
import importlib.metadata
import re
import warnings
from dataclasses import dataclass
from typing import Any

from collage import targets
from collage.errors import OptionError, UnavailableError, first_line
from collage.settings.options import Options

UNTUNED = "tvm"
ENTRY_POINTS = "collage.backends"


@dataclass(frozen=True)
class Entry:
    """Enough to list and choose a backend without importing it."""

    location: str
    targets: tuple[str, ...]
    summary: str
    engine: bool = False
    library: str | None = None
    """For a GPU backend, its file in `runtime.externals`, which can tell what is missing."""
    packages: tuple[str, ...] = ()
    """What a module that uses it needs installed."""

    def load(self) -> Any:
        module, name = self.location.split(":")
        return getattr(importlib.import_module(f"collage.backends.{module}"), name)()


BUILT_IN = {
    UNTUNED: Entry("untuned:Untuned", targets.NAMES, "untuned TVM, for what the others leave"),
    "tvm-tiled": Entry("tiled:Tiled", ("cpu",), "Collage's own register-tiled TVM kernels"),
    "tvm-tuned": Entry("tuned:Tuned", targets.NAMES, "TVM autotuning (MetaSchedule)"),
    "onednn": Entry("onednn:OneDnn", ("cpu",), "oneDNN's operators", packages=("onednn-cpu-gomp",)),
    "mkl": Entry("mkl:Mkl", ("cpu",), "MKL's matrix products", packages=("mkl",)),
    "openvino": Entry(
        "openvino:OpenVino", ("cpu",), "OpenVINO", engine=True, packages=("openvino",)
    ),
    "onnxruntime": Entry(
        "onnxruntime:OnnxRuntime", ("cpu",), "ONNX Runtime", engine=True, packages=("onnxruntime",)
    ),
    "cudnn": Entry(
        "cudnn:Cudnn",
        ("cuda",),
        "NVIDIA cuDNN",
        library="cudnn_graph",
        packages=("nvidia-cudnn-cu13", "nvidia-cudnn-frontend"),
    ),
    "cublas": Entry(
        "cublas:Cublas", ("cuda",), "NVIDIA cuBLASLt", library="cublas", packages=("nvidia-cublas",)
    ),
    "tensorrt": Entry(
        "tensorrt:TensorRt",
        ("cuda",),
        "NVIDIA TensorRT",
        engine=True,
        library="tensorrt",
        packages=("tensorrt-cu13",),
    ),
}


def plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    """Other packages' backends, by name. None is imported, and none replaces a built-in one."""
    points = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name.lower(): point for point in points if point.name.lower() not in BUILT_IN}


def load(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name].load()
    point = plug_ins()[name]
    try:
        backend = _instance(point.load())
        if backend.name != name:
            raise ValueError(f"it calls itself {backend.name!r}")
    except Exception as error:
        package = point.dist.name if point.dist else point.module
        raise UnavailableError(
            f"The plug-in {name} ({point.value}) does not load: {type(error).__name__}: "
            f"{first_line(error).rstrip('.')}. Repair or uninstall the package {package}."
        ) from error
    return backend


def _instance(given: Any) -> Any:
    """A backend from itself or its class, once it is seen to be whole."""
    from collage.backends.api import Backend

    if isinstance(given, type) and issubclass(given, Backend):
        try:
            given = given()
        except TypeError as error:
            raise OptionError(f"Cannot make the backend {given.__name__}: {error}.") from error
    if not isinstance(given, Backend):
        raise OptionError(f"A backend must be a name or a collage.Backend, not {given!r}.")
    name = getattr(given, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_.+-]*", name):
        raise OptionError(
            f"The backend {type(given).__name__} has the name {name!r}. "
            'Give it one of lower-case letters, digits and dashes, as in name = "my-library".'
        )
    return given


@dataclass(frozen=True)
class Lineup:
    """The backends of one run. Untuned TVM is always among them."""

    target: str
    backends: dict[str, Any]
    versions: dict[str, str]
    chosen: tuple[str, ...]
    """Those that compete for every node. Untuned TVM, if not one, only fills their gaps."""


def check_names(options: Options) -> None:
    """The part of choosing that needs no import, so that a typing error fails at once."""
    names = [item for item in options.backends or () if isinstance(item, str)]
    own = [item.name for item in options.backends or () if hasattr(item, "name")]
    for name in (*names, *options.pin.values()):
        if name not in BUILT_IN and name not in own and name not in plug_ins():
            known = ", ".join([*BUILT_IN, *plug_ins()])
            raise OptionError(f"Unknown backend {name!r}. Choose from: {known}.")
    if options.target is not None and options.target not in targets.NAMES:
        raise OptionError(
            f"Unknown target {options.target!r}. Choose from: {', '.join(targets.NAMES)}."
        )


def check_gpu(options: Options) -> None:
    """Refuse to start, before the model is read, if named backends lack the GPU or a library."""
    names = [name for name in options.backends or () if isinstance(name, str)]
    named = {name: BUILT_IN[name].library for name in names if name in BUILT_IN}
    if options.dry_run or options.target == "cpu" or not named or not all(named.values()):
        return
    from collage.runtime.cuda import api as cuda_api

    externals = (importlib.import_module(f"collage.runtime.externals.{n}") for n in named.values())
    try:
        cuda_api.require(cuda_api.gpu, *(external.library for external in externals))
    except UnavailableError as error:
        raise UnavailableError(
            f"Cannot run {' and '.join(named)} here. {error} --list shows the candidates anyway."
        ) from None


def choose(options: Options) -> Lineup:
    check_names(options)
    named = [load(b) if isinstance(b, str) else _instance(b) for b in options.backends or ()]
    names = [backend.name for backend in named]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"Two backends are named {twice[0]!r}. Rename one, or drop it.")
    target = _target(options, named)
    offered = named or _all_for(target)
    targets.check_precision(target, options)
    backends, versions, missing = {}, {}, []
    for backend in offered:
        try:
            versions[backend.name] = backend.probe()
        except UnavailableError as error:
            # A dry run for a device that is not here still shows what its backends would take.
            if options.dry_run and (named or (options.target and _fault(target))):
                versions[backend.name] = "not installed"
            elif named or backend.name in options.pin.values():
                missing.append(f"The backend {backend.name} cannot run: {error}")
            else:
                continue
        backends[backend.name] = backend
    if missing:
        raise UnavailableError("\n".join(missing))
    chosen = tuple(backends)
    if UNTUNED not in backends:
        backends[UNTUNED] = BUILT_IN[UNTUNED].load()
        versions[UNTUNED] = backends[UNTUNED].probe()
    for glob, name in options.pin.items():
        if name not in backends:
            raise OptionError(
                f"--pin {glob}={name} names a backend that is not taking part. "
                f"Add {name} to --backends."
            )
    return Lineup(target, backends, versions, chosen)


def _all_for(target: str) -> list[Any]:
    found = [entry.load() for entry in BUILT_IN.values() if target in entry.targets]
    for name in plug_ins():
        try:
            found.append(load(name))
        except UnavailableError as error:
            warnings.warn(f"{error} Meanwhile it is left out.", stacklevel=2)
    return [backend for backend in found if target in backend.targets]


def _target(options: Options, named: list[Any]) -> str:
    possible = [options.target] if options.target else list(targets.NAMES)
    for backend in named:
        if not set(possible) & set(backend.targets):
            raise OptionError(
                f"The backend {backend.name} runs on {' or '.join(backend.targets)}, but the "
                f"target is {' or '.join(possible)}. Name backends of one target."
            )
        possible = [name for name in possible if name in backend.targets]
    if len(possible) == 1:
        return possible[0]
    for name in options.pin.values():  # a pin names a backend too
        if name in BUILT_IN and len(BUILT_IN[name].targets) == 1:
            return BUILT_IN[name].targets[0]
    return targets.default(options)


def _fault(target: str) -> str | None:
    """What is missing for a target, or None."""
    try:
        targets.target_class(target)(Options()).probe()
    except UnavailableError as error:
        return str(error)
    return None


def survey() -> list[dict[str, Any]]:
    """Each backend, and whether it can be used here."""
    rows, faults = [], {target: _fault(target) for target in targets.NAMES}
    listed: dict[str, Any] = {name: (e.targets, e.summary) for name, e in BUILT_IN.items()}
    listed |= {name: ((), f"plug-in, {point.value}") for name, point in plug_ins().items()}
    for name, (own, summary) in listed.items():
        try:
            backend = load(name)
            own, version = [t for t in backend.targets if t in faults], backend.probe()
            if all(faults[target] for target in own):
                raise UnavailableError(faults[own[0]] if own else "It names no known target.")
            verdict = {"usable": True, "version": version, "reason": None}
        except UnavailableError as error:
            verdict = {"usable": False, "version": None, "reason": str(error)}
        row = {"name": name, "targets": list(own), "summary": summary}
        rows.append(row | {"unusable_on": {t: faults[t] for t in own if faults[t]}} | verdict)
    return rows
