"""One conversation or recording. The native module keeps its state: see stream.cc."""

import copy
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collage.errors import InputError, RangeError
from collage.runtime import forks
from collage.runtime.native.arrays import Resident
from collage.runtime.native.library import native
from collage.runtime.serving import NativeModule
from collage.runtime.spec import Arrays


class Stream:
    """`module.stream()` makes one. Its calls take turns. Other streams' run beside or with them."""

    def __init__(
        self,
        module: NativeModule,
        step: Callable[[Mapping[str, object], int], Arrays],
        names: Sequence[str],
        last: bool,
    ) -> None:
        """`step` takes the inputs and the native stream. `names` are the inputs that are state."""
        self._step, self._names, self._lock = step, names, forks.Lock()
        self._module, self._last = module, last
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

    def rewind(self, count: int) -> None:
        """Forget the last `count` positions, as if they had never been given."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or abs(count) >= 2**63:
            raise InputError(f"rewind takes a number of positions, such as 3, not {count!r}.")
        with self._lock:
            if not native().rewind(self._address, operator.index(count)):
                self._to_host()
                native().rewind(self._address, operator.index(count))

    def fork(self) -> "Stream":
        """Another stream that goes on from the same state. Neither affects the other."""
        other = Stream(self._module, self._step, self._names, self._last)
        with self._lock:
            native().fork(self._address, other._address)
        return other

    def run(self, inputs: Mapping[str, object]) -> Arrays:
        """Run a step, and give the outputs that are not state. One that fails changes nothing."""
        with self._lock:
            try:
                return self._step(inputs, self._address)
            except RangeError as error:
                raise RangeError(f"{error} The stream is as it was.") from None

    def _to_host(self) -> None:
        for at in range(len(self._names)):
            value, _ = native().state(self._address, at) or (None, 0)
            if isinstance(value, Resident):
                native().set_state(self._address, at, np.ascontiguousarray(value.array))


def _copied(value: object, rows: int) -> object:
    if isinstance(value, Resident):
        return np.asarray(value.array)
    if isinstance(value, np.ndarray):
        return np.array(value if rows < 0 else value[..., :rows, :])
    return copy.deepcopy(value)


def _drop(address: int, module: NativeModule) -> None:
    """The module has to outlast it."""
    native().drop_stream(address)
