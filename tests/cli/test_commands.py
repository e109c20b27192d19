import json
import signal

import pandas as pd
import pytest
import reference
import torch
from media import pictures, pixels, saved_vit
from models import TEMPLATE, tiny, tiny_tokenizer, token_lists, words
from PIL import Image

import headwalk as hw
from headwalk.cli import job

MODEL, PROMPTS = tiny("llama"), token_lists(12, 14, 10)


def test_profile_prints_and_saves(headwalk):
    code, out, err = headwalk("profile model texts.txt --out r.json --per-input")
    assert code == 0 and "3 inputs of 10 to 14 tokens" in out and "3/3" in err
    reference.assert_matches(hw.Report.load("r.json"), reference.statistics(MODEL, PROMPTS))


def test_spans_are_named_by_their_text(headwalk):
    texts = {"own": words(PROMPTS[0][2:3]), words(PROMPTS[1][4:5]): words(PROMPTS[1][4:5])}
    first, second = texts.values()
    code, out, _ = headwalk(
        f"profile model texts.txt --span own={first} --span {second} --from -1 --out r.json"
    )
    assert code == 0 and "attention_to 'own' is highest in heads " in " ".join(out.split())
    stat = hw.AttentionTo({name: hw.matching(text) for name, text in texts.items()}, queries=-1)
    reference.assert_same(hw.Report.load("r.json"), hw.profile("model", PROMPTS, stats=stat, progress=False))
    code, out, _ = headwalk(f"sweep model texts.txt --lengths 8,10 --span own={first}")
    assert (
        code == 0
        and "write_" in out
        and len(next(row for row in out.splitlines() if row.split()[:1] == ["8"]).split()) == 4
    )
    for options, message in [
        ("--span a=zebra", "matching('zebra')"),
        ("--span a=", "NAME=TEXT"),
        ("--span a=w4 --span a=w5", "a name of its own"),
        ("--stats attentionto", "needs a --span"),
        ("--from 3", "needs a --span"),
    ]:
        code, _, err = headwalk(f"profile model texts.txt {options}")
        assert code == 1 and message in err.splitlines()[-1]


def test_distance_and_coverage_take_their_budgets(headwalk):
    code, out, _ = headwalk("profile model texts.txt --stats distance,coverage --budgets 5,8 --out r.json")
    assert code == 0 and "mean distance is" in out and "too few keys" in " ".join(out.split())
    expected = hw.profile("model", PROMPTS, stats=[hw.Distance(), hw.Coverage([5, 8])], progress=False)
    reference.assert_same(hw.Report.load("r.json"), expected)
    code, out, _ = headwalk("sweep model texts.txt --lengths 8,10 --stats coverage")
    assert code == 0 and "1024" in out
    for options, message in [
        ("--budgets 8", "applies to none"),
        ("--stats coverage --budgets 0.5", "--budgets takes numbers"),
        ("--stats coverage --budgets 2", "cannot hold sinks=4"),
    ]:
        code, _, err = headwalk(f"profile model texts.txt {options}")
        assert code == 1 and message in err.splitlines()[-1]


def test_max_rows_samples_and_says_so(headwalk):
    code, out, _ = headwalk("profile model texts.txt --max-rows 6 --out r.json")
    assert code == 0 and "Rows sampled (max_rows=6)" in out
    reference.assert_same(hw.Report.load("r.json"), hw.profile(MODEL, PROMPTS, max_rows=6, progress=False))


def test_windows_each_start_with_bos(headwalk):
    assert (
        headwalk(
            "profile model texts.txt --window 11 --bos --limit 2 --stats sinks --layers 0-1 --out r.json"
        )[0]
        == 0
    )
    stream = [token for prompt in PROMPTS for token in prompt]
    report = hw.Report.load("r.json")
    reference.assert_matches(
        report, reference.statistics(MODEL, [[1, *stream[:10]], [1, *stream[10:20]]]), reference.SINKS
    )
    assert report.protocol["bos"] is True
    assert (
        headwalk("sweep model texts.txt --window 11 --bos --limit 2 --lengths 11 --stats walk --out s.json")[
            0
        ]
        == 0
    )
    expected = hw.length_sweep(MODEL, [[1, *stream[:10]], [1, *stream[10:20]]], lengths=[11], stats=hw.Walk())
    reference.assert_same(hw.Result.load("s.json"), expected)
    assert headwalk("explore model texts.txt --window 11 --index 1 --no-writes")[0] == 0


