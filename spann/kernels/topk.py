"""Top-k selection over a stream of candidates, ordered by distance key and then by id."""

from typing import NamedTuple

import numpy as np

from .jit import inline, jitable, to_int64

NO_ID = np.iinfo(np.int64).max


class Heap(NamedTuple):
    """A fixed-size max-heap. Unused entries have an infinite key, so `keys[0]` is the bound."""

    keys: np.ndarray  # float64
    ids: np.ndarray  # int64
    tags: np.ndarray  # int64: caller-defined data for each candidate

    @staticmethod
    def allocate(shape: int | tuple[int, int]) -> Heap:
        """Return an uninitialized heap. Call `clear_heap` before use."""
        return Heap(np.empty(shape), np.empty(shape, np.int64), np.empty(shape, np.int64))


@inline
def get_heap(heaps: Heap, row: int) -> Heap:
    return Heap(heaps.keys[row], heaps.ids[row], heaps.tags[row])


@jitable
def clear_heap(heap: Heap) -> None:
    for i in range(len(heap.keys)):
        heap.keys[i], heap.ids[i], heap.tags[i] = np.inf, NO_ID, 0


@inline
def can_insert(heap: Heap, key: float, id_: int) -> bool:
    return key < heap.keys[0] or (key == heap.keys[0] and id_ < heap.ids[0])


@jitable
def _sift_down(heap: Heap, size: int, key: float, id_: int, tag: int) -> None:
    keys, ids, tags = heap
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size:
            left, right = keys[child], keys[child + 1]
            child += (right > left) | ((right == left) & (ids[child + 1] > ids[child]))
        if keys[child] < key or (keys[child] == key and ids[child] <= id_):
            break
        keys[node], ids[node], tags[node] = keys[child], ids[child], tags[child]
        node = child
    keys[node], ids[node], tags[node] = key, id_, tag


@inline
def replace_worst(heap: Heap, key: float, id_: int, tag: int) -> None:
    _sift_down(heap, len(heap.keys), key, id_, to_int64(tag))


@jitable
def sort_heap(heap: Heap) -> None:
    """Sort `heap` in ascending order, with unused entries last."""
    keys, ids, tags = heap
    for last in range(len(keys) - 1, 0, -1):
        key, id_, tag = keys[last], ids[last], tags[last]
        keys[last], ids[last], tags[last] = keys[0], ids[0], tags[0]
        _sift_down(heap, last, key, id_, to_int64(tag))


@inline
def push_value(values: np.ndarray, size: int, value: int) -> None:
    """Add `value` to the min-heap `values[:size]`."""
    node = to_int64(size)
    while node > 0 and values[np.uint64(node - 1 >> 1)] > value:
        values[np.uint64(node)] = values[np.uint64(node - 1 >> 1)]
        node = node - 1 >> 1
    values[np.uint64(node)] = value


@inline
def pop_smallest(values: np.ndarray, size: int) -> int:
    """Remove and return the smallest value of the min-heap `values[:size]`."""
    smallest, last, node = values[0], values[size - 1], 0
    while 2 * node + 2 < size:
        child = 2 * node + 1
        child += values[np.uint64(child + 1)] < values[np.uint64(child)]
        if values[np.uint64(child)] >= last:
            break
        values[np.uint64(node)], node = values[np.uint64(child)], child
    values[np.uint64(node)] = last
    return smallest


@jitable
def select_smallest(values: np.ndarray, size: int, count: int) -> None:
    """Move the `count` smallest of the distinct `values[:size]` to the front, their maximum last.

    This is quickselect, with a partition loop that has no branch to mispredict.
    """
    low, high, target = 0, size - 1, count - 1
    while low < high:
        middle = (low + high) >> 1
        first, second, last = values[low], values[middle], values[high]
        smallest, largest = min(first, second, last), max(first, second, last)
        pivot = first ^ second ^ last ^ smallest ^ largest
        if middle == low:
            values[low], values[high] = smallest, largest
            return
        values[low], values[middle], end = smallest, largest, np.uint64(low + 1)
        for i in range(np.uint64(low + 1), np.uint64(high)):
            value = values[i]
            values[i], values[end] = values[end], value
            end += np.uint64(value < pivot)
        values[high], values[end], position = values[end], pivot, to_int64(end)
        if position == target:
            return
        low, high = (position + 1, high) if position < target else (low, position - 1)
