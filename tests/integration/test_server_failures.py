"""The server in restricted containers, with corrupt collections, and under signals."""

import os
import shutil
import subprocess
from contextlib import suppress

import httpx
import numpy as np
import psutil
import pytest
from support.corruption import flip_vector_bit
from support.oracle import make_embeddings
from support.paths import get_data_file
from support.servers import read_log_events, run_server
from support.waiting import wait_until

import spann
from spann.storage.directory import stage_index

# Makes every mount but $0 read-only, and then runs the command as a user with no passwd entry.
READ_ONLY_ROOT_SCRIPT = """
set -e
for mount_point in $(cut -d ' ' -f 5 /proc/self/mountinfo | grep -v ^/proc); do
    mount -o remount,bind,ro "$mount_point" 2>/dev/null || true
done
mount --bind "$0" "$0"
mount -o remount,bind,rw "$0"
test ! -w / -a ! -w /tmp -a ! -w .
exec unshare --map-user=54321 --map-group=54321 "$@"
"""
MOCK_READ_ONLY_ROOT = """
import errno, os, pwd, sys

data_directory, check_access = sys.argv[2], os.access

def is_writable(path):
    return os.path.abspath(path).startswith((data_directory, os.devnull))

def reject_writes(event, arguments):
    is_write = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_ACCMODE)
    if is_write and not isinstance(path := arguments[0], int):
        if not is_writable(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

sys.addaudithook(reject_writes)
os.access = lambda path, mode: check_access(path, mode) and (mode != os.W_OK or is_writable(path))
pwd.getpwuid = {}.__getitem__
"""
FAIL_TO_OPEN = """
import spann
open_index = spann.Index.open
spann.Index.open = lambda path, **o: 1 / 0 if path.name == "a-bug" else open_index(path, **o)
"""


def can_run(*command):
    with suppress(FileNotFoundError):
        return subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return False


def list_hidden_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return [path for path in paths if any(part.startswith(".") for part in path.parts)]


def query_first_id(http, name, vector):
    response = http.post(f"/collections/{name}/points/query", json={"query": vector.tolist()})
    return response.raise_for_status().json()["result"]["points"][0]["id"]


