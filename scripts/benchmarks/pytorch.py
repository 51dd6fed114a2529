"""Race `torch.compile(backend="collage")` against eager PyTorch and Inductor with freezing on.

python -m scripts.benchmarks.pytorch [resnet50] [bert] [--rounds 15]

The models come from `transformers`, with their published weights, and run at batch 1 on all cores.
Run it with nothing else running.
"""

import functools
import statistics
import time
import warnings
from typing import Any

import torch
import transformers

from scripts.benchmarks import shared

MODELS = {"resnet50": "microsoft/resnet-50", "bert": "google-bert/bert-base-uncased"}
HEADINGS = ["Model", "Collage, ms", "Inductor, ms", "Eager, ms", "Over Inductor", "Over eager"]
HEADINGS += ["Error", "First call, s"]


def inputs_for(name: str) -> dict[str, Any]:
    if name == "resnet50":
        return {"pixel_values": torch.randn(1, 3, 224, 224)}
    mask = (torch.arange(128) < 100).long()[None]
    return {"input_ids": torch.randint(1000, 30000, (1, 128)), "attention_mask": mask}


def row(name: str, rounds: int) -> list[str]:
    eager, inputs = transformers.AutoModel.from_pretrained(MODELS[name]).eval(), inputs_for(name)
    ours = torch.compile(eager, backend="collage")
    start = time.perf_counter()
    ours(**inputs)
    seconds = time.perf_counter() - start
    inductor = torch.compile(eager, options={"freezing": True})
    with torch._inductor.config.patch(freezing=True):  # Dynamo reads it too, before Inductor runs
        inductor(**inputs)
    inputs = inputs_for(name)
    pairs = zip(ours(**inputs).values(), eager(**inputs).values(), strict=True)
    error = max(float((got - want).abs().max() / want.abs().max()) for got, want in pairs)
    if not error <= 1e-4:
        raise SystemExit(f"{name} is off by {error:.1e}.")
    calls = [functools.partial(model, **inputs) for model in (ours, inductor, eager)]
    own, *others = times = shared.race(*calls, rounds=rounds)
    ratios = (statistics.median(b / a for a, b in zip(own, its, strict=False)) for its in others)
    cells = [f"{statistics.median(each):.1f}" for each in times] + [f"{r:.2f}" for r in ratios]
    return [name, *cells, f"{error:.0e}", f"{seconds:.0f}"]


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    warnings.filterwarnings("error", "Part of the model")  # or it would time PyTorch as Collage
    torch.manual_seed(0)
    shared.print_headings(HEADINGS)
    for name in arguments.models:
        with torch.no_grad():
            shared.print_row(row(name, arguments.rounds))
        torch.compiler.reset()


if __name__ == "__main__":
    main()
