"""Published clients of ONNX Runtime, from end to end, with and without `collage.install`.

    pip install fastembed magika silero-vad optimum-onnx rapidocr-onnxruntime
    python -m scripts.benchmarks.clients FOLDER fastembed magika silero optimum rapidocr

Each client is recorded on some data. Its models are optimized from the recording alone, and it then
serves other data, in turns with itself on ONNX Runtime. What is already in FOLDER is not made
again. Run it with nothing else running.
"""

import functools
import itertools
import sysconfig
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import collage
from collage.optimizer.rivals.contestants import LOADERS
from collage.runtime import host
from scripts.benchmarks import shared
from scripts.benchmarks.shared import MINILM, texts

Jobs = dict[str, Callable[[int], Any]]
"""Each takes a seed for its data, and gives numbers to compare."""

RECORDED, UNSEEN = range(1, 17, 2), 0


def embedding(embed: Callable[[list[str]], Any]) -> Jobs:
    return {
        "20 short queries": lambda seed: [embed([text]) for text in texts(seed, 20, 3, 12)],
        "a batch of 16 passages": lambda seed: embed(texts(seed, 16, 40, 110)),
    }


def fastembed() -> Jobs:
    kind = import_module("fastembed").TextEmbedding
    if all(each["model"] != MINILM for each in kind.list_supported_models()):
        described = import_module("fastembed.common.model_description")
        source = described.ModelSource(hf=MINILM)
        kind.add_custom_model(MINILM, described.PoolingType.MEAN, True, source, 384)
    model = kind(MINILM, specific_model_path=str(shared.minilm().parents[1]))
    jobs = embedding(lambda batch: list(model.embed(batch)))

    def many(seed: int) -> Any:
        return list(model.embed(shared.paragraphs(seed, 512 if seed == UNSEEN else 32)))

    return jobs | {"512 paragraphs": many}


def optimum() -> Jobs:
    """It binds PyTorch's tensors as inputs and outputs."""
    kind = import_module("optimum.onnxruntime").ORTModelForFeatureExtraction
    model = kind.from_pretrained(
        shared.minilm().parents[1], subfolder="onnx", file_name="model.onnx", use_io_binding=True
    )
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(
        shared.minilm().parents[1]
    )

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


def rapidocr(on_openvino: bool = False) -> Jobs:
    """It is recorded on small pictures, and then reads large ones."""
    reader, cv2 = import_module("rapidocr_onnxruntime").RapidOCR(), import_module("cv2")
    for part in (reader.text_det.infer, reader.text_cls.infer, reader.text_rec.session):
        if on_openvino:
            run = LOADERS["openvino"](Path(part.session._model_path), host.cores())
            part.session.run = lambda names, feed, run=run: list(run(feed).values())

    @functools.cache
    def page(seed: int, width: int, height: int) -> Any:
        if seed != UNSEEN:
            width, height = 300 + 20 * seed, 120 + 10 * seed
        picture = np.full((height, width, 3), 255, np.uint8)
        for row, text in enumerate(texts(seed, height // 60, 2, width // 110 + 1)):
            cv2.putText(picture, text, (20, 40 + 60 * row), 0, 0.8, (0, 0, 0), 2, cv2.LINE_AA)
        return picture

    def read(width: int, height: int, seed: int) -> list[float]:
        return [score for *_, score in reader(page(seed, width, height))[0]]

    sizes = {"an A4 page": (1240, 1754), "a screenshot": (1080, 1920), "a receipt": (400, 1000)}
    return {name: functools.partial(read, *size) for name, size in sizes.items()}


def prepare(client: Callable[[], Jobs], folder: Path) -> None:
    if not (calls := folder / "calls").exists():
        with collage.install(record=calls):
            jobs = client()
        for job, seed in itertools.product(jobs.values(), RECORDED):
            job(seed)
    if not any(folder.glob("*.collage")):
        flags = FLAGS.get(client, [])
        seconds, _ = shared.optimize("--inputs", calls, "-o", folder, *flags)
        print(f"{client.__name__}: optimized in {seconds:.0f} s", flush=True)


def study(client: Callable[[], Jobs]) -> Callable[[Path], None]:
    @functools.wraps(client)
    def run(folder: Path) -> None:
        prepare(client, folder := folder / client.__name__)
        rivals = {"without Collage": (theirs := client())}
        if client is rapidocr:
            rivals["on OpenVINO"] = rapidocr(on_openvino=True)
        with collage.install(folder) as installed:
            ours = client()
        for name, job in ours.items():
            own, its = (functools.partial(each, UNSEEN) for each in (job, theirs[name]))
            label = (
                f"{client.__name__}, {name}, off by {np.abs(np.subtract(own(), its())).max():.0e}"
            )
            others = {how: functools.partial(jobs[name], UNSEEN) for how, jobs in rivals.items()}
            shared.compare(label, own, others, rounds=5)
        print(installed.stats)

    return run


FLAGS = {fastembed: ["--read", "last_hidden_state[attention_mask]"]}

if __name__ == "__main__":
    shared.run_studies(__doc__, *map(study, (fastembed, optimum, magika, silero, rapidocr)))
