"""The top-k heap, against sorting."""

import numpy as np
import pytest
from support.kernels import compile_kernel

from spann.kernels import topk


@compile_kernel
def select_top_k(keys, ids, heap):
    topk.clear_heap(heap)
    for i in range(len(keys)):
        if topk.can_insert(heap, keys[i], ids[i]):
            topk.replace_worst(heap, keys[i], ids[i], 0)
    topk.sort_heap(heap)


@compile_kernel
def sort_by_min_heap(values, heap):
    for size in range(len(values)):
        topk.push_value(heap, size, values[size])
    for i in range(len(values)):
        values[i] = topk.pop_smallest(heap, len(values) - i)


@pytest.mark.parametrize("k", [1, 2, 7, 100])
def test_heap_keeps_best_ids_and_breaks_ties_by_id(k):
    rng = np.random.default_rng(k)
    keys_by_id, ids = rng.integers(0, 40, 3000).astype(np.float64), rng.permutation(3000)
    for stream in (ids, ids[np.argsort(-keys_by_id[ids], kind="stable")]):
        heap = topk.Heap.allocate(k)
        select_top_k(keys_by_id[stream], stream, heap)
        assert heap.ids.tolist() == sorted(ids.tolist(), key=lambda i: (keys_by_id[i], i))[:k]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8, 500])
def test_min_heap_returns_values_in_ascending_order(count):
    values = np.random.default_rng(count).integers(-50, 50, count)
    expected = sorted(values.tolist())
    sort_by_min_heap(values, np.empty(count, np.int64))
    assert values.tolist() == expected


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9, 100])
def test_selection_moves_the_smallest_values_to_the_front(size):
    select_smallest = compile_kernel(topk.select_smallest)
    for count in range(1, size + 1):
        values = np.append(np.random.default_rng(count).permutation(size), -1)
        select_smallest(values, size, count)
        assert sorted(values[:count]) == list(range(count)) and values[count - 1] == count - 1
        assert sorted(values[count:size]) == list(range(count, size)) and values[size] == -1
