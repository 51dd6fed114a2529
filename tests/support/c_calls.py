"""A module's C library, called with the same dicts of arrays as the module is."""

import ctypes
import weakref
from ctypes import byref, c_void_p

import numpy as np

from collage.runtime.format import archive
from collage.runtime.native.arrays import DTYPES, array_at, type_number
from collage.tools.cli import main


class Array(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )

    def numpy(self):
        """Over the library's own memory."""
        return array_at(self.data, tuple(self.shape[: self.rank]), DTYPES[self.type])


class Stream:
    def __init__(self, library, handle):
        self._library, self._handle = library, handle
        weakref.finalize(self, library.c.model_free_stream, handle)

    def run(self, inputs):
        return self._library._call(self._library.c.model_step, self._handle, inputs)

    __call__ = run

    def rewind(self, count):
        self._library._check(self._library.c.model_rewind(self._handle, ctypes.c_int64(count)))

    def fork(self):
        self._library._check(self._library.c.model_fork(self._handle, byref(other := c_void_p())))
        return Stream(self._library, other)


class Library:
    def __init__(self, contents, folder, threads=0):
        archive.write(contents, path := folder / "model.collage")
        assert main(["bundle", str(path), "--c", "-o", str(folder)]) == 0
        self.contents, self.c, self.model = (
            contents,
            ctypes.CDLL(folder / "libmodel.so"),
            c_void_p(),
        )
        self.c.model_error.restype = ctypes.c_char_p
        self._check(self.c.model_load(bytes(folder / "model.weights"), threads, byref(self.model)))
        self._check(self.c.model_new_context(self.model, byref(context := c_void_p())))
        self.run = lambda inputs: self._call(self.c.model_run, context, inputs)

    def stream(self, last=False):
        self._check(self.c.model_new_stream(self.model, last, byref(stream := c_void_p())))
        return Stream(self, stream)

    def _call(self, function, caller, inputs):
        specs, results = self.contents.inputs, self.contents.program.outputs
        given, made = (Array * len(specs))(), (Array * len(results))()
        for at, spec in enumerate(specs):
            if (x := inputs.get(spec.name)) is not None:
                shape = (ctypes.c_int64 * np.ndim(x))(*x.shape)
                given[at] = Array(x.ctypes.data, shape, x.ndim, type_number(x.dtype.name))
        self._check(function(caller, given, len(given), made, len(made)))
        return {spec.name: y.numpy() for spec, y in zip(results, made, strict=True) if y.type}

    def _check(self, code):
        if code:
            raise ValueError(f"{code}: {self.c.model_error().decode()}")
