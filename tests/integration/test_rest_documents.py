"""Text and image documents through a server, its clients, a router and the console."""

import base64
import shutil
import subprocess

import httpx
import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect, sync_playwright
from pyarrow import parquet
from qdrant_client import QdrantClient
from qdrant_client import models as qdrant
from support.documents import check_documents, make_random_text
from support.images import make_image, to_image_bytes
from support.servers import CLUSTER_KEY_OPTION, run_server
from support.waiting import wait_until

import spann

LONG_TEXT = "one two three four five six seven eight nine ten eleven <b>twelve</b>"


@pytest.fixture(scope="module")
def document_server(plugin_encoder, tiny_models, tmp_path_factory):
    directory, images = tmp_path_factory.mktemp("document_server"), list(map(make_image, range(3)))
    spann.Index.build(
        directory / "data" / "photos", documents=images, encoder=tiny_models.make_model("vit")
    ).close()
    (directory / "docs.csv").write_text(f"sku,body\n007,{LONG_TEXT}\n8,red fox\n")
    (directory / "polish.csv").write_text("id;vector;n;v\nŁódź;[1];1.200;1.10\n", "cp1250")
    for name, vector in (("dataset", 1.0), ("linked", 2.0)):
        table = pa.table({"vector": [[vector]], "tenant": ["a"]})
        parquet.write_to_dataset(table, directory / name, partition_cols=["tenant"])
    outside_path = tmp_path_factory.mktemp("outside") / "part.parquet"
    parquet.write_table(table, outside_path)
    (directory / "linked" / "part.parquet").symlink_to(outside_path)
    with run_server(
        directory / "data",
        directory / "log",
        "--encoder",
        plugin_encoder,
        "--import-dir",
        directory,
    ) as server:
        yield server


def test_qdrant_client_sends_documents(document_server):
    def make_document(text):
        return qdrant.Document(text=text, model="words")

    client = QdrantClient(document_server.url, cloud_inference=True)
    client.create_collection("notes", qdrant.VectorParams(size=48, distance="Cosine"))
    points = [
        qdrant.PointStruct(id=n, vector=make_document(text), payload={"kind": n % 2})
        for n, text in enumerate([LONG_TEXT, "red fox", "red hen"])
    ]
    client.upsert("notes", points)
    top_points = client.query_points("notes", make_document("ten eleven")).points
    assert len(top_points) == client.count("notes").count == 3
    assert top_points[0].payload["text"] == LONG_TEXT[LONG_TEXT.index("seven") :]
    assert client.retrieve("notes", [0])[0].payload == {"kind": 0, "text": LONG_TEXT}
    assert {point.id for point in client.query_points("notes", 0).points} == {1, 2}
    requests = [qdrant.QueryRequest(query=make_document(text), limit=1) for text in ("hen", "fox")]
    assert [a.points[0].id for a in client.query_batch_points("notes", requests)] == [2, 1]
    assert client.query_points_groups("notes", "kind", make_document("fox")).groups[0].id == 1
    image = qdrant.Image(
        image=base64.b64encode(to_image_bytes(make_image(2))).decode(), model="vit"
    )
    assert client.query_points("photos", image).points[0].id == 2
    client.close()


def test_client_cannot_choose_server_models_or_paths(
    document_server, tiny_models, plugin_encoder, tmp_path
):
    make_image(0).save(tmp_path / "secret.png")
    settings = {"encoder": plugin_encoder, "encoder_settings": {"dim": 5}}
    spann.Index.build(tmp_path / "other" / "x", documents=["a"], **settings).close()
    subprocess.run(
        ["tar", "cf", "../x.tar", *(p.name for p in (tmp_path / "other" / "x").iterdir())],
        cwd=tmp_path / "other" / "x",
    )
    model, query_route = str(tiny_models.make_model("bert")), "/photos/points/query"
    with httpx.Client(base_url=f"{document_server.url}/collections") as http:
        http.put("/empty", json={"vectors": {"size": 32, "distance": "Dot"}}).raise_for_status()
        point = {"id": 1, "vector": {"text": "a", "model": model}}
        for message, response in [
            ("--encoder", http.put("/new", json={"metadata": {"encoder": model}})),
            ("--encoder", http.put("/empty/points", json={"points": [point]})),
            (
                "--encoder",
                http.post("/new/spann/build", json={"files": ["docs.csv"], "text": "body"}),
            ),
            (
                "not one of this server's",
                http.post(
                    "/new/snapshots/upload",
                    files={"snapshot": (tmp_path / "other" / "x.tar").read_bytes()},
                ),
            ),
            (
                "no URL or path",
                http.post(query_route, json={"query": {"image": str(tmp_path / "secret.png")}}),
            ),
            (
                "no URL or path",
                http.post(query_route, json={"query": {"image": f"{document_server.url}/"}}),
            ),
            (
                "takes image",
                http.post(query_route, json={"query": {"text": str(tmp_path / "secret.png")}}),
            ),
            (
                "encoder here is 'vit'",
                http.post(query_route, json={"query": {"image": "", "model": "clip"}}),
            ),
            ("expected one of JPEG", http.post(query_route, json={"query": {"image": "AAAA"}})),
        ]:
            assert response.status_code == 400 and message in response.json()["status"]["error"]


