"""The recall of typed questions against passages, on QMSum (Zhong et al., 2021; MIT)."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from ...index import Index
from ..dataset import compute_recall
from .qmsum import read_meetings

_MIN_WORDS, _LIVE_COUNT = 8, 400
_RECALL_TARGETS = (0.8, 0.9, 0.95, 0.99)


def _measure_recalls(name: str, index: Index, queries: np.ndarray, k: int = 10) -> dict[str, Any]:
    """Return a table row with the recall and the list count at each recall target."""
    true_keys = -np.array([hits.scores for hits in index.search_batch(queries, k, exact=True)])
    row = {"calibrated on": name, "k": k}
    for target in _RECALL_TARGETS:
        results = index.search_batch(queries, k, target)
        recall = compute_recall((-np.array(hits.scores) for hits in results), true_keys, 0)
        list_count = np.mean([hits.cost.postings for hits in results])
        row[str(target)] = f"{recall:.3f} ({list_count:.0f} lists)"
    return row


def run_scenario(directory: Path, out: Path, _: int) -> str:
    """Index each speaker turn. The first queries calibrate the index, and the rest test it."""
    meetings = read_meetings(directory)
    turns = (turn["content"] for meeting in meetings for turn in meeting["meeting_transcripts"])
    texts = [text for text in turns if len(text.split()) >= _MIN_WORDS]
    unique = sorted({q["query"] for meeting in meetings for q in meeting["specific_query_list"]})
    query_texts = np.random.default_rng(0).permutation(unique).tolist()
    live_texts, started = query_texts[:_LIVE_COUNT], time.perf_counter()
    with Index.build(out / "passages", documents=texts, progress=True) as index:
        seconds, queries = time.perf_counter() - started, index.encode(query_texts[_LIVE_COUNT:])
        rows = [_measure_recalls("spans", index, queries, k) for k in (1, 10, 100)]
        started = time.perf_counter()
        for text in live_texts:
            index.search(text)
        milliseconds = 1e3 * (time.perf_counter() - started) / len(live_texts)
        index.tune(live_texts)
        rows.append(_measure_recalls("real questions", index, queries))
        vectors, passages = np.array([row.vector for row in index.export()]), index.stats().passages
    with Index.build(out / "rows", vectors, metric="cosine") as index:
        rows.append(_measure_recalls("rows", index, queries))
    return (
        f"{tabulate(rows, 'keys')}\n{len(texts):,} records in {passages:,} passages, built in "
        f"{seconds:.0f} s. {len(queries):,} questions, at {milliseconds:.1f} ms each with encoding."
    )
