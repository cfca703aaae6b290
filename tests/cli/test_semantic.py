"""`--semantic`, with the real default model."""

import pytest

from support import write_skill
from support.models import model_folder, require_onnxruntime


@pytest.fixture(autouse=True)
def skills(tmp_path):
    write_skill(tmp_path / "skills", "hire", description="Hire an automobile for a few days.")
    write_skill(tmp_path / "skills", "forecast", description="Temperature and precipitation for the coming week.")


def test_the_first_run_shows_the_download_and_the_second_needs_no_network(start, run, tmp_path):
    model_folder()  # Skips the test where the hub cannot be reached.
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    first = start("search", "car", "--semantic", "--limit", "1", env=env)
    assert first.finish() == 0
    assert "Downloading the embedding model" in first.text
    assert "100%" in first.text
    assert "Hire an automobile" in first.text
    second = run("search", "rain", "--semantic", "--json", env=env | {"HF_HUB_OFFLINE": "1"})
    assert second.json[0]["name"] == "forecast"
    assert second.err == ""


def test_a_model_can_be_a_folder(run):
    assert run("search", "car", "--json").json == []
    assert run("search", "car", "--json", "--embedding-model", model_folder()).json[0]["name"] == "hire"


def test_without_the_model_search_goes_by_words_with_a_warning(run, tmp_path):
    require_onnxruntime()
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = run("search", "automobile", "--semantic", "--json", env=env)
    assert [tool["name"] for tool in done.json] == ["hire"]
    assert "cannot be downloaded" in done.err
    assert done.err.count("[embedder_failed]") == 1
