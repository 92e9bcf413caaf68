"""Link prediction: the training links, their loss, and evaluation on held-out links."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...parallel import make_slices
from ..pooling import normalize_vectors
from ..training.transformer import MASK_BIAS

_CANDIDATE_COUNT, _TEMPERATURE, _NEIGHBORHOOD_DROPOUT, _NEIGHBOR_DROPOUT = 300, 0.05, 0.1, 0.1


def _pack_links(links: np.ndarray) -> np.ndarray:
    """Return an integer key for each link, which is the same for both directions."""
    return links.min(-1) << 32 | links.max(-1)


def hold_out_links(links: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training links and `count` held-out links, whose reverses are in neither set."""
    keys = _pack_links(links)
    unique_indices = np.unique(keys, return_index=True)[1]
    held_out = np.random.default_rng(seed).choice(unique_indices, count, replace=False)
    return links[~np.isin(keys, keys[held_out])], links[held_out]


class Links:
    """The training links, and each node's neighbors.

    A list in `neighbors` has up to `limit + 1` nodes. The extra one replaces an excluded neighbor.
    """

    def __init__(
        self, links: np.ndarray, neighbors: Sequence[list[int]], limit: int, device: torch.device
    ) -> None:
        self.links, self._limit, self._device = links, limit, device
        self.neighbors = [nodes[:limit] for nodes in neighbors]
        self._table = np.array([[*nodes, *[-1] * (limit + 1 - len(nodes))] for nodes in neighbors])
        self._sorted_keys = np.unique(_pack_links(links))

    def _is_linked(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return, with broadcasting, whether two nodes have a training link or are the same."""
        keys = _pack_links(np.stack(np.broadcast_arrays(sources, targets), -1))
        has_link = self._sorted_keys.take(self._sorted_keys.searchsorted(keys), mode="clip") == keys
        return has_link | (sources == targets)

    def gather_neighbors(
        self, nodes: np.ndarray, is_allowed: np.ndarray | bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the padded neighbors of `nodes`, and a mask of the first `limit` allowed ones."""
        table = self._table[nodes]
        mask = (table >= 0) & is_allowed
        mask &= mask.cumsum(1) <= self._limit
        return torch.from_numpy(table).to(self._device), torch.from_numpy(mask).to(self._device)

    def compute_loss(
        self, rng: np.random.Generator, count: int, encode: Callable[..., Tensor]
    ) -> Tensor:
        """Return the contrastive loss of `count` random links, with in-batch negatives.

        `encode` receives nodes, their neighbors and the mask. A node's neighbors exclude the other
        end of its link. Some neighbors are dropped, and some nodes get none, like a query.
        """
        sources, targets = self.links[rng.integers(len(self.links), size=count)].T
        nodes = np.append(sources, targets)
        is_allowed = self._table[nodes] != np.roll(nodes, count)[:, None]
        is_allowed &= rng.random(is_allowed.shape) > _NEIGHBOR_DROPOUT
        is_allowed &= rng.random((len(nodes), 1)) > _NEIGHBORHOOD_DROPOUT
        vectors = functional.normalize(encode(nodes, *self.gather_neighbors(nodes, is_allowed)))
        is_false_negative = self._is_linked(sources[:, None], targets) & ~np.eye(count, dtype=bool)
        scores = vectors[:count] @ vectors[count:].T / _TEMPERATURE
        scores = scores + MASK_BIAS * torch.from_numpy(is_false_negative).to(self._device)
        labels = torch.arange(count, device=self._device)
        forward, backward = (functional.cross_entropy(s, labels) for s in (scores, scores.T))
        return (forward + backward) / 2

    def evaluate_vectors(self, vectors: np.ndarray, held_out: np.ndarray) -> dict[str, np.ndarray]:
        """Return metrics of the rank of each held-out link's target, by exact search.

        The source is the query, and nodes that it has a training link to are ignored. P@1 is among
        the targets of 300 links, and the other metrics are among all records. Ties rank last.
        """
        vectors, ranks, is_first = normalize_vectors(vectors), [], []
        for batch in make_slices(len(held_out), _CANDIDATE_COUNT):
            for source, target in held_out[batch]:
                scores = vectors @ vectors[source]
                higher = np.flatnonzero(scores >= scores[target])
                higher = higher[(higher != target) & ~self._is_linked(np.array(source), higher)]
                ranks.append(1 + len(higher))
                is_first.append(not np.isin(higher, held_out[batch, 1]).any())
        rank = np.array(ranks)
        return {"P@1": np.array(is_first), "MRR": 1 / rank, "R@10": rank <= 10}
