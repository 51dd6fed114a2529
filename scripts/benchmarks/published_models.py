"""Vision and speech models from the Hugging Face hub, exported to ONNX for the benchmark table."""

import subprocess
import sys
from pathlib import Path
from typing import Any

MODELS = {
    "dinov2-small": ("facebook/dinov2-small", (1, 3, 224, 224)),
    "swin-tiny": ("microsoft/swin-tiny-patch4-window7-224", (1, 3, 224, 224)),
    "whisper-tiny": ("openai/whisper-tiny", (1, 80, 3000)),  # its encoder, on 30 seconds
    "wav2vec2-base": ("facebook/wav2vec2-base-960h", (1, 48000)),  # on 3 seconds
}


def export(name: str, path: Path) -> None:
    """With its first output alone. It needs PyTorch and `transformers`."""
    import torch
    import transformers

    repository, shape = MODELS[name]
    model = transformers.AutoModel.from_pretrained(repository, attn_implementation="eager")

    class First(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if model.config.is_encoder_decoder else model

        def forward(self, x: Any) -> Any:
            return self.model(x)[0]

    ports = {"input_names": ["input"], "output_names": ["output"]}
    example = (torch.randn(shape),)
    torch.onnx.export(First().eval(), example, path, dynamo=False, opset_version=17, **ports)


def by_optimum(repository: str, folder: Path) -> Path:
    if not (folder / "config.json").exists():
        command = [sys.executable, "-m", "optimum.exporters.onnx", "-m", repository, str(folder)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder
