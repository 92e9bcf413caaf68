"""Random payloads and filters, for comparison with Qdrant's engine."""

SCALARS = [None, True, False, 0, 1, 7, -3, 1.0, 2.5, "7", "red", "Red fox", "fox, red", "blue"]


DATES = ["2024-01-05", "2024-01-05T10:00:00Z", "2024-01-05 12:30:00+02:00", "2023-12-31T23:59:59.5"]


KEYS = ["a", "b", "c.a", "c[].a", "a[0]", "a[]", "c", "missing"]


def make_random_value(rng, depth=0):
    sample = rng.random()
    if sample < 0.6 or depth > 1:
        return rng.choice(SCALARS + DATES)
    if sample < 0.9:
        return [make_random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return make_random_payload(rng, depth + 1)


def make_random_payload(rng, depth=0):
    payload = {key: make_random_value(rng, depth) for key in "ab" if rng.random() < 0.8}
    if depth == 0:
        items = [make_random_payload(rng, 1) for _ in range(rng.randrange(3))]
        payload["c"] = rng.choice([items, make_random_payload(rng, 1)])
    return payload


def make_random_condition(rng, depth):
    key, terms = rng.choice(KEYS), rng.choice([[0, 1, 7], ["7", "red", "blue"]])

    def make_bounds(values):
        return {name: rng.choice(values) for name in rng.sample(["gt", "gte", "lt", "lte"], 2)}

    generators = [
        lambda: {"key": key, "match": {"value": rng.choice([*terms, True, False])}},
        lambda: {"key": key, "match": {rng.choice(["any", "except"]): rng.sample(terms, 2)}},
        lambda: {"key": key, "match": {"text": rng.choice(["red", "FOX red", "re", ""])}},
        lambda: {"key": key, "range": make_bounds(rng.choice([[-3, 0, 1, 2.5, 7], DATES]))},
        lambda: {"key": key, "values_count": make_bounds([0, 1, 2, 3])},
        lambda: {rng.choice(["is_empty", "is_null"]): {"key": key}},
        lambda: {"key": key, rng.choice(["is_empty", "is_null"]): rng.random() < 0.5},
        lambda: {"has_id": rng.sample(range(400), 100)},
        lambda: {
            "nested": {
                "key": rng.choice(["c", "c[]"]),
                "filter": make_random_filter(rng, depth + 1),
            }
        },
        lambda: make_random_filter(rng, depth + 1),
    ]
    return rng.choice(generators if depth < 2 else generators[:-2])()


def make_random_filter(rng, depth=0):
    filter_ = {}
    for clause in rng.sample(["must", "should", "must_not", "min_should"], rng.choice([1, 1, 2])):
        conditions = [
            make_random_condition(rng, depth) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))
        ]
        filter_[clause] = (
            conditions[0] if len(conditions) == 1 and rng.random() < 0.3 else conditions
        )
        if clause == "min_should":
            filter_[clause] = {"conditions": conditions, "min_count": rng.choice([1, 2])}
    return filter_


def shrink_payload_indexes(monkeypatch):
    """Give a few hundred rows several segments, levels, blocks, bitmaps and build steps."""
    for name, value in {
        "filters.matcher.SEGMENT_BLOCKS": 1,
        "filters.matcher.INDEX_BYTES_PER_CHECK": 64 << 10,
        "filters.payload_index.ENTRIES_PER_STEP": 200,
        "storage.term_index.FIRST_LEVEL_ENTRIES": 16,
        "storage.term_index.LEVEL_RATIO": 4,
        "storage.term_index.BLOCK_BYTES": 600,
        "storage.term_index.MIN_BITMAP_ROWS": 16,
        "storage.term_index.CHUNK_BITS": 8,
    }.items():
        monkeypatch.setattr(f"spann.{name}", value)
