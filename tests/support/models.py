"""The default embedding model, downloaded once into the folder of the tests' tools."""

import functools
import importlib.util
from pathlib import Path

import pytest

from support import TOOLS

MODEL = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def _download():
    """The model's folder, or the error."""
    from huggingface_hub import hf_hub_download

    folder = TOOLS / "models" / MODEL
    try:
        for file in ("tokenizer.json", "onnx/model_quantized.onnx"):
            if not (folder / file).exists():
                hf_hub_download(MODEL, file, local_dir=folder)
    except Exception as error:
        return error
    return folder


def require_onnxruntime():
    if importlib.util.find_spec("onnxruntime") is None:
        pytest.skip("onnxruntime is not installed; it has no wheel for Python 3.15")


def model_folder():
    require_onnxruntime()
    folder = _download()
    if not isinstance(folder, Path):
        pytest.skip(f"{MODEL} cannot be downloaded from the Hugging Face hub: {folder}")
    return folder
