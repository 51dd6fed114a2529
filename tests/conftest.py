import contextlib
import os

import pytest

from collage.api import optimize as api
from collage.optimizer.measure.hard_checks import HardChecker
from collage.optimizer.measure.measurer import Measurer
from collage.settings.options import Options
from collage.workers.scratch import keeping_worker

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests share one cost cache, which is not the user's. Downloaded models stay theirs."""
    with pytest.MonkeyPatch.context() as patch:
        home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{home}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def one_worker(request):
    """Starting one for each small model would take most of the time."""
    own = request.node.get_closest_marker("own_workers")
    with contextlib.nullcontext() if own else keeping_worker():
        yield


@pytest.fixture(autouse=True)
def own_kernels_are_right(monkeypatch):
    """Another candidate takes the place of one that is wrong, so nothing else would show it."""
    wrong, note, judge = [], Measurer._note, HardChecker._judge

    def seen(piece, cost):
        ours = type(getattr(piece, "backend", None)).__name__ in ("Tiled", "Untuned")
        if ours and "wrong values" in (cost.fault or ""):
            wrong.append((piece.match.pattern, piece.variant.name, cost.fault))
        return cost

    monkeypatch.setattr(Measurer, "_note", lambda self, *given: note(self, given[0], seen(*given)))
    monkeypatch.setattr(
        HardChecker, "_judge", lambda self, c, *rest: seen(c, judge(self, c, *rest))
    )
    yield wrong
    assert wrong == []


class Unraced(Options):
    @classmethod
    def parse(cls, **given):
        return Options.parse(**given | {"race": False})


@pytest.fixture(scope="module", autouse=True)
def no_verdict(request):
    """As if each `optimize` in this process had `race=False`: the engines are slow to start."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("shipped_defaults"):
            patch.setattr(api, "Options", Unraced)
        yield
