"""Constants with the same elements, as one."""

import hashlib

import numpy as np

from collage.optimizer.rewrites.rule import Rule, Stage
from collage.runtime.spec import NATIVE_DTYPES


class EqualConstants(Rule):
    stage = Stage.MERGE

    def apply(self) -> None:
        model, first = self.model, dict[object, str]()
        for name, array in list(model.constants.items()):
            if array.dtype.name in NATIVE_DTYPES:
                contents = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view("u1").data)
                twin = first.setdefault((array.dtype, array.shape, contents.digest()), name)
                if twin != name and not model.is_fixed(name):
                    model.redirect(name, twin)
                    del model.constants[name]
