"""Checks Collage on an NVIDIA GPU, in stages, or makes the kit that does so on another machine.

python -m scripts.gpu.check                    every stage, in 22 minutes on a machine with a GPU
python -m scripts.gpu.check patterns ranges    some of them
python -m scripts.gpu.check --no-gpu           all that needs no card
python -m scripts.gpu.check --compact DIR --arch sm_90 --python 3.12    then run DIR/check.py

It exits with 1 if a check fails or a stage runs out of time, and with 2 if it cannot start.
"""

import argparse
import fnmatch
import re
import sys
from pathlib import Path

from collage.errors import CollageError, UsageError
from collage.runtime.cuda.api import Gpu
from collage.settings.options import TOLERANCES

from .cases import CASES
from .results import Results
from .stages import STAGES, Check, Settings

_MODELS = ("workload:resnet50", "workload:bert")
_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    stages = "".join(
        f"  {n:10}{m:4g} min  {getattr(Check, n).__doc__}\n" for n, m in STAGES.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, here = parser.add_argument, "{}.{}".format(*sys.version_info)
    add("stages", nargs="*", metavar="STAGE", help="default: all of them")
    add("--no-gpu", action="store_true", help="imports, cubins, cuDNN's plans, and the CPU")
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help="for the results")
    add("--minutes", type=float, metavar="N", help="in all (default: the stages' own, below)")
    add("--resume", action="store_true", help="leave out what has passed, by the results in --out")
    add("--cases", default="*", metavar="GLOB", help="only these cases, such as 'cublas-*'")
    add("--models", nargs="*", default=list(_MODELS), metavar="MODEL", help="to optimize and time")
    add("--dim", nargs="+", default=[], metavar="NAME=SIZE", help="of those models")
    add("--backends", metavar="A,B", help="default: cudnn, and tensorrt or else cublas")
    add("--precision", default="fp16", choices=TOLERANCES, help="of those models (default: fp16)")
    add("--rounds", type=int, default=11, metavar="N", help="of the benchmark (default: 11)")
    add("--compact", type=Path, metavar="DIR", help="make or update a kit, and run nothing")
    add("--arch", default="sm_90", help="the GPU that --no-gpu builds for (default: sm_90)")
    add("--python", default=here, metavar="X.Y", help=f"of the kit's machine (default: {here})")
    return parser


def main() -> int:
    flags = (parser := _parser()).parse_intermixed_args()
    if not (cases := [case for case in CASES if fnmatch.fnmatch(case.name, flags.cases)]):
        parser.error(f"--cases matches none of: {', '.join(case.name for case in CASES)}")
    if unknown := [name for name in flags.stages if name not in STAGES]:
        parser.error(f"There is no stage {unknown[0]!r}. Choose from: {', '.join(STAGES)}.")
    if not (arch := re.fullmatch(r"sm_(\d+)(\d)", flags.arch)):
        parser.error(f"--arch must be like sm_90, not {flags.arch!r}.")
    if not (python := re.fullmatch(r"3\.(\d+)", flags.python)) or int(python[1]) < 11:
        parser.error(f"--python must be like 3.12, and 3.11 or later, not {flags.python!r}.")
    if not (flags.minutes is None or 0 < flags.minutes < 1e6) or flags.rounds < 1:
        parser.error("--minutes and --rounds must be more than 0.")
    try:
        if flags.compact:
            from . import kit as gpu_kit

            gpu_kit.write(flags.compact, flags.arch, flags.python, flags.cases)
            return 0
        absent = Gpu(flags.arch, (int(arch[1]), int(arch[2])), 0) if flags.no_gpu else None
        settings = Settings(
            cases, flags.models, flags.dim, flags.backends, flags.precision, flags.rounds, absent
        )
        results = Results(flags.out, flags.resume, settings.key)
        Check(settings, results).run(flags.stages or list(STAGES), flags.minutes)
        return 0 if results.finish() else 1
    except KeyboardInterrupt:
        print("Stopped. --resume goes on from here.", file=sys.stderr)
        return _INTERRUPTED
    except (CollageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | OSError) else 1


if __name__ == "__main__":
    sys.exit(main())
