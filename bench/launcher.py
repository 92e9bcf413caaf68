"""The systems that can be measured, and the worker processes that run them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError, UnsupportedError
from ..system import get_core_count
from .dataset import Dataset
from .systems.job import Job

COLD, CACHED = "cold", "cached"
LATENCY, THROUGHPUT = "latency", "throughput"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LANCE_CPU_THREADS")


@dataclass(frozen=True)
class System:
    name: str
    adapter: str  # a module of the systems package
    modes: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)
    index_owner: str = ""  # the system whose index this one searches, if not its own
    python: str = sys.executable
    is_baseline: bool = False  # SPANN's ratios are against the fastest baseline of each mode

    def list_sweeps(self) -> list[tuple[str, str]]:
        """Return the kind and the mode of each sweep. An ablation variant has only latency."""
        kinds = [LATENCY] if self in ABLATION else [LATENCY, THROUGHPUT]
        return [(kind, mode) for kind in kinds for mode in self.modes]


SPANN = System("spann", "spann_index", (COLD, CACHED))
ABLATION = [
    System("spann-unbounded", SPANN.adapter, (COLD,), {"build": {"bounded": False}}),
    System("spann-no-copies", SPANN.adapter, (COLD,), {"build": {"copies": 1}}),
    System("spann-compact", SPANN.adapter, (COLD,), {"build": {"compact": True}}),
    System("spann-no-neighbors", SPANN.adapter, (COLD,), {"build": {"compact": True, "copies": 8}}),
    System("spann-fixed-nprobe", SPANN.adapter, (COLD,), {"rule": "fixed"}, index_owner="spann"),
    System("spann-epsilon", SPANN.adapter, (COLD,), {"rule": "epsilon"}, index_owner="spann"),
]
_PEERS = [
    System("faiss-hnsw", "faiss_index", (CACHED,), {"kind": "hnsw"}),
    System("faiss-ivf", "faiss_index", (CACHED,), {"kind": "ivf"}),
    System("lancedb", "lance_table", (CACHED,)),
    System("sptag", "sptag_spann", (COLD,), python="", is_baseline=True),
    System("diskann", "diskann", (COLD,), python="", is_baseline=True),
    System("alayalaser", "alayalaser", (COLD,), {"cache_gb": 1.0}, python="", is_baseline=True),
    System(
        "alayalaser-5mb",
        "alayalaser",
        (COLD,),
        {"cache_gb": 0.005},
        "alayalaser",
        python="",
        is_baseline=True,
    ),
    System("symphonyqg", "symphonyqg", (CACHED,), {"degree": 32}, python="", is_baseline=True),
    System("symphonyqg-64", "symphonyqg", (CACHED,), {"degree": 64}, python="", is_baseline=True),
]


def parse_peer(spec: str) -> System:
    """Return the system for `spec`, a value of --peer: NAME or NAME=PYTHON."""
    name, _, python = spec.partition("=")
    peers = {peer.name: peer for peer in _PEERS}
    if name not in peers:
        raise InvalidInputError(f"peer: expected one of {', '.join(peers)}, received {name!r}")
    if not (executable := shutil.which(python or peers[name].python)):
        raise InvalidInputError(f"peer: expected {name}=PYTHON of its venv, received {spec!r}")
    # A worker has another working directory. Resolving symlinks would leave the venv.
    return replace(peers[name], python=str(Path(executable).absolute()))


class Worker:
    """Runs `system` on `data` in subprocesses, with its files in a subdirectory of `out`."""

    def __init__(self, system: System, data: Dataset, out: Path) -> None:
        self._system, self._directory = system, out.absolute() / (system.index_owner or system.name)
        self._job = Job(
            adapter=system.adapter,
            directory=str(self._directory / "index"),
            base=str(data.base),
            dtype=data.vectors.dtype.name,
            count=len(data.vectors),
            dim=data.vectors.shape[1],
            metric=data.metric,
            threads=get_core_count(),
            options=system.options,
        )

    def build_index(self) -> dict[str, float]:
        """Build the index, unless an earlier run did, and return the build's time and size."""
        result_file = self._directory / "build.json"
        if not result_file.exists():
            shutil.rmtree(self._job.directory, ignore_errors=True)
            Path(self._job.directory).mkdir(parents=True)
            self._run_job("build", self._job, result_file, {})
        return json.loads(result_file.read_text())

    def run_sweep(self, kind: str, mode: str, queries: Path, **fields: Any) -> list[dict]:
        """Return the LATENCY or THROUGHPUT of each search setting. `fields` are those of `Job`."""
        job = replace(self._job, queries=str(queries), cold=mode == COLD, **fields)
        result_file = self._directory / "search.json"
        thread_count = 1 if kind == LATENCY else job.threads
        self._run_job(kind, job, result_file, dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
        return json.loads(result_file.read_text())

    def _run_job(self, action: str, job: Job, result_file: Path, env: dict[str, str]) -> None:
        job_file, log = self._directory / "job.json", self._directory / "log"
        job_file.write_text(json.dumps(asdict(job)))
        env = {**os.environ, **env, "PYTHONPATH": str(Path(__file__).parent)}
        args: list = [self._system.python, "-m", "systems.worker", action, job_file, result_file]
        with log.open("w") as file:
            status = subprocess.call(args, cwd=self._directory, stdout=file, stderr=file, env=env)
        if status:
            cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
            if status == -signal.SIGILL:
                cause = "its wheel uses instructions that this CPU lacks"
            raise UnsupportedError(
                f"the {action} job of {self._system.name} failed: {cause} (see {log})"
            )
