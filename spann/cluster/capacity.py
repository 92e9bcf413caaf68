"""Estimate an index's memory, disk space and build time from its row count and dimension."""

import math
from typing import Annotated, NamedTuple

from pydantic import ByteSize, Field

from ..config import MAX_ROWS, MAX_SHARDS, BuildSettings, CreateSettings
from ..dense.build.budget import estimate_index_bytes, estimate_min_memory, estimate_peak_disk_bytes
from ..dense.build.sizing import check_serving_memory, choose_layout, estimate_serving_bytes
from ..dense.build.spool import get_spool_row_bytes
from ..errors import InvalidInputError
from ..kernels.distances import VectorSpec
from ..storage.layout import Layout
from ..system import get_core_count
from .partitioning import COPIED_SHARE, MIN_ROWS_PER_SHARD

_TARGET_SHARD_ROWS, _TARGET_SHARD_BYTES = 100_000_000, 400 << 30
_MAX_TO_MEAN_SHARD_RATIO = 1.15
_SORTED_ID_BYTES = 60
# Fitted to the builds in docs/benchmarks.md.
_CORE_SECONDS_PER_ROW, _WIDTH_EXPONENT, _ROWS_EXPONENT = 62e-6, 1.25, 0.05
_SHARDING_OVERHEAD, _READ_SECONDS_PER_ROW = 0.3, 1.3e-6


class PlanSettings(CreateSettings):
    count: Annotated[float, Field(ge=1, le=MAX_ROWS * MAX_SHARDS)]
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] | None = None
    cores: Annotated[int, Field(ge=1)] | None = None
    serving_memory: ByteSize | None = None
    copies: int | None = None
    compact: bool = False


class ResourceEstimate(NamedTuple):
    """The estimates that `spann plan` prints."""

    shards: int
    rows_a_shard: int
    serving_bytes: int
    disk_bytes: int
    peak_disk_bytes: int
    least_build_bytes: int
    build_seconds: int
    cores: int


def _estimate_mean_rows(count: int, shards: int) -> int:
    return math.ceil(count * (1 + COPIED_SHARE * (shards > 1)) / shards)


def estimate_max_shard_rows(count: int, shards: int) -> int:
    imbalance = _MAX_TO_MEAN_SHARD_RATIO if shards > 1 else 1
    return math.ceil(_estimate_mean_rows(count, shards) * imbalance)


def check_shards(layout: Layout, count: int, shards: int, serving_memory: int | None) -> None:
    """Raise unless `count` rows can be divided among `shards` within `serving_memory` bytes."""
    if shards > 1 and count < MIN_ROWS_PER_SHARD * shards:
        raise InvalidInputError(
            f"shards: expected at least {MIN_ROWS_PER_SHARD} rows for each shard, to train the "
            f"routing; received {count:,} rows for {shards} shards"
        )
    if (max_rows := estimate_max_shard_rows(count, shards)) > MAX_ROWS:
        min_shards = math.ceil(2 * estimate_max_shard_rows(count, 2) / MAX_ROWS)
        raise InvalidInputError(
            f"shards: expected at least {min_shards:,} for {count:,} rows, received {shards:,}"
        )
    check_serving_memory(layout, max_rows, serving_memory, shards)


def estimate_sharded_peak_disk_bytes(
    layout: Layout, count: int, shards: int, workers: int, settings: BuildSettings
) -> int:
    """Return the peak disk usage of `workers` concurrent shard builds, each with `settings`."""
    rows, row_bytes = _estimate_mean_rows(count, shards), get_spool_row_bytes(layout.spec)
    shard_bytes = estimate_index_bytes(layout, rows, settings)
    temp_bytes = estimate_peak_disk_bytes(layout, rows, settings) - shard_bytes + rows * row_bytes
    build_bytes = shards * shard_bytes + min(workers, shards) * temp_bytes
    scatter_bytes = (count + shards * rows) * row_bytes
    return max(scatter_bytes, build_bytes) + count * _SORTED_ID_BYTES


def estimate_resources(plan: PlanSettings) -> ResourceEstimate:
    """Estimate the resources for `plan`, choosing a shard count if it has none."""
    layout = choose_layout(VectorSpec.from_names(plan.dtype, "l2", plan.dim), plan.compact)
    count, cores = int(plan.count), plan.cores or get_core_count()
    settings = BuildSettings.parse(metric="l2", copies=plan.copies)
    unsharded_bytes = estimate_index_bytes(layout, count, settings)
    default_shards = max(count / _TARGET_SHARD_ROWS, unsharded_bytes / _TARGET_SHARD_BYTES)
    shards = plan.shards or min(math.ceil(default_shards), MAX_SHARDS)
    rows, max_rows = _estimate_mean_rows(count, shards), estimate_max_shard_rows(count, shards)
    check_shards(layout, count, shards, plan.serving_memory)
    memory = plan.serving_memory and plan.serving_memory // shards
    settings = settings.model_copy(update={"serving_memory": memory})
    row_seconds = _CORE_SECONDS_PER_ROW * (layout.width / 128) ** _WIDTH_EXPONENT
    row_seconds *= max(rows / 1e6, 1) ** _ROWS_EXPONENT + _SHARDING_OVERHEAD * (shards > 1)
    read_seconds = count * _READ_SECONDS_PER_ROW * layout.width / 128  # not parallelized
    return ResourceEstimate(
        shards=shards,
        rows_a_shard=rows,
        serving_bytes=shards * estimate_serving_bytes(layout, rows, memory),
        disk_bytes=shards * estimate_index_bytes(layout, rows, settings),
        peak_disk_bytes=estimate_sharded_peak_disk_bytes(layout, count, shards, cores, settings)
        if shards > 1
        else estimate_peak_disk_bytes(layout, count, settings),
        least_build_bytes=estimate_min_memory(layout, max_rows, memory),
        build_seconds=math.ceil(shards * rows * row_seconds / cores + read_seconds * (shards > 1)),
        cores=cores,
    )
