import csv
import gzip
import itertools
import json

import numpy as np
import pytest
import torch

from conftest import text_lines, tiny_model, token_rows
from hf_gptq_qat.data.rows import tokenize
from hf_gptq_qat.data.sources import documents

LINES = text_lines(50)
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture
def read(tokenizer):
    model = tiny_model()
    return lambda source: [row.tolist() for row in tokenize(documents(source, "train"), model, tokenizer, 64)]


def test_short_lines_are_packed_and_none_is_dropped(read, tokenizer):
    rows = read(LINES)
    assert {len(row) for row in rows[:-1]} == {64}
    assert all(row[0] == 0 and row.count(0) == 1 for row in rows)
    assert tokenizer.decode([token for row in rows for token in row[1:]]) == "\n".join(LINES) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.txt", str),
        ("a.jsonl", json.dumps),
        ("a.JSONL", lambda line: json.dumps({"id": "7", "Text": line}, ensure_ascii=False)),
        ("a.jsonl", lambda line: json.dumps({"content": line})),
        ("a.jsonl", lambda line: json.dumps({"n": 1, "sentence": line})),
    ],
)
def test_every_way_to_save_a_text_gives_the_same_tokens(read, tmp_path, name, write, separator, encoding):
    (tmp_path / name).write_bytes(separator.join(map(write, LINES)).encode(encoding))
    assert read(tmp_path / name) == read(LINES)


def test_datasets_and_generators_give_the_same_tokens(read):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": [*LINES, "", None]})
    assert read(table.select(range(50)).to_pandas()) == read(np.array(LINES)) == read(LINES)
    assert read(table) == read(datasets.DatasetDict(train=table)) == read(iter(LINES)) == read(LINES)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("me/set", ("me/set", None, "train")),
        ("me/set:en:dev", ("me/set", "en", "dev")),
        ("me/set@v1.0:en", ("me/set@v1.0", "en", "train")),
        ("set::dev", ("set", None, "dev")),
    ],
)
def test_a_hub_dataset_is_streamed(read, monkeypatch, name, arguments):
    def load_dataset(path, config, split, revision, streaming):
        assert (path + (f"@{revision}" if revision else ""), config, split, streaming) == (*arguments, True)
        return ({"text": line} for line in LINES)

    monkeypatch.setattr(pytest.importorskip("datasets"), "load_dataset", load_dataset)
    assert read(name) == read(LINES)


def test_token_ids_in_any_container_and_with_any_padding(read):
    ids = token_rows(2, 60)
    assert read(ids) == read(ids.numpy()) == read(list(ids)) == read(ids.tolist()) == ids.tolist()
    assert read({"input_ids": [[4, 5], [6, 7, 8]], "attention_mask": [[1, 1], [1, 1, 1]]}) == [[4, 5], [6, 7, 8]]
    mask = torch.ones_like(ids)
    mask[0, 4:] = mask[1, :9] = 0
    assert read({"input_ids": ids, "attention_mask": mask}) == [ids[0, :4].tolist(), ids[1, 9:].tolist()]


def test_a_chat_has_one_bos_and_needs_a_template(read, tokenizer):
    assert [tokenizer.decode(row) for row in read([CHAT, {"messages": CHAT}])] == [
        "<s>[user] hi</s>[assistant] yes</s>"
    ] * 2
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        read([CHAT])


