"""Microsoft's SPANN, from the `sptag` wheel, with the published SIFT1B posting settings."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from sptag import SPTAG

from .job import Job, Setting, Sweep

VALUE_TYPES = {"uint8": "UInt8", "int8": "Int8", "float32": "Float"}
VECTORS_PER_POSTING = 93
PAGE_BYTES = 4096


def build_index(job: Job) -> None:
    if job.metric == "dot":
        raise ValueError("SPTAG's disk index has no inner-product metric")
    value_type = VALUE_TYPES[job.dtype]
    entry_bytes = job.dim * np.dtype(job.dtype).itemsize + 4
    pages = math.ceil(VECTORS_PER_POSTING * entry_bytes / PAGE_BYTES)
    stage = {"isExecute": "true", "NumberOfThreads": job.threads}
    sections: dict[str, dict[str, object]] = {
        "Base": {
            "ValueType": value_type,
            "Dim": job.dim,
            "DistCalcMethod": "L2",
            "IndexAlgoType": "BKT",
            "VectorType": "DEFAULT",
            "VectorPath": job.base,
            "IndexDirectory": job.directory,
        },
        "SelectHead": {
            **stage,
            "Ratio": 0.12,
            "SelectThreshold": 10,
            "SplitFactor": 6,
            "SplitThreshold": 25,
            "BKTLambdaFactor": 1.0,
        },
        "BuildHead": {
            **stage,
            "MaxCheck": 2048,
            "MaxCheckForRefineGraph": 2048,
            "RefineIterations": 2,
        },
        "BuildSSDIndex": {
            **stage,
            "BuildSsdIndex": "true",
            "ReplicaCount": 8,
            "PostingPageLimit": pages,
            "SearchPostingPageLimit": pages,
            "InternalResultNum": 64,
            "SearchInternalResultNum": 256,
            "MaxCheck": 2048,
            "MaxDistRatio": 8.0,
            "TmpDir": job.directory,
        },
    }
    index = SPTAG.AnnIndex("SPANN", value_type, job.dim)
    for section, parameters in sections.items():
        for name, value in parameters.items():
            index.SetBuildParam(name, str(value), section)
    if not index.BuildSPANN(False):
        raise RuntimeError(f"SPTAG failed to build the index in {job.directory}")
    index.Save(job.directory)


def sweep_settings(job: Job) -> Sweep:
    # Loading takes the thread count of a batch from this file, and allocates buffers for it.
    config = Path(job.directory, "indexloader.ini")
    thread_setting = f"NumberOfThreads={job.threads}"
    config.write_text(re.sub(r"(?m)^NumberOfThreads=\d+", thread_setting, config.read_text()))
    index = SPTAG.AnnIndex.Load(job.directory)

    def search_query(query: np.ndarray) -> Any:
        return index.Search(query, job.k)[0]

    def search_batch(queries: np.ndarray) -> Any:
        return np.reshape(index.BatchSearch(queries, len(queries), job.k, False)[0], (-1, job.k))

    grid = {
        128: (12, 16, 24),
        256: (12, 16, 24, 32),
        512: (24, 32, 48, 64, 100),
        1024: (64, 100, 128),
        2048: (160, 256),
    }
    for checks, counts in grid.items():
        index.SetSearchParam("MaxCheck", str(checks), "BuildHead")
        for postings in (count for count in counts if count >= job.k):
            index.SetSearchParam("SearchInternalResultNum", str(postings), "BuildSSDIndex")
            yield Setting(f"MaxCheck={checks} postings={postings}", search_query, search_batch)
