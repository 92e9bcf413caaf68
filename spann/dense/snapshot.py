"""The dense index of one version, in the form that kernels take."""

from typing import NamedTuple

import numpy as np

from ..storage.layout import Layout, Tables
from ..storage.store import WriteTransaction
from ..storage.version import Version
from .centroids.space import RoutingSpace
from .centroids.vectors import Centroids


class Snapshot(NamedTuple):
    layout: Layout
    space: RoutingSpace
    centroids: Centroids
    tables: Tables

    def with_live_rows(self, bitmap: np.ndarray) -> Snapshot:
        """Return a copy in which only the rows set in `bitmap` are live."""
        return self._replace(tables=self.tables._replace(live=bitmap))


def make_snapshot(source: Version | WriteTransaction) -> Snapshot:
    """Group the arrays of a committed or pending version, without copying them."""
    meta, arrays, layout = source.meta, source.arrays, source.meta.layout
    transform = arrays["centre"], arrays["shuffles"], arrays["signs"]
    space = RoutingSpace(layout.spec.metric, meta.longest, meta.scale, *transform)
    centroids = Centroids(arrays["heads"], arrays["links"], arrays["entries"], layout.width)
    return Snapshot(layout, space, centroids, source.tables)
