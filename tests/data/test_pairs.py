import gzip
import json
from contextlib import nullcontext

import numpy as np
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


def read(path, content, adds_space=True, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_pairs(path, adds_space, format=None, encoding=None, quotes=None, **options))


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


SETS = [" Ann", " it's", ",", " 7"]
WITH_SETS = pd.DataFrame({"input": ["a b"], "right": [SETS], "wrong": [[" Zoë"]]})


@pytest.mark.parametrize(
    "name, content",
    [
        ("p.jsonl", WITH_SETS.to_json(orient="records", lines=True)),
        ("p.parquet", WITH_SETS.to_parquet()),
        ("p.csv", WITH_SETS.to_csv()),
        # A table that has been through Parquet holds arrays, which print with no commas.
        ("p.csv", WITH_SETS.assign(right=[np.array(SETS)]).to_csv()),
        ("p.csv", WITH_SETS.assign(right=[tuple(SETS)], wrong=[{" Zoë"}]).to_csv()),
        ("p.csv", WITH_SETS.assign(right=json.dumps(SETS), wrong=json.dumps([" Zoë"])).to_csv()),
        ("p.csv", WITH_SETS.assign(right="Ann|it's|,|7", wrong="Zoë").to_csv()),
        ("p.csv", WITH_SETS.assign(right="Ann, it's|,| 7", wrong="Zoë").to_csv()),
        ("p.csv", WITH_SETS.assign(right="Ann;it's | , | 7", wrong="Zoë").to_csv()),
    ],
    ids=range(9),
)
def test_the_same_sets_however_they_were_saved(name, content, tmp_path):
    found = read(tmp_path / name, content, metric="prob_diff", has_sources=False)
    assert found == [(None, "a b", SETS, [" Zoë"])]


@pytest.mark.parametrize("cell", ["[52, 53]", "[52 53]", "['a' 'b' ... 'z']", "[Ann, Tom]", r"['\x']"])
def test_a_printed_list_that_might_be_ids_or_is_cut_short_is_refused(cell, tmp_path):
    with pytest.raises(hw.FileError, match=r"line 2: 'right' holds .* not a list of quoted texts"):
        read(tmp_path / "p.csv", TABLE.assign(right=cell).to_csv(), metric="prob_diff")


def test_each_metric_reads_only_the_answers_that_it_takes(tmp_path):
    records = [{"clean": "a", "corrupt": "b", "answer": answer} for answer in ("New York, NY", [4, 5], 6)]
    content = "\n".join(map(json.dumps, records))
    found = read(tmp_path / "p.jsonl", content, metric="log_prob")
    assert [pair.right for pair in found] == [" New York, NY", [4, 5], [6]]
    assert read(tmp_path / "p.jsonl", content, metric="kl") == [("a", "b", None, None)] * 3
    with pytest.raises(hw.FileError, match="use --metric log_prob"):
        read(tmp_path / "p.jsonl", content)


@pytest.mark.parametrize(
    "name, content, column, unused",
    [
        ("p.csv", "input\na b", None, None),
        ("p.txt", "\na b \n", None, None),
        ("p.csv", "corrupted,clean\nc d,a b", None, "corrupted"),
        ("p.csv", "input,source\nc d,a b", "source", None),
        ("p.csv", "source,Text\nwikipedia,a b", None, "source"),
        ("p.csv", "source,input\nc d,a b", "Input", None),
        ("p.csv", "Title\n\nquestion,id\na b,1", "question", None),
    ],
    ids=range(7),
)
def test_a_lone_prompt_is_the_one_that_the_answers_are_right_for(name, content, column, unused, tmp_path):
    with pytest.warns(hw.HeadwalkWarning, match=f"not '{unused}'") if unused else nullcontext():
        found = read(tmp_path / name, content, metric="loss", has_sources=False, column=column)
    assert found == [(None, "a b", None, None)]


@pytest.mark.parametrize("other", ["source", "Instruction", "context", "prompt"])
def test_a_lone_prompt_that_another_field_might_be_is_refused_until_one_is_chosen(other, tmp_path):
    file = tmp_path / "p.csv", f"input,{other}\na b,wikipedia"
    with pytest.raises(hw.FileError, match=r"line 2: either .* might be the prompt\. Pass --column"):
        read(*file, metric="loss", has_sources=False)
    assert read(*file, metric="loss", has_sources=False, column="input") == [(None, "a b", None, None)]
