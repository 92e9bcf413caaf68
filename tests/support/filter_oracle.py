"""Random Unicode texts, 64-bit numbers and dates, and a plain Python evaluator of filters on them.

Each value is generated from its meaning, so the evaluator needs no tokenizer and no date parser.
"""

import datetime
import operator
import unicodedata

# Each tuple has the spellings of one word. Many words differ only by a combining mark.
WORDS = [
    ("दिन",),
    ("दान",),
    ("दीन",),
    ("\u095bरा", "\u091c\u093cरा"),
    ("கல்",),
    ("கால்",),
    ("crème", "CRÈME", "Cre\u0300me"),
    ("creme", "ＣＲＥＭＥ"),  # noqa: RUF001
    ("straße", "STRASSE", "Stra\u00adße", "STRAẞE"),
    ("\ufb01n", "Fin"),
    ("οδός", "ΟΔΌΣ", "οδόσ"),
    ("İzmir", "izmir"),
    ("мой", "МОЙ", unicodedata.normalize("NFD", "мой")),
    ("мои",),
    ("한국", unicodedata.normalize("NFD", "한국")),
    ("ไม่",),
    ("ไม้",),
    ("2024", "２０２４"),  # noqa: RUF001
]
# Each is written without spaces.
SENTENCES = [
    ("我", "今天", "在", "书店", "买", "咖啡"),
    ("学生", "喜欢", "咖啡"),
    ("ฉัน", "ชอบ", "กิน", "ข้าว"),
    ("แมว", "กิน", "น้ำ"),
    ("東京", "の", "ホテル"),
]
SEPARATORS = [" ", ", ", "-", "_", "'", ".", "\n", "。", "\u00a0", "\u200b", "™ ", "❤️"]
VOCABULARY = WORDS + [(word,) for word in dict.fromkeys(sum(SENTENCES, ()))]

CENTERS = [0, 2**53, -(2**53), 18 * 10**17 + 1, 2**63, -(2**63), 2**64 - 2, 10**30]
INTEGERS = [center + step for center in CENTERS for step in (-2, -1, 0, 1)]
NUMBERS = [*INTEGERS, *map(float, CENTERS), 0.5, -0.0, 1e300]
SECONDS = [-62_000_000_000, -1, 0, 1_800_000_000, 253_000_000_000]  # from the year 5 to 9987
NANOSECONDS = [0, 1, 2, 999, 1000, 500_000_000, 999_999_999]
OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


class Text(str):
    """A string that knows its `words`, each as its first spelling."""


class Date(str):
    """A string that knows its `nanoseconds` since 1970."""


def join_words(rng, parts):
    """Return a `Text` of `parts`, each of which is a string and the words in it."""
    text = Text("".join(string + rng.choice(SEPARATORS) for string, _ in parts))
    text.words = {word for _, words in parts for word in words}
    return text


def make_query(rng):
    words = rng.sample(VOCABULARY, rng.choice([1, 1, 2, 3]))
    return join_words(rng, [(rng.choice(spellings), spellings[:1]) for spellings in words])


def make_text(rng, max_parts=8):
    parts = [(rng.choice(spellings), spellings[:1]) for spellings in WORDS]
    parts += [("".join(words), words) for words in SENTENCES]
    return join_words(rng, rng.choices(parts, k=rng.randint(1, max_parts)))


def make_date(rng):
    seconds, nanoseconds = rng.choice(SECONDS), rng.choice(NANOSECONDS)
    hours, zone = rng.choice([(0, ""), (0, "Z"), (5.5, "+05:30"), (-8, "-08:00")])
    time = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=seconds, hours=hours)
    fraction = f".{nanoseconds:09}".rstrip("0").rstrip(".")
    date = Date(time.isoformat(rng.choice("T ")) + fraction + zone)
    date.nanoseconds = seconds * 10**9 + nanoseconds
    return date


def make_payload(rng):
    generators = {"title": make_text, "number": lambda _: rng.choice(NUMBERS), "date": make_date}
    return {
        key: rng.choice([make(rng)] * 5 + [[make(rng), make(rng)], [], None, True])
        for key, make in generators.items()
        if rng.random() < 0.9
    }


def make_condition(rng):
    bounds = rng.sample(sorted(OPERATORS), rng.choice([1, 1, 2]))
    return rng.choice(
        [
            {"key": "title", "match": {"text": make_query(rng)}},
            {"key": "title", "match": {"text": make_query(rng)}},
            {"key": "number", "range": {name: rng.choice(NUMBERS) for name in bounds}},
            {"key": "number", "match": {"value": rng.choice(INTEGERS)}},
            {"key": "number", "match": {rng.choice(["any", "except"]): rng.sample(INTEGERS, 9)}},
            {"key": "date", "range": {name: make_date(rng) for name in bounds}},
            {"key": rng.choice(["title", "number"]), "is_empty": rng.random() < 0.5},
        ]
    )


def make_filter(rng, make_leaf=make_condition, depth=0):
    if depth == 2 or rng.random() < 0.5:
        return make_leaf(rng)
    clauses = rng.sample(["must", "should", "must_not"], rng.choice([1, 1, 2]))
    return {
        clause: [make_filter(rng, make_leaf, depth + 1) for _ in range(rng.choice([1, 2]))]
        for clause in clauses
    }


def is_item_match(condition, item):
    if "range" in condition:
        is_dates = isinstance(next(iter(condition["range"].values())), Date)
        return type(item) in ((Date,) if is_dates else (int, float)) and all(
            OPERATORS[name](*((item.nanoseconds, bound.nanoseconds) if is_dates else (item, bound)))
            for name, bound in condition["range"].items()
        )
    ((name, operand),) = condition["match"].items()
    if name == "text":
        return isinstance(item, Text) and operand.words <= item.words
    is_listed = type(item) in (int, Text) and item in ([operand] if name == "value" else operand)
    return is_listed != (name == "except")


def is_match(filter_, payload):
    if "key" not in filter_:
        results = {name: [is_match(f, payload) for f in items] for name, items in filter_.items()}
        is_excluded = any(results.get("must_not", []))
        return all(results.get("must", [])) and any(results.get("should", [1])) and not is_excluded
    value = payload.get(filter_["key"])
    items = value if type(value) is list else [] if value is None else [value]
    if "is_empty" in filter_:
        return filter_["is_empty"] == (not items)
    return any(is_item_match(filter_, item) for item in items)
