"""AlayaLaser, an SSD graph from the `alayalite[laser]` wheel, with its authors' settings."""

import os
from pathlib import Path

import numpy as np
from alayalite.laser import BuildParams, Index

from .job import Job, Setting, Sweep

QUERY_DTYPE = "float32"
HEADER_BYTES = 8


def build_index(job: Job) -> None:
    if job.metric == "dot":
        raise ValueError("AlayaLaser has no inner-product metric")
    # Its authors quantize 256 principal components of long vectors, and all 128 of SIFT's.
    params = BuildParams(main_dim=256 if job.dim >= 256 else 128, R=64, L=200)
    index = Index.fit(
        job.base if job.dtype == "float32" else job.map_vectors().astype(np.float32),
        job.directory,
        build_params=params,
        num_threads=job.threads,
        dram_budget_gb=16.0,
        auto_load=False,
    )
    # Searches read none of the build's intermediate files, so they do not count as disk use.
    for suffix in ("raw.fbin", "vamana_graph.index"):
        Path(f"{index.prefix}_{suffix}").unlink(missing_ok=True)
    # Loading checks the header and the length of this one, so it becomes a sparse file.
    projected_rows = Path(f"{index.prefix}_pca_base.fbin")
    for length in (HEADER_BYTES, projected_rows.stat().st_size):
        os.truncate(projected_rows, length)


def sweep_settings(job: Job) -> Sweep:
    index = Index.from_prefix(f"{job.directory}/laser", job.options["cache_gb"])
    for beam, size in job.make_beam_grid((2, 4, 8, 16), (10, 16, 24, 36, 54, 80, 120, 180, 360)):
        index.set_params(ef_search=size, num_threads=job.threads, beam_width=beam)
        yield Setting(
            f"ef={size} beam={beam}",
            lambda query: index.search(query, job.k),
            lambda queries: index.batch_search(queries, job.k),
        )