def test_remote_index_accepts_documents(document_server, plugin_encoder):
    rng = np.random.default_rng(0)
    expected_payloads = {
        id_: {"text": make_random_text(rng), "n": 0} for id_ in [*range(19), "007"]
    }
    with spann.connect(document_server.url) as client:
        with pytest.raises(spann.InvalidInputError, match="dim"):
            client.create("remote", encoder=plugin_encoder, dtype="float16")
        index = client.create("remote", encoder=plugin_encoder)
        index.upsert(
            list(expected_payloads),
            [payload["text"] for payload in expected_payloads.values()],
            [{"n": 0}] * 20,
        )
        check_documents(index, expected_payloads, rng)
        assert index.search_batch(["w1", "w2"]) == index.search_batch(index.encode(["w1", "w2"]))
        assert 3 not in index.related(3, 19).ids
        index.tune([f"w{n}" for n in range(60)])
        photos = client.open("photos")
        photos.upsert(["new"], [make_image(7)])
        assert photos.search(to_image_bytes(make_image(7)), 1).ids == ["new"]

        job = {"files": ["docs.csv"], "id": "sku", "text": "body", "encoder": plugin_encoder}
        client.request("POST", "/collections/built/spann/build", job)
        wait_until(
            lambda: client.request("GET", "/collections/built/spann/build")["status"] == "done"
        )
        assert client.open("built").search("eleven", 1).ids == ["007"]


def test_build_job_takes_reading_options_and_parquet_directories(document_server):
    def build_collection(name, **job):
        route = f"/collections/{name}/spann/build"
        client.request("POST", route, job | {"metric": "l2"})
        wait_until(lambda: client.request("GET", route)["status"] != "running")
        assert client.request("GET", route)["error"] is None
        return [(row.id, row.payload) for row in client.open(name).export()]

    with spann.connect(document_server.url) as client:
        options = {"encoding": "cp1250", "as_text": ["v"], "column_formats": {"n": "decimal-comma"}}
        rows = build_collection("polish", files=["polish.csv"], **options)
        assert rows == [("Łódź", {"n": 1200, "v": "1.10"})]
        assert build_collection("dataset", files=["dataset"]) == [(0, {"tenant": "a"})]
        with pytest.raises(spann.InvalidInputError, match="inside the import directory"):
            build_collection("linked", files=["linked"])


def test_router_encodes_documents_for_its_shards(plugin_encoder, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "index"
    expected_payloads = {id_: {"text": make_random_text(rng)} for id_ in range(220)}
    spann.Index.build(
        path,
        documents=[p["text"] for p in expected_payloads.values()],
        encoder=plugin_encoder,
        shards=2,
    ).close()
    with (
        run_server(path, tmp_path / "shard", CLUSTER_KEY_OPTION, "--part=1/1") as shard,
        run_server(
            path, tmp_path / "router", CLUSTER_KEY_OPTION, "--shard-url", shard.url
        ) as router,
        spann.connect(router.url) as client,
    ):
        index = client.open("index")
        index.upsert(range(9), ["short"] * 8 + [LONG_TEXT])
        index.delete([*range(8)])
        check_documents(
            index,
            {id_: expected_payloads[id_] for id_ in range(9, 220)} | {8: {"text": LONG_TEXT}},
            rng,
        )


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires chromium on PATH")
def test_console_searches_by_text_and_image(document_server, plugin_encoder, tmp_path):
    make_image(1).save(tmp_path / "example.png")
    with spann.connect(document_server.url) as client, sync_playwright() as playwright:
        client.create("a-first", encoder=plugin_encoder).upsert([1, 2], ["red fox", LONG_TEXT])
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{document_server.url}/dashboard")
        expect(page.locator("#results tr")).to_have_count(2)
        page.get_by_label("Text", exact=True).fill("ten eleven")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#results tr").first).to_contain_text("<b>twelve</b>")
        page.get_by_role("button", name="photos").click()
        expect(page.locator("#results")).not_to_contain_text("fox")
        page.get_by_label("Example file").set_input_files(tmp_path / "example.png")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#results td").nth(1)).to_have_text("1.0000")
        expect(page.locator("#results td").first).to_have_text("1")
