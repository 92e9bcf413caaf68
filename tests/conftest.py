"""Fixtures that more than one test file uses."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support.oracle import make_embeddings
from support.paths import TESTS_DIRECTORY
from support.release import ARCHIVE_PATH, Oracle
from support.servers import run_server

import spann
import spann.encoders  # Disables telemetry before the libraries that send it are imported.


@pytest.fixture(scope="session")
def rows():
    return make_embeddings(20_000, 72)


@pytest.fixture(scope="session")
def queries():
    return make_embeddings(400, 72, seed=1)


@pytest.fixture(scope="session")
def index_path(tmp_path_factory, rows):
    """Return the path of a shared L2 index of `rows`. Tests that modify it use `index_copy`."""
    path = tmp_path_factory.mktemp("shared") / "index"
    spann.Index.build(path, rows, metric="l2").close()
    return path


@pytest.fixture(scope="session")
def sharded_index_path(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("shared") / "shards"
    spann.Index.build(path, rows, metric="l2", shards=6).close()
    return path


@pytest.fixture
def sharded_index_copy(sharded_index_path, tmp_path):
    return shutil.copytree(sharded_index_path, tmp_path / "shards")


@pytest.fixture
def index(index_path):
    with spann.Index.open(index_path) as opened_index:
        yield opened_index


@pytest.fixture
def index_copy(index_path, tmp_path):
    return shutil.copytree(index_path, tmp_path / "copy")


@pytest.fixture
def build_index(tmp_path):
    """Return a function that builds an index at `tmp_path / "index"`."""

    def build_index(vectors, metric="l2", **settings):
        return spann.Index.build(tmp_path / "index", vectors, metric=metric, **settings)

    return build_index


@pytest.fixture
def direct_io_index(index_path):
    try:
        opened_index = spann.Index.open(index_path, io="direct")
    except spann.UnsupportedError as error:
        pytest.skip(str(error))
    with opened_index:
        yield opened_index


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with run_server(directory / "data", directory / "log") as running_server:
        yield running_server


@pytest.fixture(scope="session")
def plugin_encoder(tmp_path_factory):
    """Install support/plugin.py as a third-party package, and return its encoder's name."""
    directory, dist_info = tmp_path_factory.mktemp("plugin"), "words_plugin-1.dist-info"
    with zipfile.ZipFile(path := directory / "words_plugin-1-py3-none-any.whl", "w") as wheel:
        wheel.write(TESTS_DIRECTORY / "support" / "plugin.py", "words_plugin.py")
        wheel.writestr(
            f"{dist_info}/METADATA", "Metadata-Version: 2.1\nName: words_plugin\nVersion: 1\n"
        )
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(
            f"{dist_info}/entry_points.txt", "[spann.encoders]\nwords = words_plugin:Words\n"
        )
        wheel.writestr(f"{dist_info}/RECORD", "")
    install_command = ["pip", "install", "--no-index", "--target", directory / "site", path]
    subprocess.run([sys.executable, "-m", *install_command], check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory / "site")
        patch.setenv("PYTHONPATH", str(directory / "site"), prepend=":")
        yield "words"


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Return a `TinyModels`. It is imported here because it imports torch."""
    from support.tiny_models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def audience_index(tmp_path_factory):
    """Yield an index and the ids of one audience. audiences.csv beside it has 60 other audiences.

    Six dimensions determine membership, and two of high variance are noise. Odd rows have
    string ids.
    """
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("shop")
    vectors = rng.normal(size=(600, 8)) * ([1] * 6 + [8] * 2)
    ids = [str(n) if n % 2 else n for n in range(600)]
    payloads = [{"north": n < 300} for n in range(600)]
    audiences = [(vectors[:, :6] @ rng.normal(size=6)).argsort()[:90] for _ in range(61)]
    lines = (f"a{n},{row}\n" for n, rows in enumerate(audiences[1:]) for row in rows)
    (directory / "audiences.csv").write_text("Audience,id\n" + "".join(lines))
    with spann.Index.build(directory / "shop", vectors, ids, payloads, "dot") as index:
        yield index, [ids[row] for row in audiences[0]]


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE_PATH, directory, filter="data")
    return directory


@pytest.fixture
def copy_release_fixture(release_directory, tmp_path, request):
    """Return a function that copies a released index and returns its directory and oracle."""

    def copy_named_fixture(name):
        if name == "passages":
            request.getfixturevalue("plugin_encoder")
        directory = shutil.copytree(release_directory / name, tmp_path / name)
        return directory, Oracle(directory)

    return copy_named_fixture


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "none", disk]).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
