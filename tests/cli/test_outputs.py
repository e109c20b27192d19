"""No command destroys a file, or shares its output with another."""

import json
import os
import signal

import pytest
import reference
from models import token_lists, words

import headwalk as hw
from headwalk.cli import job

PROMPTS = token_lists(12, 14, 10)
COMMANDS = [
    "profile ./absent --out",
    "profile ./absent --html",
    "compare ./absent ./absent --out",
    "sweep ./absent --html",
    "ablate ./absent --out",
    "patch ./absent pairs.csv --out",
    "explore ./absent --html",
    "show absent.json --html",
]


def during_the_last_input(monkeypatch, action):
    def load(*args):
        def check(module, args):
            if args[0][0, :4].tolist() == PROMPTS[2][:4]:
                monkeypatch.setattr(job, "load_model", original)
                action()

        model = original(*args)
        model.model.embed_tokens.register_forward_pre_hook(check)
        return model

    original = job.load_model
    monkeypatch.setattr(job, "load_model", load)


def test_every_command_refuses_an_existing_file_before_it_loads_the_model(headwalk, tmp_path):
    assert headwalk("profile model texts.txt --stats walk --out r.json --html r.html")[0] == 0
    (tmp_path / "link.json").symlink_to("r.json")
    (tmp_path / "damaged.json").write_bytes((tmp_path / "r.json").read_bytes()[:-50])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for command in COMMANDS:
        for name in ("r.json", "r.html", "link.json", "damaged.json", "texts.txt", "model/config.json"):
            code, _, err = headwalk(f"{command} {name}")
            assert code == 1 and err.count("\n") == 1 and f"{name} exists" in err and "--force" in err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_force_replaces_a_result_but_never_the_runs_own_input(headwalk, tmp_path):
    (tmp_path / "r.json").touch()
    assert headwalk("profile model texts.txt --out r.json")[0] == 0
    assert headwalk("profile model texts.txt --limit 2 --out r.json --force")[0] == 0
    assert hw.Report.load("r.json").protocol["inputs"] == 2
    assert "destroy" in headwalk("profile model texts.txt --out texts.txt --force")[2]
    assert "destroy" in headwalk("show r.json --html r.json --force")[2]


def test_a_stopped_command_is_repeated_without_force(headwalk, monkeypatch, tmp_path):
    command = "profile model texts.txt --stats walk --batch-size 1 --out r.json --html r.html"
    during_the_last_input(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    assert headwalk(command)[0] == 143 and hw.Report.load("r.json").protocol["inputs"] == 2
    during_the_last_input(monkeypatch, lambda: None)
    assert headwalk(command)[0] == 0
    reference.assert_same(hw.Report.load("r.json"), hw.profile("model", PROMPTS, stats=hw.Walk()))
    assert sorted(os.listdir()) == ["model", "r.html", "r.json", "texts.txt"]


@pytest.mark.parametrize("first", ["profile", "ablate"])
def test_a_second_run_with_the_same_output_is_refused(headwalk, monkeypatch, first):
    second = []
    during_the_last_input(
        monkeypatch, lambda: second.append(headwalk("sweep ./absent --out ./r.json --force"))
    )
    assert headwalk(f"{first} model texts.txt --batch-size 1 --out r.json")[0] == 0
    assert second[0][0] == 1 and "Another run is writing r.json" in second[0][2]
    assert hw.Result.load("r.json").protocol["inputs"] == 3


def test_the_explorer_takes_a_new_name_when_none_is_given(headwalk, tmp_path):
    for index, name in enumerate(["explorer.html", "explorer-2.html"]):
        assert name in headwalk(f"explore model texts.txt --index {index} --no-writes")[1]
    for ids, name in zip(PROMPTS, ["explorer.html", "explorer-2.html"], strict=False):
        assert json.dumps(words(ids).split()) in (tmp_path / name).read_text()


def test_inputs_after_an_empty_record_keep_their_numbers(headwalk, tmp_path):
    texts = ["", words(PROMPTS[0]), "", words(PROMPTS[1]), words(PROMPTS[2])]
    (tmp_path / "gaps.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert headwalk("profile model gaps.jsonl --limit 2 --per-input --stats walk --out r.json")[0] == 0
    report = hw.Report.load("r.json")
    assert report.data["input"].values.tolist() == [1, 3]
    assert report.data["input_size"].values.tolist() == [12, 14]
    assert headwalk("explore model gaps.jsonl --index 3 --no-writes")[0] == 0
    assert json.dumps(texts[3].split()) in (tmp_path / "explorer.html").read_text()
    assert "empty record" in headwalk("explore model gaps.jsonl --index 2")[2]
    for file in ("gaps.jsonl", "texts.txt"):
        assert headwalk(f"profile model {file} --window 9 --stats walk --out {file}.json")[0] == 0
    reference.assert_same(hw.Report.load("gaps.jsonl.json"), hw.Report.load("texts.txt.json"))
