"""Fetch the models for precision.py, and write real calls for each.

    pip install torch transformers scikit-image
    python -m scripts.benchmarks.precision_models models [minilm bert resnet50 vit]

Each NAME gets NAME.onnx, 32 calls in NAME.data/calibration and 16 in NAME.data/test. The two sets
share no source: different paragraphs of Python's manual, or crops of different photographs.
"""

import functools
import importlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx

from collage.runtime.spec import Arrays
from scripts.benchmarks import shared

TOKENS, PIXELS = 128, 224
COUNTS = {"calibration": 32, "test": 16}
PHOTOGRAPHS = {
    "calibration": ["astronaut", "camera", "coffee", "stereo_motorcycle"],
    "test": ["chelsea", "coins", "rocket"],
}
IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
BERT = "google-bert/bert-base-uncased"


def paragraphs(part: str, rng: np.random.Generator) -> Iterator[Arrays]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    long = sorted(text for text in found if len(text) > 400)[list(COUNTS).index(part) :: 2]
    for text in rng.permutation(long):
        tokens = tokenizer(str(text), max_length=TOKENS, padding="max_length", truncation=True)
        call = {"token_type_ids": [0] * TOKENS, **tokens}
        yield {name: np.array([row], np.int64) for name, row in call.items()}


def crops(part: str, rng: np.random.Generator) -> Iterator[Arrays]:
    skimage: Any = importlib.import_module("skimage")
    while True:
        image = getattr(skimage.data, rng.choice(PHOTOGRAPHS[part]))()
        image = image[0] if isinstance(image, tuple) else image  # the left of a stereo pair
        image = skimage.color.gray2rgb(image) if image.ndim == 2 else image
        side = round(rng.uniform(0.5, 1) * min(image.shape[:2]))
        top, left = rng.integers(np.subtract(image.shape[:2], side - 1))
        crop = skimage.transform.resize(image[top : top + side, left : left + side], [PIXELS] * 2)
        planes = np.moveaxis((crop - IMAGENET[0]) / IMAGENET[1], -1, 0)
        yield {"pixel_values": np.ascontiguousarray(planes[None], np.float32)}


def published(path: Path, call: Arrays) -> None:
    shutil.copyfile(shared.minilm(), path)


def exported(kind: str, repository: str, path: Path, call: Arrays) -> None:
    """With the model's first output alone."""
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
    names = [name for name in ("input_ids", "attention_mask", "pixel_values") if name in call]

    class First(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)[0]

    example = tuple(torch.from_numpy(call[name]) for name in names)
    ports = {"input_names": names, "output_names": ["output"]}
    torch.onnx.export(First().eval(), example, path, dynamo=False, opset_version=17, **ports)


MODELS: dict[str, tuple[Callable[..., None], Callable[..., Iterator[Arrays]]]] = {
    "minilm": (published, paragraphs),
    "bert": (functools.partial(exported, "AutoModel", BERT), paragraphs),
    "resnet50": (
        functools.partial(exported, "AutoModelForImageClassification", "microsoft/resnet-50"),
        crops,
    ),
    "vit": (functools.partial(exported, "AutoModel", "facebook/dinov2-small"), crops),
}


def write(folder: Path, name: str) -> None:
    (save, source), rng = MODELS[name], np.random.default_rng(0)
    calls = {
        part: [c for _, c in zip(range(n), source(part, rng), strict=False)]
        for part, n in COUNTS.items()
    }
    # A text that is padded, so that the exporter keeps the mask.
    save(
        path := folder / f"{name}.onnx",
        min(calls["test"], key=lambda c: np.sum(c.get("attention_mask", 0))),
    )
    inputs = [value.name for value in onnx.load(path).graph.input]
    for part, own in calls.items():
        (target := folder / f"{name}.data" / part).mkdir(parents=True, exist_ok=True)
        for number, call in enumerate(own):
            np.savez(target / f"{number:02}.npz", **{name: call[name] for name in inputs})


def main() -> None:
    parser = shared.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"no model is called {unknown.pop()}. Choose from: {', '.join(MODELS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        write(arguments.folder, name)
        print(f"Written {arguments.folder / name}.onnx and its calls")


if __name__ == "__main__":
    main()
