"""LocalEmbedder with the real default model."""

import shutil
import subprocess
import sys

import pytest

from skillrack import ConfigError, LocalEmbedder, Registry, tool
from support import DEADLINE, codes
from support.models import model_folder, require_onnxruntime

DESCRIPTIONS = {
    "rent_vehicle": "Hire an automobile for a few days.",
    "forecast": "Temperature and precipitation for the coming week.",
    "send_message": "Deliver an email to a recipient.",
    "erase": "Remove a document permanently.",
}
TOOLS = [tool(lambda: None, name=name, description=text) for name, text in DESCRIPTIONS.items()]


class Recording(LocalEmbedder):
    def __init__(self, model):
        super().__init__(model)
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return super().__call__(texts)


async def embedded_at_start(folder):
    embedder = Recording(folder)
    async with Registry(tools=TOOLS, embedder=embedder) as registry:
        await registry.indexed()
        assert codes(registry) == []
    return embedder.texts


@pytest.mark.parametrize(
    ("query", "first"), [("car", "rent_vehicle"), ("will it rain tomorrow?", "forecast"), ("delete my file", "erase")]
)
async def test_a_tool_is_found_by_meaning(query, first):
    async with Registry(tools=TOOLS, embedder=LocalEmbedder(model_folder())) as registry:
        await registry.indexed()
        assert registry.search(query)[0].name == first


def test_any_text_has_a_vector_that_does_not_depend_on_the_other_texts():
    embedder = LocalEmbedder(str(model_folder()))
    vectors = embedder(["car", "", "word " * 5000, "\ud800 \x00 查询"])
    assert [len(vector) for vector in vectors] == [384] * 4
    assert embedder(["car"]) == vectors[:1]


async def test_cached_vectors_belong_to_the_models_files_and_not_to_their_folder(tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    texts = await embedded_at_start(model_folder())
    assert "erase: Remove a document permanently." in texts
    assert await embedded_at_start(folder) == []
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b'"automobile":', b'"automobilx":'))
    assert await embedded_at_start(folder) == texts


async def test_a_folder_without_a_model_leaves_search_on_words(tmp_path):
    require_onnxruntime()
    async with Registry(tools=TOOLS, embedder=LocalEmbedder(tmp_path)) as registry:
        await registry.indexed()
        assert registry.search("automobile")[0].name == "rent_vehicle"
        assert f'There is no ONNX model in "{tmp_path}"' in registry.diagnostics()[0].message


@pytest.mark.parametrize("file", ["tokenizer.json", "onnx/model_quantized.onnx"])
def test_a_damaged_model_is_an_error_that_names_its_folder(file, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / file).write_text("damaged")
    with pytest.raises(ConfigError, match=f"The model in {folder} cannot be loaded"):
        LocalEmbedder(folder).load()


EXITS_WHILE_EMBEDDING = """
import os, sys, threading
from skillrack import LocalEmbedder, Registry, tool

class Embedder(LocalEmbedder):
    def __call__(self, texts):
        if len(texts) > 1:
            started.set()
        return super().__call__(texts)

started = threading.Event()
tools = [tool(lambda: None, name=f"t{number}", description="word " * 100) for number in range(500)]
Registry(tools=tools, embedder=Embedder(sys.argv[1])).open_sync()
started.wait()
if sys.argv[2] == "fork" and os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("how", ["exit", "fork"])
def test_a_process_can_exit_while_the_model_runs(how, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    command = [sys.executable, "-c", EXITS_WHILE_EMBEDDING, model_folder(), how]
    assert subprocess.run(command, timeout=DEADLINE).returncode == 0
