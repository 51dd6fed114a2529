"""`collage optimize`, for one model or for every model in a recording."""

import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import collage
from collage.api.optimize import REPORT_NAME
from collage.errors import CollageError, ModelError, OptionError, SpeedupError
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.report import terminal
from collage.optimizer.workloads import PREFIX
from collage.runtime import recording, source
from collage.runtime.files import destination
from collage.settings.options import DECLARED, Options
from collage.tools.outputs import check_output
from collage.workers import interrupts

Flags = dict[str, Any]

_LISTS = [name for name, each in DECLARED.items() if each.kind.many]
_NO_MODEL = (
    "Name one MODEL, as in: collage optimize model.onnx --dim batch=1. Or give a recording, as in: "
    "collage optimize --inputs calls -o modules"
)


def command(
    model: str | None, output: str | None, config: Path | None, listed: bool, **flags: Any
) -> str:
    flags |= {"dry_run": True} if listed else {}
    model = model or _take_model([words for key in _LISTS for words in flags[key] or ()])
    flags |= {key: list(chain(*flags[key])) for key in _LISTS if flags[key]}
    if model is None:
        return _recorded(output, config, flags, listed)
    name = Path(model.removeprefix(PREFIX)).stem
    settings = _settings(model, config, flags)
    return _one(model, name, output, config, settings, REPORT_NAME, listed)[0]


def _settings(model: str | None, config: Path | None, flags: Flags) -> Flags:
    """A wrong one is refused here, before any folder is made."""
    if config:
        from collage.api.config.file import with_config

        flags = with_config(config, model, flags)
    Options.parse(**flags).check_together()
    return flags


def _one(
    model: str,
    name: str,
    output: str | None,
    config: Path | None,
    settings: Flags,
    report: str,
    listed: bool,
) -> tuple[str, bool]:
    """What to print, and whether the search was interrupted."""
    sources = (model, config, *Options.parse(**settings).inputs)
    if settings["report"]:
        settings = settings | {"report": destination(settings["report"], report)}
        check_output(settings["report"], *sources)
    if settings["dry_run"]:
        return terminal.listing(collage.optimize(model, progress=True, **settings), listed), False
    path = destination(output or f"{name}.collage", f"{name}.collage")
    check_output(path, settings["report"], settings["placement"], *sources)
    with interrupts.handled():
        try:
            module = collage.optimize(model, progress=True, **settings)
        except SpeedupError as error:
            print(terminal.summary(error.report or {}, ("Written", "nothing")), flush=True)
            raise
        module.save(path)
    written = "Written", f"{path} ({path.stat().st_size / 1e6:.1f} MB)"
    stopped = module.report["search"].get("stopped") == INTERRUPTED
    return terminal.summary(module.report, written), stopped


def _recorded(output: str | None, config: Path | None, flags: Flags, listed: bool) -> str:
    """One model's failure does not stop the others."""
    settings = _settings(None, config, flags)
    recordings = [each for each in Options.parse(**settings).inputs if isinstance(each, Path)]
    models: dict[str, dict[Path, Path]] = {}  # by hash: each folder of calls, with the model's file
    for each in recordings:
        if not (found := recording.models(each)):
            raise OptionError(f"{each} holds no recorded model. {_NO_MODEL}")
        for folder, file in found.items():
            models.setdefault(folder.name, {})[folder] = file
    if not models:
        raise OptionError(_NO_MODEL)
    if (output or "").endswith(".collage") and len(models) > 1:
        raise OptionError(f"The recording has {len(models)} models. Give -o a folder for them.")
    places = {"output": output, "report": settings["report"]}
    if len(models) > 1 or not (output or "").endswith(".collage"):
        places["output"] = f"{output or '.'}/"
    if len(models) > 1 and places["report"]:
        places["report"] = f"{places['report']}/"
    files = [max(own.values(), key=Path.is_file) for own in models.values()]
    names = [Path(name).stem for name in source.short_names(files, "-")]
    faults: dict[str, CollageError] = {}
    for name, file, (sha256, own) in zip(names, files, models.items(), strict=True):
        print(terminal.printable(f"{name}: {file}"), flush=True)
        try:
            if not (file.is_file() and source.digest(file).startswith(sha256)):
                raise ModelError(
                    f"{file} is missing, or has changed since its calls were recorded. Name the "
                    f"file that they were for: collage optimize MODEL --inputs {recordings[0]}"
                )
            given = flags | {"inputs": list(own), "report": places["report"]}
            given = _settings(str(file), config, given)
            text, stopped = _one(
                str(file), name, places["output"], config, given, f"{name}.json", listed
            )
        except CollageError as fault:
            if len(models) == 1:
                raise
            print(f"collage: {terminal.printable(f'{name}: {fault}')}", file=sys.stderr)
            faults[name], text, stopped = fault, "", False
        print(text, end="\n\n", flush=True)
        if stopped and name != names[-1]:
            raise KeyboardInterrupt
    if faults:
        worst = min(faults.values(), key=lambda fault: isinstance(fault, SpeedupError))
        raise type(worst)(f"No module was written for: {', '.join(faults)}. The causes are above.")
    return f"Models: {len(models)} of {len(models)} done."


def _take_model(lists: list[list[str]]) -> str | None:
    """A flag that takes several words takes the model too, if that comes next."""

    def is_model(word: str) -> bool:
        named = word.lower().endswith(".onnx") or word.startswith("workload:")
        return named or (
            os.access(word, os.R_OK)
            and Path(word).is_file()
            and not word.lower().endswith((".npz", ".npy"))
        )

    found = [words for words in lists if len(words) > 1 and is_model(words[-1])]
    if len(found) > 1:
        raise OptionError(_NO_MODEL)
    return found[0].pop() if found else None
