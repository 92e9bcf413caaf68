"""Records and their passages, against a dict."""

import numpy as np
import pytest
from support.documents import IDS, check_documents, make_random_text
from support.plugin import embed_text

import spann
from spann.cli.output import format_row


@pytest.mark.parametrize("shards", [1, 2])
def test_record_operations_match_a_dict(plugin_encoder, tmp_path, shards):
    rng = np.random.default_rng(shards)
    expected_payloads = {
        id_: {"text": make_random_text(rng), "n": 1}
        for id_ in [*IDS, *range(100, 100 + 200 * (shards - 1))]
    }
    texts = [payload["text"] for payload in expected_payloads.values()]
    build_options = {
        "documents": texts,
        "ids": list(expected_payloads),
        "payloads": [{"n": 1}] * len(expected_payloads),
    }
    with spann.Index.build(
        tmp_path / "index", encoder=plugin_encoder, shards=shards, **build_options
    ) as index:
        for step in range(25):
            ids = [IDS[id_index] for id_index in rng.choice(len(IDS), 4)]
            existing_ids = {id_ for id_ in ids if id_ in expected_payloads}
            if step % 5 < 2:
                new_payloads = [{"text": make_random_text(rng), "n": step % 2} for _ in ids]
                index.upsert(
                    ids, [p["text"] for p in new_payloads], [{"n": p["n"]} for p in new_payloads]
                )
                expected_payloads |= dict(zip(ids, new_payloads, strict=True))
            elif step % 5 == 2:
                selector = {"ids": ids} if step % 2 else {"filter": {"has_id": ids}}
                assert index.delete(**selector) == len(existing_ids)
                expected_payloads = {
                    id_: payload
                    for id_, payload in expected_payloads.items()
                    if id_ not in existing_ids
                }
            elif step % 5 == 3:
                assert index.update_payload(ids, {"m": step}, replace=True) == len(existing_ids)
                expected_payloads |= {
                    id_: {"text": expected_payloads[id_]["text"], "m": step} for id_ in existing_ids
                }
            else:
                index.update_payload(ids, {"text": (text := make_random_text(rng))})
                expected_payloads |= {
                    id_: {**expected_payloads[id_], "text": text} for id_ in existing_ids
                }
            check_documents(index, expected_payloads, rng)
        index.optimize()
        index.verify()
    with spann.Index.build(tmp_path / "rebuilt", tmp_path / "index") as rebuilt_index:
        check_documents(rebuilt_index, expected_payloads, rng)


def test_long_record_appears_once_in_results(plugin_encoder, tmp_path):
    texts = ["red fox " * 2000, "red hen", "blue"]
    with spann.Index.build(tmp_path / "index", documents=texts, encoder=plugin_encoder) as index:
        hits, (batch_hits,) = index.search("red fox", 5), index.search_batch(["red fox"], 5)
        assert hits == batch_hits and hits.ids == [0, 1, 2]
        assert hits.payloads[0]["_passage"].keys() == {"number", "count", "start"}
        assert index.search("red fox", 1, with_payloads=False).payloads == [None]
        assert index.related(0, 1).ids == [1]
        index.upsert([0], embed_text("blue")[None])
        assert index.stats().passages == 3
        (tmp_path / "rows.jsonl").write_bytes(
            b"".join(map(format_row, original_rows := list(index.export())))
        )
        index.upsert_files(tmp_path / "rows.jsonl")
        assert sorted(map(format_row, index.export())) == sorted(map(format_row, original_rows))


def test_invalid_document_write_changes_nothing(plugin_encoder, tmp_path):
    with spann.Index.create(tmp_path / "index", encoder=plugin_encoder) as index:
        for message, *invalid_record in [
            ("reserved", "\x1fid", "a", None),
            ("reserved", 2, "a", {"_passage": {}}),
            ("differs", 2, "a", {"text": "b"}),
            ("expected text", 2, b"a", None),
            ("surrogate", 2, "\ud800", None),
            ("at most 1,048,576", 2, "a" * 2**20, None),
            ("in all", 2, "a " * 3000, {"big": "x" * 900_000}),
        ]:
            with pytest.raises(spann.InvalidInputError, match=f"document 1.*{message}"):
                index.upsert(*zip((1, "good", None), invalid_record, strict=True))
        assert not len(index)
        index.upsert([1], ["a b c d e f g h i j k l m"])
        passage_filter = {"must_not": {"key": "_passage.number", "match": {"value": 1}}}
        with pytest.raises(spann.InvalidInputError, match="only a search"):
            index.delete(filter=passage_filter)
        with pytest.raises(spann.InvalidInputError, match="not removed"):
            index.update_payload([1], remove=["text"])
        with pytest.raises(spann.InvalidInputError, match="index's own"):
            index.set_metadata({"spann.encoding": None})


def test_open_index_reloads_a_changed_encoder(plugin_encoder, tmp_path):
    path = tmp_path / "index"
    with spann.Index.build(path, np.eye(3), metric="l2") as index:
        with pytest.raises(spann.InvalidInputError, match="no encoder"):
            index.search("fox")
        for dim in (48, 20):
            settings = {
                "encoder": plugin_encoder,
                "encoder_settings": {"dim": dim},
                "overwrite": True,
            }
            spann.Index.build(path, documents=["hen", "fox " * 20], **settings).close()
            assert index.search("fox").ids == [1, 0]
