"""Build a sharded index. Its tasks share only a directory, and each may be run again."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from secrets import token_hex

from ..config import BuildSettings, ShardSettings
from ..dense.build import budget as budgets
from ..dense.build.checkpoints import Checkpoints
from ..dense.build.ingestion import BuildInput, Ingestion
from ..dense.build.sizing import choose_layout
from ..dense.build.spool import Spool, scatter_records
from ..errors import InvalidInputError, SpannError
from ..ingest.records import Records
from ..kernels.distances import VectorSpec
from ..parallel import make_slices, open_progress_bar
from ..shard.builder import build_index
from ..storage.directory import stage_index
from ..storage.manifest import MANIFEST_NAME, sync_path
from ..system import get_core_count
from .calibration import calibrate_router, load_tuning_queries, save_tuning_queries, split_queries
from .capacity import check_shards, estimate_max_shard_rows, estimate_sharded_peak_disk_bytes
from .generation import ROUTING, Generation, RouterState, get_shard_directory, write_state
from .messages import NeighborsRequest, ShardRequest
from .partitioning import MIN_ROWS_PER_SHARD, fit_routing
from .routing import Routing
from .runners import Runner, Task, open_process_runner
from .transport import ShardTransport, open_shard

_MAX_PIECES, _MIN_ROWS_PER_PIECE = 64, 1 << 17
_MIN_ROWS_FOR_PROCESSES = 50_000  # starting them takes longer than building fewer


def build_shards(
    path: Path, rows: BuildInput, settings: BuildSettings, sharding: ShardSettings, overwrite: bool
) -> None:
    layout, shards, count = choose_layout(rows.spec, settings.compact), sharding.shards, rows.count
    memory_limit = settings.serving_memory if settings.enforce_serving_memory else None
    check_shards(layout, count, shards, memory_limit)
    max_rows = estimate_max_shard_rows(count, shards)
    serving_memory = settings.serving_memory and settings.serving_memory // shards
    overrides = {"serving_memory": serving_memory, "is_shard": True, "metadata": dict[str, str]()}
    shard_settings = settings.model_copy(update=overrides)
    budget = budgets.BuildBudget.from_settings(layout, max_rows, shard_settings)
    if budget.part_rows < MIN_ROWS_PER_SHARD * shards:
        raise InvalidInputError(
            f"memory: it holds a sample of {budget.part_rows:,} rows, which is too few to learn "
            f"{shards} shards from; expected {MIN_ROWS_PER_SHARD} for each"
        )
    min_memory = budgets.estimate_min_memory(layout, max_rows, serving_memory)
    with (
        stage_index(path, overwrite, resume=True) as generation,
        _open_runner(sharding, count, min_memory, settings) as runner,
    ):
        workers = shards if sharding.ray else get_core_count()
        disk_bytes = estimate_sharded_peak_disk_bytes(
            layout, count, shards, workers, shard_settings
        )
        budgets.check_disk_space(generation.parent, disk_bytes)
        work = Checkpoints(generation.parent, is_durable=True)
        resume_key = settings.model_copy(update={"memory": None}), shards
        ingestion = Ingestion(rows, resume_key, work, budget.working_bytes)
        budgets.check_disk_space(generation.parent, disk_bytes + 3 * ingestion.document_bytes)
        work.run_once("routing", lambda: _fit_routing(generation, ingestion, shards, budget, work))
        if rows.tuning_queries is not None:
            save_tuning_queries(generation, rows.tuning_queries)

        spans = make_slices(count, max(-(-count // _MAX_PIECES), _MIN_ROWS_PER_PIECE))
        pieces = [work.directory / f"piece-{number}" for number in range(len(spans))]
        scatter = partial(_scatter_rows, generation, ingestion.spool)
        tasks: list[Task] = [partial(scatter, *pair) for pair in zip(spans, pieces, strict=True)]
        _run_tasks(runner, tasks, "sharding")
        ingestion.spool.remove()
        shard_settings = shard_settings.model_copy(update={"memory": runner.memory})
        build = partial(_build_shard, generation, pieces, rows.spec, shard_settings)
        _run_tasks(runner, [partial(build, number) for number in range(shards)], "building shards")

        write_state(generation, RouterState(metadata=settings.metadata))
        built = Generation(generation)
        built.update_state(**calibrate_router(built, _TaskTransport(generation, runner)))
        work.remove()


def _open_runner(
    sharding: ShardSettings, count: int, min_memory: int, settings: BuildSettings
) -> AbstractContextManager[Runner]:
    if sharding.ray:
        from .ray_runtime import open_ray_runner

        return open_ray_runner(sharding.ray, settings.memory)
    memory = budgets.choose_memory_limit(settings.memory, min_memory, "a shard's rows")
    worker_memory = memory - budgets.PROCESS_BYTES  # this process waits beside its workers
    workers = min(get_core_count(), sharding.shards, worker_memory // (2 * min_memory))
    if workers > 1 and count >= _MIN_ROWS_FOR_PROCESSES:
        return open_process_runner(workers, worker_memory)
    return open_process_runner(1, memory)


def _run_tasks(runner: Runner, tasks: list[Task], label: str | None) -> list:
    results = []
    with open_progress_bar(label, len(tasks)) as bar:
        for result in runner.run_tasks(tasks):
            results.append(result)
            bar.update()
    return results


def _fit_routing(
    generation: Path,
    ingestion: Ingestion,
    shards: int,
    budget: budgets.BuildBudget,
    work: Checkpoints,
) -> None:
    (directory := work.directory / "learning").mkdir(exist_ok=True)
    checkpoints = Checkpoints(directory, is_durable=False)
    checkpoints.reset()
    generation.mkdir(exist_ok=True)
    routing = fit_routing(ingestion.spool, shards, ingestion.fit_space(), budget, checkpoints)
    routing.save(generation / ROUTING)
    checkpoints.remove()


def _scatter_rows(generation: Path, source: Spool, span: slice, piece: Path) -> None:
    """Write the input rows in `span` to one spool for each shard."""
    if piece.exists():
        return
    # A worker that is presumed lost may still be writing, so each has its own directory.
    routing, temporary = Routing.load(generation / ROUTING), piece.with_suffix(f".{token_hex(4)}")
    temporary.mkdir()
    spools = [Spool(temporary / str(number), source.spec) for number in range(routing.shard_count)]
    for spool in spools:
        spool.clear()
    for records, positions in source.read_batches(span):
        rows, shards, is_copy = routing.assign_shards(source.spec.unpack(records.bodies))
        assigned = replace(records.take(rows), is_copy=is_copy)
        scatter_records(assigned, positions[rows], shards, spools)
    for path in (*temporary.iterdir(), temporary):
        sync_path(path)
    temporary.rename(piece)
    sync_path(piece.parent)


def _build_shard(
    generation: Path, pieces: list[Path], spec: VectorSpec, settings: BuildSettings, number: int
) -> None:
    directory = get_shard_directory(generation, number)
    spools = [Spool(piece / str(number), spec) for piece in pieces]

    def read_batches() -> Iterator[Records]:
        return (records for spool in spools for records, _ in spool.read_batches())

    if not (directory / MANIFEST_NAME).exists():
        if (queries := load_tuning_queries(generation, spec.dim)) is not None:
            queries = split_queries(Routing.load(generation / ROUTING), queries).get(number)
        rows = BuildInput(spec, sum(map(len, spools)), read_batches, queries)
        build_index(directory, rows, settings, overwrite=False)
    for spool in spools:
        spool.remove()


def _handle_request[R](directory: Path, max_mapped_bytes: int, request: ShardRequest[R]) -> R:
    return request.run_on_shard(open_shard(directory, "auto", max_mapped_bytes))


class _TaskTransport(ShardTransport):
    """One process at a time opens a shard, so the directory may be on a network file system."""

    def __init__(self, generation: Path, runner: Runner) -> None:
        self._generation, self._runner = generation, runner

    def try_send[R](self, requests: Mapping[int, ShardRequest[R]]) -> dict[int, R | SpannError]:
        limit = max((self._runner.memory or 2**62) // 2 - budgets.PROCESS_BYTES, 0)
        tasks: list[Task] = [
            partial(_handle_request, get_shard_directory(self._generation, number), limit, request)
            for number, request in requests.items()
        ]
        label = "calibrating" if NeighborsRequest in map(type, requests.values()) else None
        return dict(zip(requests, _run_tasks(self._runner, tasks, label), strict=True))
