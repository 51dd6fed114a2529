"""One conversation or recording. The native module keeps its state: see stream.cc."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collage.errors import RangeError
from collage.runtime import forks
from collage.runtime.native.arrays import Resident
from collage.runtime.native.library import native
from collage.runtime.serving import NativeModule
from collage.runtime.spec import Arrays


class Stream:
    """`module.stream()` makes one. Its calls take turns, and other streams' run beside them."""

    def __init__(
        self,
        module: NativeModule,
        step: Callable[[Mapping[str, object], int], Arrays],
        names: Sequence[str],
        last: bool,
    ) -> None:
        """`step` takes the inputs and the native stream. `names` are the inputs that are state."""
        self._step, self._names, self._lock = step, names, forks.Lock()
        self._address: int = native().stream(module.address, bool(last))
        weakref.finalize(self, _drop, self._address, module).atexit = False

    @property
    def state(self) -> Arrays:
        """A copy of what the next call will be given, by input. Pass it to `run` to go on there."""
        with self._lock:
            kept = {name: native().state(self._address, at) for at, name in enumerate(self._names)}
            return {name: _copied(*pair) for name, pair in kept.items() if pair}

    def reset(self) -> None:
        """Forget the state. The next call is a first one."""
        with self._lock:
            native().reset(self._address)

    def run(self, inputs: Mapping[str, object]) -> Arrays:
        """Run a step, and give the outputs that are not state. One that fails changes nothing."""
        with self._lock:
            try:
                return self._step(inputs, self._address)
            except RangeError as error:
                raise RangeError(f"{error} The stream is as it was.") from None


def _copied(value: object, rows: int) -> object:
    if isinstance(value, Resident):
        return np.asarray(value.array)
    if isinstance(value, np.ndarray):
        return np.array(value if rows < 0 else value[..., :rows, :])
    return copy.deepcopy(value)


def _drop(address: int, module: NativeModule) -> None:
    """The module has to outlast it."""
    native().drop_stream(address)
