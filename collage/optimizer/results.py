"""Finished optimizations in the cache, so that asking for the same one again takes a moment.

An entry is the module less the model's weights, which are taken from the model again.
"""

import contextlib
import importlib.metadata
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from collage import targets
from collage.backends import registry
from collage.cache import Cache, default_folder, digest, fingerprint
from collage.errors import ModuleFileError
from collage.optimizer.frontend.plan import Plan
from collage.runtime import host
from collage.runtime.format import archive
from collage.runtime.format.archive import Contents
from collage.runtime.source import hash_of
from collage.settings.options import Options

NOTE = (
    "This model was optimized with these settings before. The module and its figures are from "
    "the cache. To measure again, give another --seed."
)
_BORROWED = "weights_in_the_model"
_WORTH_KEEPING = 1 << 20
"""Bytes of weights. A smaller model is quick to optimize anyway."""
_MOST_BYTES = 64 << 20
_LIBRARIES = ("apache-tvm", "apache-tvm-ffi", "numpy", "onnx")


class Results:
    """For one request."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self._folder = options.cache_dir or default_folder()
        models = [m for part in plan.parts for m in (part.job.model, part.job.original)]
        self._weights = {n: a for m in (plan.whole, *models) if m for n, a in m.constants.items()}
        large = sum(getattr(a, "nbytes", 0) for a in self._weights.values()) >= _WORTH_KEEPING
        self._named = {k: v for k, v in plan.parts[0].job.model.metadata.items() if k == "file"}
        self._key = _key(plan, options) if large and _repeatable(plan, options) else None

    def recall(self) -> Contents | None:
        if self._key is None:
            return None
        with contextlib.closing(Cache(self._folder)) as cache:
            if (data := cache.artifact(self._entry(cache))) is None:
                return None
        with tempfile.TemporaryDirectory(prefix="collage-") as folder:
            (path := Path(folder, "module")).write_bytes(data)
            try:
                stored = archive.read(path)
                report = dict(stored.report)
                weights = {name: self._weights[name] for name in report.pop(_BORROWED)}
                weights |= {name: np.array(array) for name, array in stored.weights.items()}
            except (KeyError, ModuleFileError):
                return None
            report |= {"measured": 0, "cached": report["measured"] + report["cached"]}
            report["notes"] = [*report["notes"], NOTE]
            stored = replace(stored, metadata=stored.metadata | self._named)
            return replace(stored, weights=weights, objects=dict(stored.objects), report=report)

    def keep(self, contents: Contents) -> None:
        """Not one for a GPU, whose driver and libraries the key does not tell."""
        weights = contents.weights
        borrowed = [name for name in weights if self._weights.get(name) is weights[name]]
        own = {name: weights[name] for name in weights.keys() - set(borrowed)}
        size = sum(array.nbytes for array in own.values())
        if self._key is None or contents.target != "cpu" or size > _MOST_BYTES:
            return
        light = replace(contents, weights=own, report=contents.report | {_BORROWED: borrowed})
        with tempfile.TemporaryDirectory(prefix="collage-") as folder:
            archive.write(light, path := Path(folder, "module"))
            with contextlib.closing(Cache(self._folder)) as cache:
                cache.store_artifact(self._entry(cache), path.read_bytes())

    def _entry(self, cache: Cache) -> str:
        return f"result-{digest(self._key, cache.edition)}"


def _repeatable(plan: Plan, options: Options) -> bool:
    """Whether all that the result depends on can be told without running anything."""
    named = options.backends or ()
    return (
        all("source" in part.job.model.metadata for part in plan.parts)
        and all(isinstance(name, str) and name in registry.BUILT_IN for name in named)
        and options.cacheable
        and bool(named or not registry.plug_ins())
    )


def _key(plan: Plan, options: Options) -> str:
    calls = [call for part in plan.parts for call in (*part.job.samples, *part.job.held_out)]
    data = hash_of(
        value for call in (plan.fixed, *calls) for pair in call.items() for value in pair
    )
    packages = [*_LIBRARIES, *(p for entry in registry.BUILT_IN.values() for p in entry.packages)]
    processor = host.processor()
    return digest(
        plan.parts[0].job.model.metadata["source"],
        options.key,
        data,
        vars(processor) | {"flags": sorted(processor.flags)},
        targets.default(options),
        list(map(_version, packages)),
        fingerprint(Path(__file__).parents[1]),
    )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
