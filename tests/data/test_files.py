import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headwalk as hw
from headwalk.data.conversations import Conversation
from headwalk.data.files import read_inputs
from headwalk.data.files import text as text_module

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
        ("a.csv", f"```csv\ntext\n{CLEAN['a.txt']}```\n"),
        ("a.jsonl", JSONL.replace('"id": 1', '"id": NaN, "note": "a\tb", "hash": ' + "9" * 30)),
        ("a.jsonl", JSONL.replace("\n", "\n\ufeff")),
        ("a.json", "[" + JSONL.replace("\n", ",\n") + "]"),
        ("a.json", json.dumps({"text": {"10": TEXTS[1], "9": TEXTS[0]}})),
    ],
)
def test_layouts(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1252", "Die Fähre legte früh ab, und die Köchin grüßte."),
        ("mac_roman", "Die Fähre legte früh ab, und die Köchin grüßte."),
        ("cp1250", "Żółta łódź wróciła późnym wieczorem."),
        ("cp1251", "Паром ушёл на рассвете, пока повар спал."),
        ("shift_jis", "フェリーは夜明けに出発しました。"),
    ],
)
def test_a_legacy_encoding_is_read_and_named(tmp_path, encoding, text):
    with pytest.warns(hw.HeadwalkWarning, match="is not UTF-8, so it was read as"):
        assert read(tmp_path, "a.txt", text.encode(encoding)) == [text]
    assert read(tmp_path, "a.txt", text.encode(encoding), encoding=encoding) == [text]


def test_a_file_that_begins_in_ascii_is_utf_8(tmp_path):
    start = "C+AGE-x and 1+AOk-\n" * 20_000
    assert read(tmp_path, "a.txt", start + "Café")[-2:] == ["C+AGE-x and 1+AOk-", "Café"]
    with pytest.raises(hw.FileError, match="line 20001: not valid UTF-8"):
        read(tmp_path, "a.txt", (start + "Café").encode("cp1252"))
    with pytest.raises(hw.FileError, match="line 2: not valid UTF-8"):
        read(tmp_path, "a.txt", "é\n".encode() + b"\xff")


@pytest.mark.parametrize("damage", [b"\xff", b"\xe9", b"\xe2\x80"])
@pytest.mark.parametrize(
    "text", ["Le bac a quitté l'île très tôt.", "Паром ушёл на рассвете.", "フェリーは夜明けに出発しました。"]
)
def test_utf_8_with_a_damaged_byte_is_refused_at_its_line(tmp_path, text, damage):
    lines = f"{text}\n".encode() * 3
    with pytest.raises(hw.FileError, match="line 4: not valid UTF-8"):
        read(tmp_path, "a.txt", lines + damage + lines)
    assert read(tmp_path, "a.txt", lines + lines) == [text] * 6


@pytest.mark.parametrize(
    "name, content, format",
    [
        ("a.jsonl.1", JSONL, "jsonl"),
        ("c4-train.00000-of-01024.gz", gzip.compress(JSONL.encode()), "jsonl"),
        ("a.txt", json.dumps([{"text": text} for text in TEXTS], indent=1), "jsonl"),
        ("a.txt", json.dumps(TEXTS), "jsonl"),
        ("a.txt", CSV, "csv"),
        ("a.txt", "My prompts\n\n" + CSV, "csv"),
        ("a.tab", f"id\ttext\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n", "csv"),
        ("a.tab", "text\n" + CLEAN["a.txt"], "csv"),
    ],
    ids=range(8),
)
def test_records_under_another_name_need_their_format(tmp_path, name, content, format):
    with pytest.raises(hw.FileError, match=f"--format {format}, or --format text"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, format=format) == TEXTS
    lines = (JSONL if isinstance(content, bytes) else content).splitlines()
    assert read(tmp_path, name, content, format="text") == list(filter(None, lines))