def test_only_what_is_needed_is_read(tokenizer):
    counter = itertools.count()
    next(tokenize(documents((f"line {n}" for n in counter), "train"), tiny_model(), tokenizer, 64))
    assert next(counter) < 12


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([{"question": "a", "answer": "b"}], "question, answer"),
        ([{"id": "a", "text": "b"}, {"id": "c"}], "among: id"),
        (CHAT, "list of lists"),
        ([[{"from": "human", "value": "a"}]], "'role' and 'content'"),
        (torch.tensor([[1, 260]]), "260 is outside"),
        ([[-100, 4]], "-100 is outside"),
        (torch.zeros(2, 4), "token ids"),
        (7, "not int"),
        ("missing.txt", "no such file"),
        ("Some text. " * 99, "put it in a list"),
    ],
)
def test_bad_sources_are_named(read, source, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"a"\n{', "line 2"),
        ("a.json", b'[\n"a",\n{', "line 3"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "not UTF-8"),
        ("a.xlsx", b"PK", "not read"),
        ("a.txt.gz", b"plain", "could not be read"),
        ("a.parquet", b"plain", "could not be read"),
        ("a.csv", b"question,answer\na,b", "question,answer"),
        ("a.csv", b"Text,content\na,b", "Text, content"),
        ("a.csv", b"id,text\n1,one, two", "put text in quotes"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "could not be read"),
    ],
)
def test_bad_files_are_named(read, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "\ufeff", "My export, of today\r\n\r\n", "sep=;\n"])
@pytest.mark.parametrize("header", [["text"], ["id", "Text"], ["CONTENT", "source"]])
def test_tables_give_the_same_tokens_however_they_were_saved(read, tmp_path, separator, above, header):
    texts = [*LINES, 'a, b; "c"\td', "two\nlines", "NA", "007"]
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        file.write(above)
        rows = [[text if name.lower() in ("text", "content") else "x" for name in header] for text in texts]
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([header, [], *rows, [""] * len(header)])
    assert read(tmp_path / "a.csv") == read(texts)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value", [LINES, [{"text": line} for line in LINES], {"text": LINES}, {"version": 1, "data": LINES}]
)
def test_json_in_one_piece(read, tmp_path, value, indent):
    (tmp_path / "a.json").write_text(json.dumps(value, indent=indent))
    assert read(tmp_path / "a.json") == read(LINES)


def test_parquet_gzip_folders_and_saved_datasets(read, tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_dict({"Text": LINES})
    table.to_parquet(tmp_path / "a [1].parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    (folder := tmp_path / "folder").mkdir()
    for name, lines in {"train-1.txt": LINES[:9], "train-2.txt": LINES[9:], "test.txt": "x", "README.md": "y"}.items():
        (folder / name).write_text("\n".join(lines), "utf-8")
    for name in ("a [1].parquet", "saved", "a.txt.gz", "folder"):
        assert read(tmp_path / name) == read(LINES), name


@pytest.mark.parametrize(("name", "write"), [("a.txt", str), ("a.jsonl", json.dumps), ("a.csv", str)])
def test_only_the_start_of_a_huge_file_is_read(tmp_path, name, write):
    with (tmp_path / name).open("wb") as file:
        file.write("\n".join(map(write, ["text", *LINES * 40])).encode())
        file.truncate(10**10)  # a hole, which would be refused if it were read
    assert LINES[1] in itertools.islice(documents(tmp_path / name, "train"), 50)


def test_an_unreachable_hub_dataset_is_named(read):
    with pytest.raises(ValueError, match="'nobody/nothing' is not a file, and could not be read as a Hub dataset"):
        read("nobody/nothing")


def test_a_space_after_each_separator_is_not_text(read, tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, one\n2, "two, three"\n')
    assert read(tmp_path / "a.csv") == read(["one", "two, three"])


@pytest.mark.parametrize("printed", ['input_ids\n"[5, 6]"', "input_ids\n[ 5 6]", "messages\n[{'role': 'user'}]"])
def test_lists_that_a_table_holds_as_text_are_not_read_as_prose(tmp_path, printed):
    file, (name, cell) = tmp_path / "rows.csv", printed.split("\n")
    file.write_text(f"{name},text\n{cell},hello\n")
    assert list(documents(file, "train")) == ["hello"]
    file.write_text(f"{name},id\n{cell},1\n")
    with pytest.raises(ValueError, match="written out as text"):
        list(documents(file, "train"))
