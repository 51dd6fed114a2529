"""Published clients of ONNX Runtime, from end to end, with and without `collage.install`.

    pip install fastembed magika silero-vad optimum-onnx
    python -m scripts.benchmarks.clients FOLDER fastembed magika silero optimum

Each client is recorded on some data. Its models are optimized from the recording alone, and it then
serves other data, in turns with itself on ONNX Runtime. What is already in FOLDER is not made
again. Run it with nothing else running.
"""

import argparse
import functools
import gc
import statistics
import sysconfig
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import collage
from collage.runtime import timing

Jobs = dict[str, Callable[[int], Any]]
"""Each takes a seed for its data, and gives numbers to compare."""

RECORDED, UNSEEN, ROUNDS = range(1, 9), 0, 9
WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
MINILM = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def texts(seed: int, count: int, fewest: int, most: int) -> list[str]:
    """Runs of words from Python's manual."""
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(len(WORDS) - most, size=count), rng.integers(fewest, most, count)
    return [" ".join(WORDS[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def embedding(embed: Callable[[list[str]], Any]) -> Jobs:
    return {
        "20 short queries": lambda seed: [embed([text]) for text in texts(seed, 20, 3, 12)],
        "a batch of 16 passages": lambda seed: embed(texts(seed, 16, 40, 110)),
    }


@functools.cache
def minilm() -> Path:
    for name in ("onnx/model.onnx", "tokenizer_config.json", "special_tokens_map.json"):
        hf_hub_download(MINILM, name)
    hf_hub_download(MINILM, "tokenizer.json")
    return Path(hf_hub_download(MINILM, "config.json")).parent


def fastembed() -> Jobs:
    kind = import_module("fastembed").TextEmbedding
    if all(each["model"] != MINILM for each in kind.list_supported_models()):
        described = import_module("fastembed.common.model_description")
        source = described.ModelSource(hf=MINILM)
        kind.add_custom_model(MINILM, described.PoolingType.MEAN, True, source, 384)
    model = kind(MINILM, specific_model_path=str(minilm()))
    return embedding(lambda batch: list(model.embed(batch)))


def optimum() -> Jobs:
    """It binds PyTorch's tensors as inputs and outputs."""
    kind = import_module("optimum.onnxruntime").ORTModelForFeatureExtraction
    model = kind.from_pretrained(
        minilm(), subfolder="onnx", file_name="model.onnx", use_io_binding=True
    )
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(minilm())

    def embed(batch: list[str]) -> Any:
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        return model(**tokens).last_hidden_state.numpy()[:, 0]

    return embedding(embed)


def magika() -> Jobs:
    model, files = import_module("magika").Magika(), Path(sysconfig.get_path("stdlib")).glob("*.py")
    paths = sorted(files)
    return {
        "16 files": lambda seed: [each.score for each in model.identify_paths(paths[seed::9][:16])]
    }


def silero() -> Jobs:
    model, torch = import_module("silero_vad").load_silero_vad(onnx=True), import_module("torch")

    @functools.cache
    def sound(seed: int) -> Any:
        """Bursts of a tone with overtones, in noise."""
        rng, time = np.random.default_rng(seed), np.arange(160_000) / 16_000
        tone = sum(np.sin(2 * np.pi * (110 + 9 * seed) * n * time) / n for n in range(1, 20))
        wave = 0.2 * tone * (np.sin(5 * time) > 0) + rng.normal(0, 0.01, time.size)
        return torch.from_numpy(wave.astype(np.float32))

    return {"10 s of sound": lambda seed: model.audio_forward(sound(seed), 16_000).numpy()}


def prepare(client: Callable[[], Jobs], folder: Path) -> None:
    if not (calls := folder / "calls").exists():
        with collage.install(record=calls):
            jobs = client()
        for seed in RECORDED:
            for job in jobs.values():
                job(seed)
    for note in sorted(calls.glob("*/model.txt")):
        if not (path := folder / f"{note.parent.name}.collage").exists():
            module = collage.optimize(note.read_text().strip(), inputs=calls, search="op")
            module.save(path)
            print(f"Optimized in {module.report['optimize_seconds']:.0f} s, for {module.ranges}")


def race(client: Callable[[], Jobs], folder: Path) -> None:
    theirs = client()
    with collage.install(folder) as installed:
        ours = client()
    for name, job in ours.items():
        both = [functools.partial(each, UNSEEN) for each in (job, theirs[name])]
        difference = np.abs(np.subtract(both[0](), both[1]())).max()
        own, its = timing.race(both, ROUNDS, 0.0)
        ratio = statistics.median(b / a for a, b in zip(own, its, strict=False))
        print(
            f"{client.__name__}, {name}: {np.median(own):.1f} ms, without Collage "
            f"{np.median(its):.1f} ms, {ratio:.2f} times, largest difference {difference:.1e}"
        )
    print(installed.stats)


def main() -> None:
    clients = {each.__name__: each for each in (fastembed, optimum, magika, silero)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("clients", nargs="+", choices=clients)
    options = parser.parse_args()
    for name in options.clients:
        prepare(clients[name], options.folder / name)
        race(clients[name], options.folder / name)
        gc.collect()


if __name__ == "__main__":
    main()
