"""Text files are UTF-8, have a byte-order mark, or are in the encoding that the caller names."""

import pytest
from support.cli import run_cli
from support.tables import read_table

import spann
from spann.cli import main
from spann.ingest.text import use_encoding


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Łódź", "cp1250"), ("5°C ±2 µm", "cp1252"), ("書店", "shift_jis"), ("plain", "utf-16-le")],
)
@pytest.mark.parametrize(
    ("name", "template"), [("a.csv", "body\n%s\n"), ("a.json", '[{"body": "%s"}]')]
)
def test_no_encoding_is_guessed(tmp_path, text, encoding, name, template):
    with pytest.raises(spann.InvalidInputError, match="--encoding"):
        read_table(tmp_path / name, (template % text).encode(encoding))
    with use_encoding(encoding):
        assert read_table(tmp_path / name) == [(0, text, None)]


def test_encoding_applies_to_each_command_and_method(plugin_encoder, tmp_path):
    files = {"a.csv": "id,body\nŁódź,żółw\nb,fox\n", "q.txt": "żółw\n", "ids.jsonl": '"Łódź"'}
    for name, content in files.items():
        (tmp_path / name).write_text(content, "cp1250")
    (table, queries, ids), index_path = map(tmp_path.joinpath, files), tmp_path / "index"
    options = {"text": "body", "encoder": plugin_encoder, "encoding": "cp1250"}
    with spann.Index.build(index_path, table, **options) as index:
        assert index.upsert_files(table, encoding="cp1250") == 2
        assert index.search_batch(queries, 1, encoding="cp1250")[0].ids == ["Łódź"]
        assert (index.encode(queries, encoding="cp1250") == index.encode(["żółw"])).all()
        assert index.lookalike(ids, encoding="cp1250").ids == ["b"]
        with pytest.raises(spann.InvalidInputError, match=r"encoding: .* received 'base64'"):
            index.upsert_files(table, encoding="base64")
    for arguments, expected in [
        (["upsert", index_path, table], "Upserted 2"),
        (["search", index_path, queries, "-k1"], "Łódź"),
        (["delete", index_path, "--ids", ids], "Deleted 1"),
    ]:
        assert "--encoding" in run_cli(*arguments, exit_code=1).output
        assert expected in run_cli(*arguments, "--encoding=cp1250").output
    assert "'nope'" in run_cli("upsert", index_path, table, "--encoding=nope", exit_code=2).output


def test_every_command_that_reads_text_has_the_option():
    names = "build", "upsert", "delete", "search", "lookalike", "tune", "embed"
    for command in (*map(main.commands.get, names), *main.commands["train"].commands.values()):
        assert "encoding" in [parameter.name for parameter in command.params], command.name
