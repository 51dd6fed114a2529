"""Race modules that have an error budget against the engines and their own quantizers.

    python -m scripts.benchmarks.precision_models models
    python -m scripts.benchmarks.precision models/minilm.onnx models/resnet50.onnx

Beside MODEL.onnx is MODEL.data, with calls in `calibration` and in `test`. Everything is fitted on
the first, and every error is taken on the second. A module races the fastest rival whose error is
within its budget. There are two budgets: --max-error, and the error of the fastest usable rival.

Quantized files and modules are kept in MODEL.data, and not made again. NNCF takes part if it is
installed. Run it with nothing else running.
"""

import contextlib
import functools
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from collage.optimizer.accuracy.budget import Budget, over_calls
from collage.optimizer.frontend.samples import read_given
from collage.optimizer.rivals.contestants import LOADERS, Contestant
from collage.runtime import host, timing
from collage.runtime.ffi import hidden
from collage.runtime.spec import Arrays
from collage.workers.process import Worker
from collage.workers.scratch import scratch
from scripts.benchmarks import shared

USABLE = 0.25  # the error beyond which nobody would deploy a rival
TURN_SECONDS, PATIENCE = 0.3, 1800.0
PRODUCTS = ["Conv", "Gemm", "MatMul"]


def is_transformer(model: Path) -> bool:
    return [node.op_type for node in onnx.load(model).graph.node].count("Softmax") > 1


def dynamic(model: Path, calls: list[Arrays], result: Path, bits: int) -> None:
    from onnxruntime import quantization

    settings = {"per_channel": True, "reduce_range": bits == 7}
    quantization.quantize_dynamic(model, result, PRODUCTS[1:], **settings)


def static(model: Path, calls: list[Arrays], result: Path, bits: int) -> None:
    from onnxruntime import quantization

    class Calls(quantization.CalibrationDataReader):
        left = iter(calls)

        def get_next(self) -> Arrays | None:
            return next(self.left, None)

    source = onnx.load(model)
    if any(not opset.domain and opset.version < 13 for opset in source.opset_import):
        source = onnx.version_converter.convert_version(source, 13)  # it has scales by channel
    quantization.quantize_static(
        source,
        result,
        Calls(),
        op_types_to_quantize=PRODUCTS if is_transformer(model) else None,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=bits == 7,
    )


def compressed(model: Path, calls: list[Arrays], result: Path) -> None:
    with hidden("openvino_telemetry"):
        nncf, openvino = map(importlib.import_module, ("nncf", "openvino"))
        settings = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer(model) else {}
        source = openvino.Core().read_model(model)
        made = nncf.quantize(source, nncf.Dataset(calls), subset_size=len(calls), **settings)
        openvino.save_model(made, result, compress_to_fp16=False)


def rivals(model: Path, data: Path, threads: int) -> Iterator[tuple[str, Contestant]]:
    """Weights of 7 bits are ONNX Runtime's cure for sums that saturate on a CPU with no VNNI."""
    yield "ONNX Runtime, fp32", Contestant("onnxruntime", model, threads)
    yield "OpenVINO, fp32", Contestant("openvino", model, threads)
    yield "OpenVINO at its defaults", Contestant("openvino-default", model, threads)
    quantizers: dict[str, tuple[str, str, Callable[..., None]]] = {
        f"ONNX Runtime, {how.__name__} int{bits}": (
            "onnxruntime",
            f"{how.__name__}{'-7-bit' * (bits == 7)}.onnx",
            functools.partial(how, bits=bits),
        )
        for how in (dynamic, static)
        for bits in (8, 7)
    }
    if importlib.util.find_spec("nncf"):
        quantizers["OpenVINO, NNCF int8"] = "openvino-default", "nncf.xml", compressed
    for label, (engine, name, quantize) in quantizers.items():
        if not (data / name).exists():
            with contextlib.redirect_stdout(sys.stderr):
                quantize(model, read_given([data / "calibration"]), data / name)
        yield label, Contestant(engine, data / name, threads)


