import gzip
import json

import pandas as pd
import pytest

import headwalk as hw
from headwalk.data.files.pairs import read_pairs

ROWS = [
    {
        "source": "Ann met Zoë, and Zoë saw",
        "input": "Ann met Zoë, and Ann saw",
        "right": " Ann",
        "wrong": " Zoë",
    },
    {"source": 'He said "3 + 4', "input": 'He said "3 + 5', "right": '"', "wrong": " 7"},
]
PAIRS, TABLE = [tuple(row.values()) for row in ROWS], pd.DataFrame(ROWS)
CSV = TABLE.to_csv(index=False)
RENAMED = TABLE.set_axis(["Clean", "Corrupted", "Correct", "Incorrect"], axis=1).assign(note="x")


def read(path, content, adds_space=True):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_pairs(path, adds_space, format=None, encoding=None, quotes=None))


@pytest.mark.parametrize(
    "name, content",
    [
        ("p.csv", CSV),
        ("p.csv", f"My pairs\n\n{TABLE.to_csv(sep=';')};;;;\n".replace("\n", "\r\n").encode("cp1252")),
        ("p.tsv", RENAMED.iloc[:, ::-1].to_csv(sep="\t", index=False).encode("utf-16")),
        ("p.csv.gz", gzip.compress(CSV.replace(", Ann", ",Ann ").encode("utf-8-sig"), mtime=0)),
        ("p.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("p.json", RENAMED.to_json(orient="records", indent=2)),
        ("p.json", TABLE.to_json()),
        ("p.parquet", TABLE.to_parquet()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_the_same_pairs_however_they_were_saved(name, content, tmp_path):
    assert read(tmp_path / name, content) == PAIRS


def test_token_ids_and_answers_that_continue_a_word(tmp_path):
    record = {"source": [4, 5], "input": [4, 6], "right": 7, "wrong": " ing"}
    assert read(tmp_path / "p.jsonl", json.dumps(record), adds_space=False) == [([4, 5], [4, 6], 7, "ing")]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("p.csv", TABLE.drop(columns="wrong").to_csv(), "line 2: no 'wrong' or 'incorrect' among"),
        ("p.csv", TABLE.assign(clean="a").to_csv(), "'source' and 'clean' both name the source"),
        ("p.csv", "source,input,right,wrong\n", "no pairs"),
        ("p.jsonl", json.dumps(ROWS[0] | {"right": [4, 5]}), "'right' must be text or token id"),
        ("p.jsonl", json.dumps(ROWS[0] | {"input": None}), "'input' is empty"),
        ("p.jsonl", '["a", "b"]', "expected a record"),
        ("p.txt", CSV, "--format csv"),
    ],
    ids=range(7),
)
def test_refusals_name_the_place_and_the_cause(name, content, cause, tmp_path):
    with pytest.raises(hw.FileError, match=cause):
        read(tmp_path / name, content)
