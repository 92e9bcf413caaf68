"""Loading a hub model with no network, from a cache that another library filled."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import constants
from support.tiny_models import update_json

import spann
from spann.encoders import load, registry

COMMIT = "a" * 40


@pytest.fixture
def snapshot(tiny_models, tmp_path, monkeypatch):
    """Return the cached directory of `user/tiny`, which has no tree listing, and go offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--user--tiny" / "refs").mkdir(parents=True)
    (repository / "main").write_text(COMMIT)
    return shutil.copytree(tiny_models.make_model("bert"), repository.parent / "snapshots" / COMMIT)


def add_cls_pooling(directory):
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    entries = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules]
    (directory / "modules.json").write_text(json.dumps(entries))
    (directory / "1_Pooling").mkdir()
    update_json(directory / "1_Pooling" / "config.json", pooling_mode="cls")


def encode_with_identity(identity):
    registry._loaded.clear()
    return registry.load_identity(identity).encode_queries(["w1"])


def test_sentence_encoder_loads_offline(snapshot):
    expected = load(snapshot, pooling="cls").encode_queries(["w1"])
    add_cls_pooling(snapshot)
    identity = registry.identify_encoder("user/tiny")
    assert identity.revision == COMMIT
    np.testing.assert_array_equal(encode_with_identity(identity), expected)


def test_new_process_loads_offline(snapshot, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    script = "import spann.encoders; print(spann.encoders.load('user/tiny').dim)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"32\n"


def test_uncached_modules_json_is_recorded_as_absent(snapshot):
    identity = registry.identify_encoder("user/tiny")
    expected = load(snapshot).encode_queries(["w1"])
    add_cls_pooling(snapshot)
    np.testing.assert_array_equal(encode_with_identity(identity), expected)


def test_cache_that_never_looked_for_modules_json_is_rejected(snapshot):
    (marks := snapshot.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (marks / "added_tokens.json").touch()
    with pytest.raises(spann.InvalidInputError, match=r"modules\.json of user/tiny is not in"):
        load("user/tiny")
    (marks / "modules.json").touch()
    assert "features" not in load("user/tiny").settings