@pytest.mark.parametrize(
    "lines",
    [
        ["Yes, please", "No, thanks", "Well, maybe"],
        ["[1] See the notes.", "[2] Ibid."],
        ["{name} was here", '"Stop!" she cried.'],
        ["def f():", "\treturn 1", "\treturn 2"],
        ["1,000 ships", "2,000 men"],
    ],
)
def test_prose_is_not_taken_for_records(tmp_path, lines):
    assert read(tmp_path, "a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_a_table_as_pandas_writes_it(tmp_path, orient):
    table = pd.DataFrame({"label": [0, 1, 0], "text": [*TEXTS, 1984]})
    assert read(tmp_path, "a.json", table.to_json(orient=orient)) == [*TEXTS, "1984"]


def test_columns_as_lists_are_a_table_only_on_their_own(tmp_path):
    content = json.dumps({"text": TEXTS, "label": [0, 1]})
    assert read(tmp_path, "a.json", content) == TEXTS
    with pytest.raises(hw.FileError, match="line 1: expected text"):
        read(tmp_path, "a.jsonl", f"{content}\n{content}")


def test_an_empty_record_keeps_its_place(tmp_path):
    texts = ["", "a", "", "", "b", ""]
    table = pd.DataFrame({"id": range(6), "text": [text or None for text in texts]})
    assert read(tmp_path, "a.csv", table.to_csv(index=False)) == texts
    assert read(tmp_path, "a.csv", table[["text"]].to_csv(index=False)) == texts
    assert read(tmp_path, "a.jsonl", table.to_json(orient="records", lines=True)) == texts
    assert read(tmp_path, "a.parquet", table.to_parquet()) == texts


def test_a_field_that_is_only_part_of_a_prompt_must_be_chosen(tmp_path):
    table = pd.DataFrame({"instruction": TEXTS, "input": ["Bonjour", ""], "output": ["Hello", "Pear"]})
    files = {"a.jsonl": table.to_json(orient="records", lines=True), "a.csv": table.to_csv()}
    for name, content in (files | {"a.parquet": table.to_parquet()}).items():
        with pytest.raises(hw.FileError, match=r"'input' or 'instruction'.*--column"):
            read(tmp_path, name, content)
        assert read(tmp_path, name, content, column="instruction") == TEXTS
        assert read(tmp_path, name, content, column="input") == ["Bonjour", ""]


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
        ("a.txt", "Some text.\nA \0 in it.", "line 2: a NUL"),
        ("a.csv", "id,text,label\n1,The bus left.,0\n2,Nobody had to", "line 3: 2 cells.*cut short"),
        ("a.csv", "text,label\nThe bus\nleft.,0\n", "line 2: 1 cells.*line break"),
        ("a.tsv", 'text\n"Wait, he said\nNext\nno"\nLast\n', "line 2.*--no-quotes.*--quotes"),
        ("a.csv", "id,input_ids\n1,[5 6 7]\n", "line 2.*not JSON"),
        ("a.jsonl", '{"input_ids": [5, 6], "attention_mask": [1, null]}', "line 1: 'attention_mask' must"),
        ("a.txt", "id,body\n1,Back at six\n", "--format csv"),
        ("a.txt", "Back at six\t0\nA lake\t1\n", "--format csv"),
        ("a.txt", "[5, 6, 7]\n[8, 9]\n", "--format jsonl"),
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
    assert len(list(read_inputs(folder / "from-pandas.json"))) == 2
    polish = folder / "windows-1250.txt"
    with pytest.warns(hw.HeadwalkWarning, match="1250"):
        assert list(read_inputs(polish)) == [polish.read_text("cp1250").strip()]
    causes = {"cut-short.csv": "line 3", "one-column.tsv": "line 2"}
    for name, cause in (causes | {"records.jsonl.1": "--format", "instructions.jsonl": "--column"}).items():
        with pytest.raises(hw.FileError, match=cause):
            list(read_inputs(folder / name))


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
    assert read(tmp_path, "a.csv", pd.DataFrame({"messages": map(json.dumps, talks)}).to_csv()) == expected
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
        monkeypatch.setattr(text_module, "_PIECE_CHARACTERS", size)
        for name, content in files.items():
            assert read(tmp_path, name, content.encode(encoding)) == texts


@pytest.mark.parametrize(
    "name, start", [("a.txt.gz", b""), ("a.csv.gz", b'text\n"'), ("a.jsonl.gz", b'{"text": "')]
)
def test_a_record_past_the_limit_is_refused_before_it_is_read(tmp_path, name, start):
    # Two gigabytes on one line.
    with pytest.raises(hw.FileError, match="limit of 16,777,216 characters"):
        read(tmp_path, name, gzip.compress(start) + gzip.compress(b"a" * 2**24, 9) * 128)


def zstd(start, filler):
    """About a gigabyte."""
    return pa.compress(start, "zstd", asbytes=True) + pa.compress(filler * 2**20, "zstd", asbytes=True) * 1024


def packed_parquet(column):
    pq.write_table(pa.table({"text": column}), file := io.BytesIO(), compression="zstd", store_schema=False)
    return file.getvalue()


def repeats(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count), pa.array([text]))


@pytest.mark.parametrize(
    "name, make, limit",
    [
        ("a.txt.zst", lambda: zstd(b"a\n", b"\n"), "1,048,576 lines"),
        ("a.jsonl.zst", lambda: zstd(b'"a"\n', b"\n"), "1,048,576 lines"),
        ("a.csv.zst", lambda: zstd(b"id,text\n", b"\n"), "1,048,576 lines"),
        ("a.txt.zst", lambda: zstd(b"a\n", b" "), "16,777,216 characters"),
        ("a.csv", lambda: "id,text\n" + "," * 15_000_000, "65,536 in a row"),
        ("a.csv", lambda: "," * 15_000_000, "65,536 in a row"),
        ("a.parquet", lambda: packed_parquet(["a" * 2**25]), "1,000 times"),
        (
            "a.parquet",
            lambda: packed_parquet(pa.ListArray.from_arrays([0, 1000], repeats("a" * 2**20, 1000))),
            "16,777,216 characters",
        ),
    ],
    ids=range(8),
)
def test_a_small_file_that_expands_is_refused_at_a_limit(tmp_path, name, make, limit):
    with pytest.raises(hw.FileError, match=f"limit of {limit}"):
        read(tmp_path, name, make())


def test_one_long_text_many_times_over_is_not_read_all_at_once(tmp_path):
    (tmp_path / "a.parquet").write_bytes(packed_parquet(repeats("a" * 2**22, 500)))
    values, before = read_inputs(tmp_path / "a.parquet"), pa.total_allocated_bytes()
    assert len(next(values)) == 2**22 and pa.total_allocated_bytes() - before < 2**26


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
