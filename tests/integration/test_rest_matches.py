"""Filters, text index options, null values and paging through a server and through a router."""

import random
from contextlib import ExitStack

import httpx
import pytest
from qdrant_client import QdrantClient, models
from support.filter_oracle import is_match, make_filter, make_payload
from support.servers import CLUSTER_KEY_OPTION, run_server

import spann

PAYLOADS = [{}, *(make_payload(random.Random(n)) for n in range(499))]
LONG_TEXT = "Łódź " + "filler " * 30 + "omega"


@pytest.fixture(scope="module", params=["server", "router"])
def url(request, tmp_path_factory, plugin_encoder):
    directory, is_router = tmp_path_factory.mktemp("matches"), request.param == "router"
    data, texts = directory / "c", [LONG_TEXT, *(f"filler w{n}" for n in range(499))]
    settings = {"documents": texts, "encoder": plugin_encoder, "shards": 1 + is_router}
    spann.Index.build(data, payloads=PAYLOADS, **settings).close()
    with ExitStack() as servers:
        options = [CLUSTER_KEY_OPTION]
        if is_router:
            shard_server = run_server(data, directory / "shard-log", *options, "--part=1/1")
            options.append(f"--shard-url={servers.enter_context(shard_server).url}")
        yield servers.enter_context(run_server(data, directory / "log", *options)).url


@pytest.fixture
def qdrant(url):
    client = QdrantClient(url)
    yield client
    client.close()


def test_random_filters_match_the_oracle(url):
    rng = random.Random(0)
    with httpx.Client(base_url=url) as http, spann.connect(url) as client:
        index = client.open("c")
        for _ in range(60):
            filter_ = make_filter(rng)
            expected = [id_ for id_, payload in enumerate(PAYLOADS) if is_match(filter_, payload)]
            body = {"query": {"text": "filler"}, "filter": filter_, "limit": 500}
            result = http.post("/collections/c/points/query", json=body).json()["result"]
            assert sorted(point["id"] for point in result["points"]) == expected, filter_
            assert sorted(index.search("filler", 500, filter=filter_).ids) == expected
            assert index.count(filter_) == len(expected)


def test_payload_schema_counts_the_points_that_have_the_key(qdrant):
    field_types = {"title": "text", "number": "integer", "date": "datetime", "absent": "keyword"}
    for key, field_type in field_types.items():
        qdrant.create_payload_index("c", key, field_type)
    schema = qdrant.get_collection("c").payload_schema
    assert {key: (schema[key].data_type, schema[key].points) for key in field_types} == {
        key: (field_type, sum(payload.get(key) not in (None, []) for payload in PAYLOADS))
        for key, field_type in field_types.items()
    }


def test_text_index_options_apply_to_whole_records(qdrant, url):
    condition = models.FieldCondition(key="text", match=models.MatchText(text="omega x lodz"))
    params = models.TextIndexParams(
        type="text", tokenizer="word", lowercase=True, ascii_folding=True, min_token_len=2
    )
    qdrant.create_payload_index("c", "text", params)
    schema = qdrant.get_collection("c").payload_schema
    assert schema["text"] == models.PayloadIndexInfo(data_type="text", params=params, points=500)
    assert "_passage.number" not in schema
    assert qdrant.count("c", models.Filter(must=condition)).count == 1
    response = qdrant.query_points(
        "c", 1, query_filter=models.Filter(must_not=condition), limit=500
    )
    assert sorted(point.id for point in response.points) == list(range(2, 500))
    qdrant.create_payload_index("c", "text", "keyword")
    assert qdrant.count("c", models.Filter(must=condition)).count == 0
    with spann.connect(url) as client:
        (index := client.open("c")).create_payload_index("text", text={"tokenizer": "prefix"})
        assert index.search("w1", filter={"key": "text", "match": {"text": "om łó"}}).ids == [0]


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer": "code"},
        {"stopwords": "english"},
        {"stemmer": {"type": "snowball", "language": "english"}},
        {"phrase_matching": True},
        {"nested": "items"},
        {"unknown": 1},
        {"ascii_folding": True, "type": "keyword"},
    ],
)
def test_unsupported_index_options_are_refused_by_name(url, options):
    body = {"field_name": "other", "field_schema": {"type": "text", **options}}
    response = httpx.put(f"{url}/collections/c/index", json=body)
    assert response.status_code == 400 and next(iter(options)) in response.json()["status"]["error"]


def test_null_removes_a_payload_key_unless_verbatim(qdrant, url):
    qdrant.set_payload("c", {"a": 1, 'b."': 2, "c": {"d": 3, "e": 4}}, [0])
    qdrant.set_payload("c", {"a": None, 'b."': None, "absent": None, "f": {"g": None}}, [0])
    qdrant.set_payload("c", {"d": None}, [0], key="c")
    expected = {"text": LONG_TEXT, "c": {"e": 4}, "f": {"g": None}}
    assert qdrant.retrieve("c", [0])[0].payload == expected
    qdrant.overwrite_payload("c", {"a": None}, [0])
    with spann.connect(url) as client:
        (index := client.open("c")).update_payload([0], {"b": None})
        assert index.get([0])[0].payload == {"text": LONG_TEXT, "a": None, "b": None}


def test_null_removes_a_metadata_key_and_keeps_an_engine_option(qdrant, url):
    for body in (
        {"metadata": {"a": 1, "b": 2, "recall": 0.9}, "hnsw_config": {"m": 48}},
        {"metadata": {"a": None, "recall": None}, "hnsw_config": {"m": None}},
    ):
        httpx.patch(f"{url}/collections/c", json=body).raise_for_status()
    config = qdrant.get_collection("c").config
    assert (config.metadata, config.hnsw_config.m) == ({"b": 2}, 48)


def test_pages_have_every_point_once(qdrant):
    pages = [qdrant.query_points("c", 7, limit=60, offset=n).points for n in range(0, 600, 60)]
    assert sorted(point.id for page in pages for point in page) == [*range(7), *range(8, 500)]
