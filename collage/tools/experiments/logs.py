"""An experiment's folder: what it has finished, and the files that are made from that."""

import contextlib
import fcntl
import importlib.util
import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from collage.api.config.schema import Settings
from collage.errors import OptionError
from collage.optimizer import workloads
from collage.runtime.files import replacing
from collage.tools.experiments import results
from collage.tools.experiments.build import Record
from collage.tools.experiments.matrix import Contest

FORMAT = 1
_PLOTS = ("latency.png", "speedup.png", "baselines.png", "optimize-time.png", "error.png")
_FILES = ("resolved.yaml", "environment.json", "results.json", "results.csv", "results.md")


class Logs:
    def __init__(self, folder: Path, title: str) -> None:
        self.folder, self._title = folder, title
        self._state = folder.resolve() / ".state"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this run alone, unless that would overwrite another's files."""
        try:
            taken = [name for name in (*_FILES, *_PLOTS) if (self.folder / name).exists()]
            if taken and not self._state.is_dir():
                raise OptionError(
                    f"{self.folder / taken[0]} is not from a run that can be resumed, and would "
                    "be overwritten. Choose another folder with -o."
                )
            self._state.mkdir(parents=True, exist_ok=True)
            lock = (self._state / "lock").open("w")
        except OSError as error:
            raise OptionError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another folder with -o."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OptionError(
                    f"An experiment is running in {self.folder}. Wait, or choose another with -o."
                ) from None
            yield

    def builds(self, contest: Contest) -> Path:
        """Where a contest's modules wait to be timed. It outlasts a change to the other cells."""
        return self._state / f"builds-{contest.contents}-{contest.batch}"

    def recall(self, contest: Contest) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._result(contest).read_bytes()))
        return None

    def remember(self, contest: Contest, result: dict[str, Any]) -> None:
        _write(self._result(contest), json.dumps(result))

    def write_settings(self, settings: Settings) -> None:
        """Every setting with its value, as a file that runs the same experiment."""
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.representer.sort_base_mapping_type_on_output = False
        data = settings.model_dump(warnings=False)
        for entry in data["models"]:
            if not entry["model"].startswith(workloads.PREFIX):
                entry["model"] = Path(entry["model"])
        yaml.dump(self._portable(data), text)
        _write(self.folder / "resolved.yaml", text.getvalue())

    def write_results(self, contests: Sequence[Contest]) -> list[Record]:
        """Everything that has ended so far, in the order of the settings. Older plots go."""
        for name in _PLOTS:
            (self.folder / name).unlink(missing_ok=True)
        ended = [result for contest in contests if (result := self.recall(contest))]
        rows = [row for result in ended for row in results.with_figures(result["rows"])]
        machines = {json.dumps(r["environment"]): r["environment"] for r in ended}
        environment = {
            "format": FORMAT,
            "machines": list(filter(None, machines.values())),
            "finished": max((r["finished"] for r in ended if "finished" in r), default=None),
        }
        whole = {"format": FORMAT, "title": self._title, "complete": len(ended) == len(contests)}
        _write(self.folder / "environment.json", json.dumps(environment, indent=1) + "\n")
        _write(self.folder / "results.json", json.dumps(whole | {"rows": rows}, indent=1) + "\n")
        _write(self.folder / "results.csv", results.as_csv(rows))
        _write(self.folder / "results.md", results.as_markdown(self._title, rows))
        return rows

    def write_plots(self, rows: Sequence[Record]) -> bool:
        """Whether matplotlib is there to draw them."""
        if importlib.util.find_spec("matplotlib") is None:
            return False
        from collage.tools.experiments.plots import draw

        for name, image in draw(self._title, rows):
            with replacing(self.folder / f"{name}.png") as file:
                file.write(image)
        return True

    def _result(self, contest: Contest) -> Path:
        return self._state / f"v{FORMAT}-{contest.key}.json"

    def _portable(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._portable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._portable(item) for item in value]
        return os.path.relpath(value, self._state.parent) if isinstance(value, Path) else value


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
