"""Collage runs each part of a model on the backend that is measured to be fastest for it.

Names are imported on first use, so that loading a module never imports the compiler.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from collage.runtime import forks
from collage.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from collage.adapters.session import InferenceSession
    from collage.adapters.session.installing import install
    from collage.adapters.training import Trainer
    from collage.api.module import Module, load
    from collage.api.optimize import optimize
    from collage.backends.api import (
        Backend,
        Calibration,
        CatalogView,
        CKernel,
        Engine,
        ExternalKernel,
        FusionRule,
        Match,
        MeasurerView,
        Narrow,
        Pattern,
        PythonKernel,
        Refusal,
        TirKernel,
        Variant,
        View,
    )
    from collage.backends.dsl import anything, op, scalar
    from collage.backends.shared.engine import OnnxEngine
    from collage.errors import (
        CheckError,
        CollageError,
        InputError,
        ModelError,
        ModuleFileError,
        OptionError,
        RangeError,
        SpeedupError,
        UnavailableError,
        UsageError,
    )
    from collage.graph.form import Form
    from collage.graph.graph import Node
    from collage.graph.group import Group
    from collage.runtime.externals.region import Region
    from collage.targets.base import Target

__all__ = [
    "Backend",
    "CKernel",
    "Calibration",
    "CatalogView",
    "CheckError",
    "CollageError",
    "Engine",
    "ExternalKernel",
    "Form",
    "FusionRule",
    "Group",
    "InferenceSession",
    "InputError",
    "Match",
    "MeasurerView",
    "ModelError",
    "Module",
    "ModuleFileError",
    "Narrow",
    "Node",
    "OnnxEngine",
    "OptionError",
    "Pattern",
    "PythonKernel",
    "RangeError",
    "Refusal",
    "Region",
    "SpeedupError",
    "Target",
    "TirKernel",
    "Trainer",
    "UnavailableError",
    "UsageError",
    "Variant",
    "View",
    "anything",
    "install",
    "load",
    "op",
    "optimize",
    "scalar",
]
_RUNTIME = {"load": "api.module", "Module": "api.module", "InferenceSession": "adapters.session"}
_RUNTIME |= {"Region": "runtime.externals.region", "install": "adapters.session.installing"}
_RUNTIME |= {name: "errors" for name in __all__ if name.endswith("Error")}
_COMPILER = {"optimize": "api.optimize", "Trainer": "adapters.training"}
_COMPILER |= {"Form": "graph.form", "Group": "graph.group", "Node": "graph.graph"}
_COMPILER |= {"OnnxEngine": "backends.shared.engine", "Target": "targets.base"}
_COMPILER |= dict.fromkeys(("anything", "op", "scalar"), "backends.dsl")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'collage' has no attribute {name!r}")
    if name not in _RUNTIME and not importlib.util.find_spec("collage.optimizer"):
        from collage.errors import UnavailableError

        raise UnavailableError("This is a bundle, which only runs modules. Install Collage whole.")
    home = _RUNTIME.get(name) or _COMPILER.get(name, "backends.api")
    # A child that is forked in the middle of an import would wait for ever for its end.
    return getattr(forks.undisturbed(importlib.import_module, f"collage.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
