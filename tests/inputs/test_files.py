import gzip
import json

import pytest

import headwalk as hw
from headwalk.inputs.files import read_inputs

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
    ],
)
def test_encodings_and_line_ends(tmp_path, name, save):
    assert read(tmp_path, name, save(CLEAN[name])) == TEXTS


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", 'sep=;\nid;Text \n1;"Café at 5; bring €3."\n2;He said "no", twice.\n;\n'),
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
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, content, cause):
    with pytest.raises(hw.HeadwalkError, match=cause):
        read(tmp_path, name, content)
