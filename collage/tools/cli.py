"""The command line. Results go to stdout and progress to stderr."""

import argparse
import difflib
import io
import json
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import collage
from collage.errors import CollageError, OptionError, SpeedupError, UsageError, first_line
from collage.optimizer.report import terminal
from collage.runtime.files import check_writable, destination, modules_in, replacing
from collage.runtime.recording import MEGABYTES, read_call
from collage.settings.declaration import SWITCH
from collage.settings.options import DECLARED, Options, flag_of
from collage.tools.outputs import check_output
from collage.workers import interrupts

_INTERRUPTED, _TERMINATED = 130, 143
_ALSO_SPELLED = {"--dims": "--dim", "--input": "--inputs", "--shapes": "--input-shapes"}


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    ours = words.index("--") if "--" in words and "exec" in words[:2] else len(words)
    settings = vars(_parser().parse_args([_usual_spelling(word) for word in words[:ours]]))
    if settings["command"] is _exec:
        settings["program"] = words[ours + 1 :]
    command, debug = settings.pop("command"), settings.pop("debug", False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if isinstance(result := command(**settings), int):
                return result
            print(result, flush=True)
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt as signal:
        print("collage: stopped. Any costs measured so far are in the cache.", file=sys.stderr)
        return _TERMINATED if isinstance(signal, interrupts.Terminated) else _INTERRUPTED
    except Exception as error:
        if debug:
            raise
        text = str(error)
        if not isinstance(error, CollageError):
            text = f"{type(error).__name__}: {first_line(error)}. --debug shows the traceback."
        print(f"collage: error: {terminal.printable(text)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3 if isinstance(error, SpeedupError) else 1
    return 0


def _usual_spelling(word: str) -> str:
    """A flag may be written as its keyword is."""
    flag, equals, value = word.partition("=")
    if not flag.startswith("--"):
        return word
    return _ALSO_SPELLED.get(flag, flag.replace("_", "-")) + equals + value


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"collage: warning: {terminal.printable(message)}", file=sys.stderr)


def _optimize(**flags: Any) -> str:
    from collage.tools import optimizing

    return optimizing.command(**flags)


def _run(module: Path, inputs: Path, output: str, threads: int | None) -> str:
    import numpy as np

    from collage.runtime.inputs import write_npz

    arrays = read_call(inputs)
    path = destination(output, f"{inputs.stem}.outputs.npz")
    check_output(path, module, inputs)
    results = collage.load(module, threads).run(arrays)
    for name, value in results.items():
        if not isinstance(value, np.ndarray):
            raise OptionError(
                f"The output {name!r} is no array, so .npz cannot hold it. Use collage.load."
            )
    with replacing(path) as file:
        write_npz(file, results)
    rows = [(name, f"{value.dtype}{list(value.shape)}") for name, value in results.items()]
    return terminal.table([*rows, ("Written", path)])


def _benchmark(as_json: bool, **options: Any) -> str:
    from collage.tools.benchmark import benchmark

    if options["trace"]:
        options["trace"] = destination(options["trace"], f"{options['module'].stem}.trace.json")
        check_output(options["trace"], options["module"], options["against"], options["inputs"])
    result = benchmark(**options)
    return json.dumps(result, indent=1) if as_json else terminal.benchmark(result)


def _inspect(module: Path, as_json: bool, html: str | None) -> str:
    from collage.runtime.format import archive

    contents = archive.read(module)  # runs none of its code
    if html:
        from collage.optimizer.report.html import page

        check_output(path := destination(html, f"{module.stem}.html"), module)
        with replacing(path) as file:
            file.write(page(contents, module.stem).encode())
        if not as_json:
            return f"Written {path}"
    if as_json:
        return json.dumps(contents.report, indent=1)
    return terminal.inspection(contents.report, contents.inputs, contents.program.outputs)


def _bundle(
    modules: list[Path], output: Path, as_c: bool, onnxruntime: bool, inputs: Path | None
) -> str:
    from collage.tools import bridge, bundle, c_library
    from collage.tools.bridge import bundling

    files = [file for path in modules for file in (modules_in(path) if path.is_dir() else [path])]
    if not files or (as_c and len(files) > 1):
        raise OptionError("Name a module, or a folder that has some. A C library takes only one.")
    if inputs and not as_c:
        raise OptionError("--inputs is for the example of a C library. Add --c, or drop it.")
    if as_c and onnxruntime:
        raise OptionError("--c and --onnxruntime are two kinds of bundle. Choose one.")
    if as_c:
        name = c_library.write(files[0], output, inputs)
        rows = [("Library", f"lib{name}.so, {name}.h and {name}.weights")]
        rows += [("Try", f"make -C {shlex.quote(str(output))} example")]
    elif onnxruntime:
        bundling.write(files, output)
        library = shlex.quote(str((output / bridge.LIBRARY).absolute()))
        rows = [("Modules", ", ".join(file.stem for file in files))]
        rows += [("Use", f"LD_PRELOAD={library} PROGRAM")]
    else:
        rows = [("Requires", ", ".join([bundle.write(file, output) for file in files][-1]))]
    return terminal.table([("Written", output), *rows])


def _exec(**settings: Any) -> int:
    from collage.tools.bridge import execute

    return execute.command(**settings)


def _backends(as_json: bool) -> str:
    from collage.backends.registry import survey

    return json.dumps(survey(), indent=1) if as_json else terminal.backends(survey())


def _workloads(name: str | None, output: str | None) -> str:
    from collage.optimizer import workloads

    if name is None:
        if output:
            raise OptionError(
                "-o needs a workload's name, as in: collage workloads resnet50 -o r.onnx"
            )
        return terminal.table((workloads.PREFIX + n, w.summary) for n, w in workloads.ALL.items())
    name = name.removeprefix(workloads.PREFIX)
    check_writable(path := destination(output or f"{name}.onnx", f"{name}.onnx"))
    data = workloads.build(name).SerializeToString()
    with replacing(path) as file:
        file.write(data)
    return f"Written {path}"


def _experiment(config: Path, output: Path | None, cluster: str | None) -> str:
    from collage.tools.experiments.runner import run

    return run(config, output or Path("logs", config.stem), cluster)


def _path(text: str) -> Path:
    return Path(text).expanduser()


class _Parser(argparse.ArgumentParser):
    """Its errors are one line that names the fix, with no usage above it."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        settings, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flags = self._option_string_actions
            near = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1, 0.7)
            hint = f". Did you mean {near[0]}?" if near else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return settings, unknown

    def error(self, message: str) -> NoReturn:
        if "COMMAND" in message:
            message += ". To start: collage optimize model.onnx"
        text = terminal.printable(message) + "." * (not message.endswith("?"))
        self.exit(2, f"{self.prog}: error: {text} See: {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False)
    common.add_argument(
        "--debug", action="store_true", default=argparse.SUPPRESS, help="show tracebacks"
    )
    parser = _Parser(
        "collage",
        parents=[common],
        description="Run each part of a model on the backend that measures fastest for it.",
    )
    parser.add_argument("--version", action="version", version=f"collage {collage.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, text: str, module: bool = False, as_json: bool = False) -> Any:
        sub = commands.add_parser(
            function.__name__[1:], help=text, description=text, parents=[common]
        )
        sub.set_defaults(command=function)
        if module:
            sub.add_argument("module", type=_path, metavar="MODULE.collage")
        if as_json:
            sub.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
        return sub.add_argument

    _optimize_flags(command(_optimize, "place a model, and write it as one module"))
    add = command(_run, "run a module on arrays from a file", module=True)
    add("--inputs", type=_path, required=True, metavar="X.npz")
    add("-o", "--output", required=True, metavar="Y.npz")
    add("--threads", type=int, metavar="N")
    add = command(
        _benchmark, "time a module, alone or beside the engines", module=True, as_json=True
    )
    add("--against", metavar="MODEL", help="the original model, for each installed engine to run")
    add("--inputs", type=_path, metavar="X.npz", help="real data (default: generated)")
    add("--threads", type=int, metavar="N")
    add("--rounds", type=int, default=11, metavar="N", help="turns for each (default: 11)")
    add("--profile", action="store_true", help="also time each group inside the running module")
    add("--trace", metavar="TRACE.json", help="write that profile as a Chrome trace")
    add = command(_inspect, "show a module's placement", module=True, as_json=True)
    add("--html", metavar="FILE", help="write it as one page that works offline")
    add = command(_exec, "run a program, and record or serve its ONNX Runtime sessions")
    commands.choices["exec"].usage = "%(prog)s [OPTION ...] [MODULE_OR_FOLDER ...] -- PROGRAM ..."
    add("modules", type=_path, nargs="*", metavar="MODULE_OR_FOLDER")
    add("--record", type=_path, metavar="DIR", help="save a sample of its calls there")
    each = "for each model (default: %(default)s)"
    add("--record-megabytes", type=float, default=MEGABYTES, metavar="N", help=each)
    add("--strict", action="store_true", help="fail where ONNX Runtime would take a module's place")
    add("--stats", type=_path, metavar="FILE", help="write each model's counts of calls, as JSON")
    add = command(_bundle, "write a folder with modules and just what they need")
    add("modules", type=_path, nargs="+", metavar="MODULE_OR_FOLDER")
    add("-o", "--output", type=_path, required=True, metavar="DIR")
    add("--c", action="store_true", dest="as_c", help="a C library, which needs no Python")
    add("--onnxruntime", action="store_true", help="a library to put under ONNX Runtime, likewise")
    add("--inputs", type=_path, metavar="X.npz", help="a call for its example (default: generated)")
    command(_backends, "list the backends, and whether each can be used here", as_json=True)
    add = command(_workloads, "list the built-in models, or write one as ONNX")
    add("name", nargs="?", metavar="NAME")
    add("-o", "--output", metavar="FILE.onnx")
    add = command(_experiment, "run a matrix of models and settings, and tabulate and plot it")
    add("config", type=_path, metavar="CONFIG.yaml")
    add("-o", "--output", type=_path, metavar="DIR", help="default: logs/ and the config's stem")
    add("--cluster", metavar="ADDRESS", help="run the cells on this Dask scheduler's workers")
    return parser


def _optimize_flags(add: Callable[..., object]) -> None:
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an ONNX file, or workload:NAME (default: each that --inputs has recorded)",
    )
    add("-o", "--output", metavar="OUT.collage", help="or a folder (default: the model's stem)")
    add("--config", type=_path, metavar="C.yaml", help="settings for the flags that are not given")
    add("--list", action="store_true", dest="listed", help="a dry run that lists every candidate")
    for name, each in DECLARED.items():
        how: dict[str, object] = {"metavar": each.kind.metavar}
        if each.kind is SWITCH:
            how = {"action": "store_const", "const": not getattr(Options, name)}
        elif each.kind.many:
            how |= {"nargs": "+", "action": "append"}
        if each.flag != "":
            add(flag_of(name), dest=name, help=each.help.replace("%", "%%"), **how)
