"""What a session or a call is given that could change its answers.

All that is not on these lists is a doubt. ONNX Runtime's option objects do not show what their
methods have added, so those methods are watched. An older object is tried on a tiny model.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from collage.runtime.externals import onnxruntime as engine

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
ADAPTER = "add_active_adapter"
NEW_WEIGHTS = {"add_initializer", "add_external_initializers", ADAPTER}
NEW_WEIGHTS |= {"add_external_initializers_from_files_in_memory"}

_HARMLESS_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_HARMLESS_MEMBERS = (
    *("get_*", "has_*", "log*", "profile_file_prefix", "set_load_cancellation_flag"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    *("execution_mode", "execution_order", "graph_optimization_level"),
    *("inter_op_num_threads", "intra_op_num_threads", "use_per_session_threads"),
    *("use_deterministic_compute", "only_execute_path_to_fetches", "terminate"),
)
HARMLESS_ENTRIES = (
    *("session.intra_op*", "session.inter_op*", "session.force_spinning_stop"),
    *("session.dynamic_block_base", "session.disable_prepacking", "session.use_env_allocators"),
    *("session.use_device_allocator_for_initializers", "session.x64quantprecision", DATA_FOLDER),
    *("memory.enable_memory_arena_shrinkage", "disable_synchronize_execution_providers"),
    "gpu_graph_id",
)
"""The bridge to other languages is given these too."""
_WRITING_FILES = {"enable_profiling": False, "optimized_model_filepath": ""}
_PROBE = bytes.fromhex("08073a191201675a090a012112040a02080162090a012112040a02080142040a00100d")
"""The ONNX model `g (float[] "!") => (float[] "!") {}`, which has no nodes."""

_NOTED: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
"""The doubts of each option object that has been watched from its start, or tried."""
_LATE: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
"""Those that have been seen of any other."""


@functools.cache
def watch() -> None:
    """From now on, note what option objects are given."""
    ort = engine.library()
    for kind in (ort.SessionOptions, ort.RunOptions):
        for name in ("__init__", *_doubtful(kind)):
            if callable(own := getattr(kind, name)):
                setattr(kind, name, _noting(name, own))


def doubts(options: Any, weights: Iterable[str]) -> set[str]:
    """Of a `SessionOptions`, for a model whose initializers have these names."""
    if not _is(options, "SessionOptions"):
        return set()
    if options in _NOTED:
        return _NOTED[options] | _changed(options)
    return _LATE.get(options, set()) | _changed(options) | _tried(options, weights)


def is_watched(options: Any) -> bool:
    return options is None or options in _NOTED


def doubts_of_keywords(keywords: Mapping[str, object]) -> set[str]:
    return {f"the keyword {name!r}" for name in keywords.keys() - _HARMLESS_KEYWORDS}


def doubts_of_run(options: Any) -> set[str]:
    """Of a `RunOptions`. One that ends the call has none, since nothing is answered."""
    if not _is(options, "RunOptions") or options.terminate:
        return set()
    if options not in _NOTED:
        watch()
        try:  # an adapter's weights arrive as inputs, which the probe lacks
            _probe(_one_thread()).run(None, {"!": np.zeros(1, np.float32)}, options)
            found = set()
        except Exception:  # ONNX Runtime's errors have no other base
            found = {ADAPTER}
        _NOTED[options] = found | _LATE.get(options, set())
    return _NOTED[options] | _changed(options)


def copy_of(options: Any) -> Any:
    """Of a `SessionOptions` with no doubts. Its owner may change the original later."""
    made = engine.library().SessionOptions()
    for name in _properties(type(made)) if options is not None else ():
        setattr(made, name, getattr(options, name))
    if folder := data_folder(options):
        made.add_session_config_entry(DATA_FOLDER, folder)
    return made


def data_folder(options: Any) -> str:
    try:
        return str(options.get_session_config_entry(DATA_FOLDER))
    except (AttributeError, RuntimeError):
        return ""


def _is(options: object, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), kind, ()))


def _noting(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def method(options: Any, *arguments: Any, **keywords: Any) -> Any:
        result = own(options, *arguments, **keywords)
        if name == "__init__":
            _NOTED[options] = set()
            return result
        noted = _NOTED[options] if options in _NOTED else _LATE.setdefault(options, set())
        if not name.endswith("_config_entry"):
            noted.add(name)
        elif not _listed(key := str(arguments[0]), HARMLESS_ENTRIES):
            noted.add(f"the config entry {key!r}")
        return result

    return method


def _listed(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _doubtful(kind: type) -> list[str]:
    return [name for name in dir(kind) if not _listed(name, ("_*", *_HARMLESS_MEMBERS))]


def _properties(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property)]


@functools.cache
def _defaults(kind: type) -> dict[str, object]:
    return {name: getattr(kind(), name) for name in _properties(kind) if name in _doubtful(kind)}


def _changed(options: Any) -> set[str]:
    theirs = next(kind for kind in type(options).__mro__ if "onnxruntime" in kind.__module__)
    return {name for name, usual in _defaults(theirs).items() if getattr(options, name) != usual}


def _one_thread() -> Any:
    options = engine.library().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def _probe(options: Any) -> Any:
    return engine.library().InferenceSession(
        _PROBE, options, enable_fallback=False, **{engine.OWN: True}
    )


def _tried(options: Any, weights: Iterable[str]) -> set[str]:
    """A session gives a copy of its options, and that refuses a second weight of one name."""
    if options.has_providers():
        return {"add_provider"}
    before = {name: getattr(options, name) for name in (*_WRITING_FILES, "log_severity_level")}
    try:
        for name, value in (_WRITING_FILES | {"log_severity_level": 4}).items():
            setattr(options, name, value)
        copy = _probe(options).get_session_options()
    except Exception as error:
        return {"add_external_initializers" if "initializer" in str(error) else "a config entry"}
    finally:
        for name, value in before.items():
            setattr(options, name, value)
    value = engine.library().OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    try:
        for name in set(weights):
            copy.add_initializer(name, value)
    except RuntimeError:
        return {"add_initializer"}
    return set()