def answers(contestant: Contestant, calls: list[Arrays]) -> list[Arrays]:
    run = LOADERS[contestant.name](contestant.path, contestant.threads)
    return [{name: array.copy() for name, array in run(call).items()} for call in calls]


def race(entrants: Mapping[str, Contestant], call: Arrays, rounds: int) -> dict[str, list[float]]:
    """Each has a process of its own, and they take turns. Gives a median for each round."""
    with contextlib.ExitStack() as stack:
        turns: dict[str, Callable[[], list[float] | None]] = {}
        for label, contestant in entrants.items():
            worker = Worker(stack.enter_context(scratch()))
            stack.callback(worker.stop)
            worker.call(contestant.answer, call, timeout=PATIENCE)
            job = contestant.take_turn, call, TURN_SECONDS
            turns[label] = functools.partial(worker.call, *job, timeout=PATIENCE)
        timed = timing.take_turns(turns, rounds)
    return {label: list(map(statistics.median, times)) for label, times in timed.items()}


def rows(model: Path, max_error: float, rounds: int, **options: Any) -> Iterator[list[str]]:
    data, threads = model.with_suffix(".data"), options["threads"]
    tests, others = read_given([data / "test"]), dict(rivals(model, data, threads))
    exact = answers(next(iter(others.values())), tests)

    def error(contestant: Contestant) -> float:
        pairs = zip(answers(contestant, tests), exact, strict=True)
        return over_calls([Budget(0.0).of_call(*pair) for pair in pairs]).mean

    errors = {label: error(contestant) for label, contestant in others.items()}
    usable = {label: others[label] for label in others if errors[label] <= max(USABLE, max_error)}
    ms = {label: statistics.median(times) for label, times in race(usable, tests[0], 3).items()}
    for label, own in errors.items():
        time = f", {ms[label]:.3g} ms" if label in ms else ""
        print(f"{model.stem}: {label}: error {own:.3g}{time}", file=sys.stderr)
    fastest = min((label for label in ms if errors[label] < USABLE), key=ms.__getitem__)
    for budget in (max_error, errors[fastest]):
        path, inputs = data / f"within-{budget:.3g}.collage", data / "calibration"
        with contextlib.redirect_stdout(sys.stderr):
            shared.built(model, path, inputs=inputs, max_error=budget, **options)
        own_module = Contestant("collage", path, threads)
        close = sorted((label for label in ms if errors[label] <= budget), key=ms.__getitem__)[:3]
        times = race({"": own_module} | {label: others[label] for label in close}, tests[0], rounds)
        rival = min(close, key=lambda label: statistics.median(times[label]))
        speedup = statistics.median(a / b for a, b in zip(times[rival], times[""], strict=True))
        yield [
            model.stem,
            f"{budget:.3g}",
            *(f"{value:.3g}" for value in (statistics.median(times[""]), error(own_module))),
            rival,
            *(f"{value:.3g}" for value in (statistics.median(times[rival]), errors[rival])),
            f"{speedup:.2f}",
        ]


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.onnx")
    parser.add_argument("--max-error", type=float, default=0.05, metavar="E")
    parser.add_argument("--rounds", type=int, default=9, metavar="N")
    parser.add_argument("--threads", type=int, default=host.cores(), metavar="N")
    parser.add_argument("--backends", metavar="A,B")
    parser.add_argument("--search", metavar="op|two-level|evolution")
    parser.add_argument("--cache-dir", type=Path, metavar="DIR")
    settings = vars(parser.parse_args())
    models = [path.resolve() for path in settings.pop("models")]
    for folder in (
        m.with_suffix(".data") / part for m in models for part in ("calibration", "test")
    ):
        if not folder.is_dir():
            parser.error(
                f"{folder} is missing. scripts/benchmarks/precision_models.py writes such folders"
            )
    heading = ["Model", "Budget", "Collage, ms", "Error", "Fastest rival within it", "ms", "Error"]
    print(f"{host.processor().name}, {settings['threads']} threads\n")
    shared.print_headings([*heading, "Speed-up"])
    for model in models:
        for row in rows(model, **settings):
            shared.print_row(row)


if __name__ == "__main__":
    main()
