"""Collage's own CPU kernels: register tiles over packed weights, channels-last, with fused ends."""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import tvm

from collage.backends.api import Backend, Family, Kernel, Match, TirKernel, Variant
from collage.targets.base import Target

_FOLDER = Path(__file__).parent


class Tiled(Backend):
    name = "tvm-tiled"
    targets = ("cpu",)
    symbolic = True

    def probe(self) -> str:
        return str(tvm.__version__)

    def sources(self) -> Sequence[Path]:
        return [_FOLDER, _FOLDER.parent / "shared"]

    def families(self) -> Sequence[Family]:
        """Whichever the files in `families/` define."""
        files = pkgutil.iter_modules([str(_FOLDER / "families")])
        modules = (importlib.import_module(f"{__name__}.families.{file.name}") for file in files)
        values = (value for module in modules for value in vars(module).values())
        return list(dict.fromkeys(value for value in values if isinstance(value, Family)))

    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel:
        recipe = variant.settings
        count = recipe.build_count if recipe.count else None
        return TirKernel(recipe.arguments, recipe.build, False, count, recipe.notes)