def test_compare_sweep_and_ablate_give_the_librarys_results_and_show_repeats_them(headwalk, tmp_path):
    other = tiny("llama", seed=1)
    other.save_pretrained(tmp_path / "other")
    for command, expected in {
        "compare model other texts.txt": hw.compare(MODEL, other, PROMPTS),
        "sweep model texts.txt --lengths 4,10 --stats walk": hw.length_sweep(
            MODEL, PROMPTS, lengths=[4, 10], stats=hw.Walk()
        ),
        "ablate model texts.txt --by layer --mode drop --target 1": hw.sink_ablation(
            MODEL, PROMPTS, by="layer", modes="drop", target=1
        ),
        "ablate model texts.txt --target mean_sink --controls second_sink,random --only has_sink": hw.sink_ablation(
            MODEL, PROMPTS, target="mean_sink", controls=["second_sink", "random"], only="has_sink"
        ),
    }.items():
        code, out, _ = headwalk(f"{command} --out r.json --html r.html --force")
        assert code == 0
        reference.assert_same(hw.Result.load("r.json"), expected)
        assert headwalk("show r.json --html again.html --force")[:2] == (0, out)
        assert (tmp_path / "again.html").read_text() == (tmp_path / "r.html").read_text()


def test_patch_gives_the_librarys_result_and_names_a_bad_pair(headwalk, tmp_path):
    sources, right = token_lists(12, 14, 10, seed=1), ["w7", "w8", "w9"]
    rows = [
        "clean,corrupted,right,wrong",
        *map("{},{},{},w11".format, map(words, sources), map(words, PROMPTS), right),
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    for flags, options in {
        "--at -1": {"queries": -1},
        "--sites pattern,v --method gradient --verify 2": dict(
            sites=("pattern", "v"), method="gradient", verify=2
        ),
    }.items():
        code, out, _ = headwalk(f"patch model pairs.csv {flags} --out r.json --html r.html --force")
        expected = hw.patch_heads(MODEL, PROMPTS, sources, metric=hw.logit_diff([7, 8, 9], 11), **options)
        assert code == 0 and headwalk("show r.json")[:2] == (0, out)
        reference.assert_same(hw.Result.load("r.json"), expected)
    for row, cause in {
        "w4 w5,w4,w7,w8": "Input 3 has 1 tokens, but its source has 2",
        "w4,w5,w7 w8,w9": "right answer for input 3, ' w7 w8', is 2 tokens",
        "w4,w5,w7,": "line 5: 'wrong' is empty",
    }.items():
        (tmp_path / "pairs.csv").write_text("\n".join([*rows, row]))
        code, _, err = headwalk("patch model pairs.csv")
        assert code == 1 and cause in err and err.count("\n") == 1
    assert headwalk("patch model pairs.csv --limit 3 --layers 1")[0] == 0


@pytest.mark.parametrize(
    "flags, sources, metric, options",
    [
        ("prompts.csv --ablate zero", "zero", ("logit_diff", 7, 11), {}),
        (
            "texts.txt --ablate mean --metric loss --prune --seed 1",
            "mean",
            "loss",
            {"prune": True, "seed": 1},
        ),
        ("texts.txt --ablate zero --metric kl --max-length 5", "zero", "kl", {"max_length": 5}),
        (
            "pairs.csv --ablate position_mean --metric prob_diff --prune-at 2,4 --method gradient",
            "position_mean",
            ("prob_diff", [[7, 8]] * 3, [[11]] * 3),
            {"prune": [2, 4], "method": "gradient"},
        ),
        ("phrases.csv --metric log_prob", PROMPTS, ("log_prob", [[7, 8]] * 3), {}),
        ("phrases.csv --metric kl", PROMPTS, "kl", {}),
    ],
    ids=range(6),
)
def test_patch_takes_every_metric_and_ablation(flags, sources, metric, options, headwalk, tmp_path):
    twins = token_lists(12, 14, 10, seed=1)
    table = pd.DataFrame({"clean": map(words, PROMPTS), "corrupted": map(words, twins), "wrong": "w11"})
    table.assign(right="w7|w8").to_csv(tmp_path / "pairs.csv")
    table.assign(right="w7 w8").drop(columns="wrong").to_csv(tmp_path / "phrases.csv")
    table.assign(right="w7", input=table["clean"])[["input", "right", "wrong"]].to_csv(
        tmp_path / "prompts.csv"
    )
    code, out, _ = headwalk(f"patch model {flags} --out r.json --html r.html")
    metric = metric if isinstance(metric, str) else getattr(hw, metric[0])(*metric[1:])
    inputs = PROMPTS if isinstance(sources, str) else twins
    expected = hw.patch_heads(MODEL, inputs, sources, metric=metric, **options)
    assert code == 0 and headwalk("show r.json")[:2] == (0, out)
    assert hw.Result.load("r.json").keys() == expected.keys()
    reference.assert_same(hw.Result.load("r.json"), expected)


@pytest.mark.parametrize(
    "flags, status, cause",
    [
        ("--prune", 2, "--prune needs --ablate"),
        ("--column text", 2, "--column needs --ablate"),
        ("--ablate zero --sites v", 1, "only site is z"),
        ("--ablate zero --prune-at half", 1, "--prune-at takes numbers"),
        ("--ablate zero", 1, "use --metric loss or kl"),
    ],
)
def test_patch_refuses_options_that_do_not_fit_before_the_model_loads(flags, status, cause, headwalk):
    code, _, err = headwalk(f"patch ./absent texts.txt {flags}")
    assert code == status and cause in err


def test_explore_writes_the_chosen_input(headwalk, tmp_path):
    assert headwalk("explore model texts.txt --index 2 --layers 1")[0] == 0
    assert json.dumps(words(PROMPTS[2]).split()) in (tmp_path / "explorer.html").read_text()
    assert headwalk("explore model texts.txt --no-parts")[0] == 0
    assert '"noParts": "They were left out, as asked."' in (tmp_path / "explorer-2.html").read_text()


@pytest.mark.parametrize(
    "command, cause",
    [
        ("profile ./absent texts.txt --out nowhere/r.json", "folder does not exist"),
        ("profile ./absent texts.txt --out model", "is a folder"),
        ("profile ./absent texts.txt --out texts.txt", "destroy"),
        ("profile ./absent missing.txt", "Cannot read"),
        ("profile ./absent", "Cannot load"),
        ("profile model texts.txt --layers 5", "out of range"),
        ("profile model texts.txt --layers a", "--layers"),
        ("profile model texts.txt --stats sink", "--stats"),
        ("profile model texts.txt --window 50", "too few"),
        ("profile ./absent texts.txt --out r --html r", "destroy"),
        ("compare model ./absent texts.txt", "Cannot load"),
        ("sweep model texts.txt --lengths 4,x", "--lengths"),
        ("ablate ./absent --target last", "target is"),
        ("ablate ./absent --controls random,degree", "needs graphs"),
        ("explore model texts.txt --index 3", "out of range"),
        ("explore ./absent texts.txt --text a", "either"),
        ("patch ./absent texts.txt --sites walk", "site is"),
        ("patch ./absent texts.txt", "no columns"),
        ("show texts.txt", "not valid JSON"),
    ],
)
def test_errors_are_one_line(headwalk, command, cause):
    code, _, err = headwalk(command)
    assert code == 1 and cause in err and err.count("\n") == 1


def test_a_misused_option_is_one_line_too_and_help_works(headwalk):
    for command in (
        "explore model --index -1",
        "sweep model --max-length 4",
        "patch model p.csv --verify 2",
        "profile",
    ):
        code, _, err = headwalk(command)
        assert code == 2 and err.startswith("error: ") and err.count("\n") == 1
    code, out, _ = headwalk("ablate --help")
    assert code == 0 and "--window" in out and "--by" in out


def test_an_encoder_decoder_is_measured_on_its_encoder(headwalk, tmp_path):
    tiny("t5").save_pretrained(tmp_path / "model")
    for command in ("compare model model texts.txt", "sweep model texts.txt --lengths 10"):
        code, _, err = headwalk(f"{command} --out r.json --force")
        assert code == 0 and "only the encoder" in err
        assert hw.Result.load("r.json").data["layer"].values.tolist() == [0, 1]


def test_conversations_from_a_file(headwalk, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    records = ({"messages": [{"role": "user", "content": words(ids)}]} for ids in PROMPTS)
    (tmp_path / "talks.jsonl").write_text("\n".join(map(json.dumps, records)))
    code, out, _ = headwalk("profile model talks.jsonl --out r.json")
    assert code == 0 and "chat template" in out
    reference.assert_matches(
        hw.Report.load("r.json"), reference.statistics(MODEL, [[1, 4, *ids, 2] for ids in PROMPTS])
    )
    assert headwalk("explore model talks.jsonl --index 1")[0] == 0
    assert "--max-length" in headwalk("profile model talks.jsonl --window 4")[2]


def stopping_on_the_last_prompt(monkeypatch, stop):
    def load(*args):
        def check(module, args):
            if args[0][0, :4].tolist() == PROMPTS[2][:4]:
                stop()

        model = tiny("llama")
        model.name_or_path = "model"
        model.model.embed_tokens.register_forward_pre_hook(check)
        return model

    monkeypatch.setattr(job, "load_model", load)


@pytest.mark.parametrize(
    "command", ["profile model", "ablate model", "compare model model", "sweep model --lengths 9"]
)
def test_a_stopped_command_saves_what_had_finished_beside_a_whole_result(
    headwalk, monkeypatch, tmp_path, command
):
    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory")

    command += " texts.txt --batch-size 1 --quiet --out r.json --force"
    assert headwalk(command)[0] == 0
    whole = (tmp_path / "r.json").read_text()
    for stop, status, message in (
        (lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "Interrupted"),
        (out_of_memory, 1, "error: Out of memory"),
    ):
        stopping_on_the_last_prompt(monkeypatch, stop)
        code, out, err = headwalk(command)
        assert code == status and message in out + err and "r.partial.json" in err and "2 inputs" in out
        assert (tmp_path / "r.json").read_text() == whole
        assert hw.Result.load("r.partial.json").protocol["inputs"] == 2
        (tmp_path / "r.partial.json").unlink()


def test_a_stopped_command_says_how_to_resume_and_then_that_it_does(headwalk, monkeypatch, tmp_path):
    command = "ablate model texts.txt --batch-size 1 --out r.json"
    # The hook stays in the second run, since without it that would be another run.
    stops = [lambda: signal.raise_signal(signal.SIGINT)]
    stopping_on_the_last_prompt(monkeypatch, lambda: stops and stops.pop()())
    code, _, err = headwalk(command)
    assert code == 130 and "Repeat the command to resume" in err and "Resuming" not in err
    code, _, err = headwalk(command)
    assert code == 0 and "Resuming from r.json.checkpoint" in err and "Repeat the command" not in err
    assert hw.Result.load("r.json").protocol["inputs"] == len(PROMPTS)
    assert not (tmp_path / "r.json.checkpoint").exists()


def test_a_long_file_streams_and_a_late_bad_line_loses_nothing(headwalk, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "_READ_AHEAD", 10)
    (tmp_path / "ids.jsonl").write_text("\n".join([*map(str, PROMPTS), "[5, oops]"]))
    code, _, err = headwalk("profile model ids.jsonl --batch-size 1 --out r.json")
    assert code == 1 and "line 4: not valid JSON" in err
    reference.assert_matches(hw.Report.load("r.json"), reference.statistics(MODEL, PROMPTS))
    assert headwalk("profile model ids.jsonl --limit 3")[0] == 0


def test_a_folder_of_images(headwalk, tmp_path):
    images, folder = pictures(3), tmp_path / "photos"
    saved_vit(tmp_path / "vit")
    for image, name in zip(images, ["a.PNG", "b/été 1.tiff", "c.bmp"], strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        image.save(folder / name)
    for name in ("._a.png", "Thumbs.db", "labels.csv"):
        (folder / name).write_text("not an image")
    (folder / "b" / "again").symlink_to(folder)
    code, _, err = headwalk("profile vit photos --out r.json --per-input")
    assert code == 0 and "left out (1): labels.csv" in err
    expected = reference.statistics(tiny("vit"), [pixels(image) for image in images])
    reference.assert_matches(hw.Report.load("r.json"), expected)
    assert "1 input of 10 tokens" in headwalk("profile vit photos/a.PNG")[1]
    assert headwalk("compare vit vit photos --limit 2")[0] == headwalk("explore vit photos --index 2")[0] == 0

    Image.new("I;16", (12, 12), 4000).save(tmp_path / "deep.png")
    assert headwalk("profile vit deep.png --white-level 4095")[0] == 0

    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.png").write_bytes((folder / "a.PNG").read_bytes()[:200])
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    for command, message in [
        ("vit deep.png", "--white-level"),
        ("model texts.txt --white-level 4095", "is for images"),
        ("vit empty", "holds no images"),
        ("vit cut.png", "(cut.png) cannot be read as an image"),
        ("vit huge.pgm", "Scale it down"),
        ("vit photos --window 4", "these are images"),
        ("vit photos --column text", "do not apply"),
        ("vit texts.txt", "reads image, not text"),
        ("model photos", "reads only text"),
    ]:
        code, _, err = headwalk(f"profile {command}")
        assert code == 1 and message in err
