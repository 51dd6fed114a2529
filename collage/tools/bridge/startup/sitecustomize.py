"""Python runs this as it starts under `collage exec`, which may be any Python 3.

Nothing of Collage is imported until the program imports ONNX Runtime.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False  # importing `typing` would slow every program's start
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib import metadata

    Found = Iterable[metadata.Distribution]

_OWN = "collage", "tvm", "tvm_ffi", "ml_dtypes", "threadpoolctl", "typing_extensions"


class _Lender:
    """The last resort, for a program in an environment that has no Collage."""

    path = os.environ.get("COLLAGE_PATH", "").split("\n")

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, self.path) if name in _OWN else None

    def find_distributions(self, context: "metadata.DistributionFinder.Context") -> "Found":
        from importlib.metadata import DistributionFinder, MetadataPathFinder

        if not (context.name or "").startswith("apache"):  # by which tvm_ffi finds its library
            return ()
        own = DistributionFinder.Context(name=context.name, path=self.path)
        return MetadataPathFinder.find_distributions(own)


class _Watcher:
    searching = False

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "onnxruntime" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        sys.meta_path.append(_Lender())
        try:
            importlib.import_module("collage.adapters.session.environment").install()
        except (ImportError, SyntaxError) as error:
            text = f"{sys.executable} cannot import Collage ({error}). Install it there."
            if os.environ.get("COLLAGE_STRICT") == "1":
                raise RuntimeError(text) from error
            print(f"collage: warning: {text} ONNX Runtime serves by itself.", file=sys.stderr)


sys.meta_path.insert(0, _Watcher())
# This file hides any that the program has of the same name.
sys.path[:] = [each for each in sys.path if each != __file__.rpartition(os.sep)[0]]
_hidden = PathFinder.find_spec(__name__)
if _hidden and _hidden.loader:
    _self, sys.modules[__name__] = sys.modules[__name__], importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
