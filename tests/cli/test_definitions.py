"""--basis and --threshold, and the runs of earlier releases that need them."""

import reference
from models import tiny, token_lists
from run.old_checkpoints import AS_RELEASED, INPUTS, assert_finishes, place

import headwalk as hw

MODEL, PROMPTS = tiny("llama"), token_lists(12, 14, 10)


def test_each_command_passes_them_on(headwalk, tmp_path):
    other = tiny("llama", seed=1)
    other.save_pretrained(tmp_path / "other")
    for command, expected in {
        "profile model texts.txt --basis stored --threshold 0.3": hw.profile(
            MODEL, PROMPTS, stats=AS_RELEASED
        ),
        "sweep model texts.txt --lengths 9 --stats walk,energy --basis stored": hw.length_sweep(
            MODEL, PROMPTS, lengths=[9], stats=[hw.Walk(), hw.Energy(basis="stored")]
        ),
        "compare model other texts.txt --basis stored": hw.compare(MODEL, other, PROMPTS, basis="stored"),
        "ablate model texts.txt --threshold 0.1": hw.sink_ablation(MODEL, PROMPTS, threshold=0.1),
    }.items():
        assert headwalk(f"{command} --out r.json --force")[0] == 0
        reference.assert_same(hw.Result.load("r.json"), expected)
    assert "--basis applies to none" in headwalk("profile model --stats walk --basis stored")[2]


def test_a_released_commands_checkpoint_resumes_with_the_flags_that_its_refusal_gives(headwalk, tmp_path):
    (tmp_path / "ids.jsonl").write_text("\n".join(map(str, INPUTS)))
    for version in (1, 4):
        place(version, tmp_path / f"{version}.json.checkpoint")
        command = f"profile model ids.jsonl --batch-size 2 --per-input --out {version}.json"
        code, _, err = headwalk(command)
        assert code == 1 and "--basis stored --threshold 0.3" in err
        assert headwalk(f"{command} --basis stored --threshold 0.3")[0] == 0
        assert_finishes(hw.Report.load(f"{version}.json"))
