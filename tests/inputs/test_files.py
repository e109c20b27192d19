import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headwalk as hw
from headwalk.inputs.conversations import Conversation
from headwalk.inputs.files import read_inputs
from headwalk.inputs.files import text as text_module

TEXTS = ["Café at 5; bring €3.", 'He said "no", twice.']
CSV = 'id,text\n1,Café at 5; bring €3.\n2,"He said ""no"", twice."\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CLEAN = {"a.txt": "\n".join(TEXTS) + "\n", "a.csv": CSV, "a.jsonl": JSONL}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_inputs(tmp_path / name, **options))


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", " \n\n") + "\x1a",
        lambda text: text.rstrip(),
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode("utf-32")),
        lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    ],
)
def test_encodings_and_line_ends(tmp_path, name, save):
    assert read(tmp_path, name, save(CLEAN[name])) == TEXTS


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", 'sep=;\nid;Text \n1;"Café at 5; bring €3."\n2;He said "no", twice.\n;\n'),
        ("a.csv", "# Exported: today\ntext\n" + CLEAN["a.txt"]),
        ("A.CSV", "My prompts,\n,\n" + CSV),
        ("a.csv", "text\n" + CLEAN["a.txt"]),
        ("a.tsv", f"prompt\tid\n{TEXTS[0]}\t1\nprompt\tid\n{TEXTS[1]}\t2\t\n"),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
    ],
)
def test_layouts(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_a_legacy_encoding_is_announced(tmp_path):
    with pytest.warns(hw.HeadwalkWarning, match="Windows-1252"):
        assert read(tmp_path, "a.csv", CSV.encode("cp1252")) == TEXTS
    assert read(tmp_path, "a.txt", "Привет".encode("cp1251"), encoding="cp1251") == ["Привет"]


def test_text_is_kept_as_it_is(tmp_path):
    assert read(tmp_path, "a.txt", " lead\u2028same line\n# not a comment") == [
        " lead\u2028same line",
        "# not a comment",
    ]
    assert read(tmp_path, "a.csv", 'x,y\n007,"two\r\nlines"\nNA,b', column="x") == ["007", "NA"]
    assert read(tmp_path, "a.csv", '007,"two\r\nlines"\nNA,b', column="2") == ["two\nlines", "b"]
    assert read(tmp_path, "a.jsonl", '{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}\n[7]') == [
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]},
        [7],
    ]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", "\n \n", "no inputs"),
        ("a.csv", "", "no inputs"),
        ("a.csv", "a,b\n1,2\n", "--column"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,next\n', "never closed"),
        ("a.csv", b"PK\x03\x04...", "Excel"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', "line 2"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', "line 3: no 'text'"),
        ("a.jsonl", '{"text": 1.5}', "expected text"),
        ("a.txt", "é\n".encode() + b"\xff", "line 2: not valid UTF-8"),
        (
            "a.csv",
            "id,kind,body\n1,photo,A lake\n2,text,Back at six\n",
            "no 'text' column.*'id', 'kind', 'body'",
        ),
        ("a.csv", ",kind,body\n0,text,Back at six\n", "no 'text' column"),
        ("a.csv", "kind\ntext\nphoto\n", "no 'text' column"),
        ("a.csv", "id,kind\n\n1,text\n\n2,photo\n", "no 'text' column"),
        ("a.tsv", 'id\ttext\n1\t"Wait, he said\n2\tNext\n3\tno" she said\n', "line 2.*--no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"Wait, he said\n2\tNext\n3\tno"\n', "line 2.*--no-quotes.*--quotes"),
        ("a.csv", 'id,text,note\n1,"Go," she said,\n', "line 2: 4 cells"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 99)[:-12], "damaged or cut short"),
        ("a.txt.gz", gzip.compress(b"some text\n")[:10] + b"\xff" * 30, "damaged or cut short"),
        ("a.txt.xz", lzma.compress(b"some text\n" * 99)[:-20], "damaged or cut short"),
        ("a.txt.zst", pa.compress(b"some text\n" * 99, "zstd", asbytes=True)[:-5], "damaged or cut short"),
        ("a.parquet", b"PAR1\x15 and no more", "damaged or cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "id": ' + "7" * 5000 + "}", "line 2.*too many digits"),
        ("a.json", '[{"text": "a"},', "never closed"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_files_name_their_cause(tmp_path, name, content, cause):
    with pytest.raises(hw.HeadwalkError, match=cause):
        read(tmp_path, name, content)


def test_stray_quotes_stay_as_typed_and_each_way_out_works(tmp_path):
    assert read(tmp_path, "a.csv", 'text\n"Run!" he said.\n"All quoted"\n') == [
        '"Run!" he said.',
        "All quoted",
    ]
    assert read(tmp_path, "a.csv", 'id,text\n"1","Run!" he said.\n') == ['"Run!" he said.']
    content = 'id\ttext\n1\t"Wait\n2\tno"\n'
    assert read(tmp_path, "a.tsv", content, quotes=False) == ['"Wait', 'no"']
    assert read(tmp_path, "a.tsv", content, quotes=True) == ["Wait\n2\tno"]
    assert read(tmp_path, "a.csv", "id,kind,body\n1,text,Back at six\n", column="body") == ["Back at six"]
    assert read(tmp_path, "a.csv", "first,2\nsecond,3\n", column="2") == ["2", "3"]


def test_the_files_from_the_field(data_folder):
    folder = data_folder / "inputs"
    with pytest.raises(hw.FileError, match="'id', 'type', 'message'"):
        list(read_inputs(folder / "typed.csv"))
    with pytest.raises(hw.FileError, match="line 2"):
        list(read_inputs(folder / "quotes.tsv"))
    assert len(list(read_inputs(folder / "quotes.tsv", quotes=False))) == 5
    assert next(read_inputs(folder / "dialogue.csv")).count('"') == 2


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


def test_parquet_and_compression_go_by_content(tmp_path):
    content = parquet(id=[1, 2], Text=TEXTS)
    for name, saved in (("a.parquet", content), ("a", content), ("a.parquet.gz", gzip.compress(content))):
        assert read(tmp_path, name, saved) == TEXTS
    assert read(tmp_path, "a.csv.zst", pa.compress(CSV.encode(), "zstd", asbytes=True)) == TEXTS
    assert read(tmp_path, "a.jsonl.gz", JSONL) == TEXTS
    assert read(tmp_path, "a.parquet", parquet(input_ids=[[5, 6], [7]])) == [[5, 6], [7]]
    with pytest.raises(hw.FileError, match=r"among \['body'\]"):
        read(tmp_path, "a.parquet", parquet(body=TEXTS))


def test_conversations_in_every_layout(tmp_path):
    talks = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS]
    expected = [Conversation(talk) for talk in talks]
    for content in (
        "\n".join(json.dumps({"id": 1, "messages": talk}) for talk in talks),
        "\n".join(map(json.dumps, talks)),
        json.dumps(talks, indent=1),
    ):
        assert read(tmp_path, "a.jsonl", content) == expected
    halves = {"prompt": [talk[:1] for talk in talks], "completion": [talk[1:] for talk in talks]}
    for columns in ({"messages": talks}, {"messages": list(map(json.dumps, talks))}, halves):
        assert read(tmp_path, "a.parquet", parquet(**columns)) == expected
    assert read(tmp_path, "a.json", json.dumps(talks[0])) == expected[:1]
    assert read(tmp_path, "a.json", json.dumps(talks[0]), column="content") == [TEXTS[0], "Yes."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
def test_where_the_pieces_end_does_not_matter(tmp_path, monkeypatch, encoding):
    texts = [f"{'😀é' * (n % 5)}line {n}" for n in range(60)]
    files = {
        "a.txt": "\r\n".join(texts),
        "a.csv": "text,id\r\n" + "".join(f'"{text}",1\r\n' for text in texts),
        "a.json": json.dumps([{"text": text, "n": 1.5e10} for text in texts], ensure_ascii=False),
    }
    for size in (64, 68, 100):
        monkeypatch.setattr(text_module, "_PIECE_BYTES", size)
        for name, content in files.items():
            assert read(tmp_path, name, content.encode(encoding)) == texts


@pytest.mark.parametrize(
    "name, start", [("a.txt.gz", b""), ("a.csv.gz", b'text\n"'), ("a.jsonl.gz", b'{"text": "')]
)
def test_a_record_past_the_limit_is_refused_before_it_is_read(tmp_path, name, start):
    # Two gigabytes on one line.
    with pytest.raises(hw.FileError, match="limit of 16,777,216 characters"):
        read(tmp_path, name, gzip.compress(start) + gzip.compress(b"a" * 2**24, 9) * 128)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    text = "Some words. " * 200
    contents = {"a.txt": (text + "\n") * 8000, "a.csv": "text\n" + f'"{text}"\n' * 8000}
    contents |= {"a.jsonl": (json.dumps(text) + "\n") * 8000, "a.json": json.dumps([{"text": text}] * 8000)}
    (tmp_path / name).write_text(contents[name])
    values = read_inputs(tmp_path / name)
    next(values)
    tracemalloc.start()
    count, peak = sum(1 for _ in values), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 7999 and peak < len(contents[name]) / 4