@pytest.mark.usefixtures("server")  # It fills the kernel cache, as the image's build does.
@pytest.mark.parametrize("isolation", ["namespace", "mock"])
def test_arbitrary_user_on_read_only_root_serves_beside_corrupt_collections(
    isolation, index_path, rows, tmp_path
):
    data_directory, log_path = tmp_path / "data", tmp_path / "log"
    for name in ("a-bug", "a-corrupt", "good", "other"):
        shutil.copytree(index_path, data_directory / name)
    os.truncate(get_data_file(data_directory / "a-corrupt"), 50_000)
    launcher, setup = ["env", "-u", "HOME", "-u", "USER", "-u", "LOGNAME"], FAIL_TO_OPEN
    if isolation == "namespace":
        launcher += ["unshare", "-rm", "sh", "-c", READ_ONLY_ROOT_SCRIPT, data_directory]
        if not can_run(*launcher):
            pytest.skip("user and mount namespaces are not permitted")
    else:
        setup = MOCK_READ_ONLY_ROOT + setup
    with (
        run_server(data_directory, log_path, launcher=launcher, setup=setup) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert http.get("/readyz").status_code == 200
        # The warm-up succeeded, and compiled nothing.
        assert set(read_log_events(log_path)) == {
            "listening",
            "a collection cannot be opened",
            "ready",
        }
        assert query_first_id(http, "good", rows[5]) == 5
        assert http.get("/collections/a-corrupt").status_code == 503
        metrics = http.get("/metrics").text
        for name, is_up in {"a-bug": 0, "a-corrupt": 0, "good": 1, "other": 1}.items():
            assert f'spann_collection_up{{collection="{name}"}} {is_up}' in metrics

        points = [{"id": 5, "vector": (-rows[5]).tolist()}]
        http.put("/collections/good/points", json={"points": points}).raise_for_status()
        name = http.post("/collections/good/snapshots").json()["result"]["name"]
        files = {"snapshot": http.get(f"/collections/good/snapshots/{name}").content}
        http.post("/collections/a-corrupt/snapshots/upload", files=files).raise_for_status()
        assert query_first_id(http, "a-corrupt", -rows[5]) == 5
    assert server.process.returncode == 0


def test_server_is_ready_with_nothing_writable_and_corrupt_aliases(index_copy, rows, tmp_path):
    (index_copy / ".aliases.json").write_text("{")
    setup = MOCK_READ_ONLY_ROOT.replace("sys.argv[2]", "'/nonexistent'")
    with (
        run_server(index_copy, tmp_path / "log", "--read-only", setup=setup) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert http.get("/readyz").status_code == 200
        assert query_first_id(http, "copy", rows[5]) == 5
    assert "the warm-up failed, so the first requests may be slow" in read_log_events(
        tmp_path / "log"
    )


@pytest.mark.parametrize("source", ["index_path", "sharded_index_path"])
def test_checksum_failure_is_reported_until_verification_passes(server, source, rows, request):
    path = shutil.copytree(request.getfixturevalue(source), server.data_directory / "flipped")
    with (
        httpx.Client(base_url=server.url, timeout=120) as http,
        spann.connect(server.url) as client,
    ):

        def get_health():
            is_up = 'spann_collection_up{collection="flipped"} 1' in http.get("/metrics").text
            return http.get("/collections/flipped").json()["result"]["status"], is_up

        remote = client.open("flipped")
        assert get_health() == ("green", True)
        flip_vector_bit(path, rows[5])
        with pytest.raises(spann.DamagedIndexError):
            remote.search(rows[5])
        assert get_health() == ("red", False) and str(path) in remote.stats().read_error
        with pytest.raises(spann.DamagedIndexError):
            remote.verify()
        assert get_health() == ("red", False)
        flip_vector_bit(path, rows[5])
        remote.verify()
        assert get_health() == ("green", True) and client.drop("flipped")


def test_restart_removes_copies_of_a_killed_server_and_sigterm_cancels_a_build(tmp_path):
    data_directory, log_path = tmp_path / "data", tmp_path / "log"
    spann.Index.build(data_directory / "shop", make_embeddings(10, 4), metric="l2").close()
    setup = "import signal, tarfile\ntarfile.open = lambda *_: signal.raise_signal(signal.SIGKILL)"
    with run_server(data_directory, log_path, setup=setup) as server:
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{server.url}/collections/shop/snapshots")
        server.process.wait()
    assert list(data_directory.glob(".snapshots/**/*.mdb"))
    shutil.copytree(data_directory / "shop", data_directory / ".deleted-0123")
    for name in (".new.building", "shop/.building"):  # A restore, and an `optimize`.
        (data_directory / name / "work").mkdir(parents=True)
        (data_directory / name / "work" / "step.npz").touch()
        (data_directory / name / ".in-use").touch()

    np.save(tmp_path / "rows.npy", make_embeddings(10, 4))
    setup = (
        "import time, spann.parallel, spann.shard.builder as builder\n"
        "def write_slowly(store, *arguments, write=builder.write_contents):\n"
        "    while 'endless' in str(store.path):\n"
        "        spann.parallel.open_progress_bar('waiting', 1).update()\n"
        "        time.sleep(0.01)\n"
        "    write(store, *arguments)\n"
        "builder.write_contents = write_slowly"
    )
    with run_server(data_directory, log_path, f"--import-dir={tmp_path}", setup=setup) as server:
        assert list_hidden_files(data_directory) == []
        url = f"{server.url}/collections/endless/spann/build"
        httpx.post(url, json={"files": ["rows.npy"], "metric": "l2"}).raise_for_status()
        wait_until(lambda: httpx.get(url).json()["result"]["stage"] == "waiting")
        httpx.delete(f"{server.url}/collections/endless").raise_for_status()
        assert list_hidden_files(data_directory)  # The build is running, so its files stay.
    assert server.process.returncode == 0 and list_hidden_files(data_directory) == []
    assert "semaphore" not in log_path.read_text()
    assert len(spann.Index.open(data_directory / "shop")) == 10


def test_deleting_a_collection_removes_its_abandoned_copies(server):
    directory = server.data_directory
    with (
        pytest.raises(KeyboardInterrupt),
        stage_index(directory / "old", False, resume=True) as path,
    ):
        (path.parent / "work").mkdir()
        (path.parent / "work" / "step.npz").touch()
        raise KeyboardInterrupt
    spann.Index.create(directory / "other", 2, "l2").close()
    shutil.copytree(
        (directory / "other").rename(directory / "old"), directory / ".snapshots/old/.a"
    )
    assert (directory / ".old.building").exists()
    assert httpx.delete(f"{server.url}/collections/old").json()["result"]
    assert not (directory / ".old.building").exists()
    assert not any((directory / ".snapshots" / "old").iterdir())


def test_workers_survive_the_exit_of_an_orphan(index_copy, rows, tmp_path):
    """The server is PID 1 where that is permitted. In any case it has a child it did not start."""
    namespace = ["unshare", "-rpf", "--kill-child"]
    namespace = namespace if can_run(*namespace) else []
    # Exit code 3 from one of gunicorn's own workers would stop the server.
    script = '(until test -e "$0"; do sleep 0.1; done; exit 3) & exec "$@"'
    launcher = [*namespace, "sh", "-c", script, tmp_path / "exit"]
    options = "--read-only", "--workers=2"
    with (
        run_server(index_copy, tmp_path / "log", *options, launcher=launcher) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        process = psutil.Process(server.process.pid)
        (supervisor,) = process.children() if namespace else [process]
        try:
            assert query_first_id(http, "copy", rows[5]) == 5
            (orphan,) = (child for child in supervisor.children() if child.name() == "sh")
            (tmp_path / "exit").touch()
            wait_until(lambda: not orphan.is_running())
            assert query_first_id(http, "copy", rows[6]) == 6
        finally:
            supervisor.terminate()
        assert server.process.wait() == 0
