"""Every command, with each of its outputs already taken: by a user, another command, or itself."""

import shutil
from pathlib import Path

import pytest
import torch

import fsaf
from fsaf.files import write_text
from fsaf.outputs import LEDGER, Outputs, owning
from helpers import TINY, as_list, command, load

SHORT = ["--config", "fsaf_R_50_FPN_1x", *as_list(TINY | {"SOLVER.MAX_ITER": 2})]
COMMANDS = {
    "check": lambda run, data: ["check", data],
    "eval": lambda run, data: ["eval", run, data],
    "explain": lambda run, data: ["explain", run, data],
    "train": lambda run, data: ["train", data / "train.json", *SHORT],  # with a hold-out
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {x: x.is_file() and x.read_bytes() for x in Path(folder).rglob("*")}


def refused(words, folder):
    before = contents(folder)
    with pytest.raises(SystemExit, match=r"Refusing to overwrite|already holds|is a file|no whole"):
        command(*words, "--output", folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "name", ["check", "eval", "explain", pytest.param("train", marks=pytest.mark.slow)]
)
def test_a_command_replaces_only_its_own_unchanged_files(name, run, scenes, capsys):
    words = COMMANDS[name](run, scenes)
    command(*words, "--output", "own")
    outputs = [x.relative_to("own") for x in Outputs(Path("own"), name).earlier()]
    written = {x.relative_to("own") for x, content in contents("own").items() if content}
    assert {x.name[:6] for x in written - {*outputs}} <= {LEDGER[:6], "events"}

    for number, file in enumerate(outputs):
        write_text(Path(f"user{number}") / file, "Mine.")
        refused(words, f"user{number}")
        with owning(Path(f"other{number}"), "predict"):
            write_text(Path(f"other{number}") / file, "Theirs.")
        refused(words, f"other{number}")
        edited = shutil.copytree("own", f"edited{number}")
        write_text(edited / file, "Edited.")
        if name != "train" or file.suffix not in ("", ".pth"):  # which count as damaged
            refused([*words, *["--resume"] * (name == "train")], edited)
    write_text(Path("a file"), "Mine.")
    with pytest.raises(SystemExit, match="a file is a file"):
        command(*words, "--output", "a file")

    capsys.readouterr()
    command(*words, *["--resume"] * (name == "train"), "--output", "own")
    assert ("Resuming from" if name == "train" else "Replacing own") in capsys.readouterr().out


def test_training_into_the_data_folder_leaves_the_dataset_and_its_files(own_scenes):
    (own_scenes / "config.yaml").write_text("mine: 1")
    refused(["train", own_scenes, *SHORT], own_scenes)
    (own_scenes / "config.yaml").unlink()
    (own_scenes / "val.json").unlink()
    command("train", own_scenes, *SHORT, "--output", own_scenes)
    assert list(fsaf.register_dataset(own_scenes)) == ["train"]


def test_a_refused_setting_leaves_no_folder(scenes, run):
    for words in (["train", scenes, *SHORT], ["eval", run, scenes]):
        with pytest.raises(SystemExit, match="BOX_BINS"):
            command(*words, "--output", "new", "MODEL.FSAF.BOX_BINS", 1)
    assert not Path("new").exists()


def test_evaluating_into_a_run_goes_beside_its_results(run, scenes):
    own = shutil.copytree(run, "run")
    before = contents(own)
    scores = fsaf.evaluate(own, scenes, split="train", output=own)
    assert scores == load(Path(own, "eval/results.json")) != load(run / "results.json")
    assert before.items() <= contents(own).items()


def test_a_kill_between_the_ledger_and_the_rename_disowns_nothing(tmp_path):
    with owning(tmp_path, "train") as outputs:
        write_text(tmp_path / "a", "old")
        write_text(tmp_path / "b", "new")
        outputs.record(tmp_path / "a", content=tmp_path / "b")
    with (tmp_path / LEDGER).open("a") as ledger:
        ledger.write('\n["train", "c", "0f')
    assert Outputs(tmp_path, "train").claim(["a", "b", "c"]) == [tmp_path / "a", tmp_path / "b"]


def test_a_finished_run_keeps_two_small_checkpoints_and_resumes(scenes):
    settings = TINY | {"SOLVER.OPTIMIZER": "adamw", "SOLVER.AVERAGE_WEIGHTS": True}
    often = {"SOLVER.CHECKPOINT_PERIOD": 2}
    small, whole = (
        fsaf.train(scenes, config="fsaf_R_50_FPN_1x", settings=settings | often | more)
        for more in ({"SOLVER.KEEP_CHECKPOINTS": -1}, {})
    )
    assert [len(list(x.glob("*.pth"))) for x in (small, whole)] == [2, 4]
    files = [x / "model_final.pth" for x in (small, whole)]
    assert files[0].stat().st_size < 0.7 * files[1].stat().st_size
    for folder in (small, whole):
        fsaf.train(scenes, output=folder, resume=True, settings={"SOLVER.MAX_ITER": 8})
    torch.testing.assert_close(*(torch.load(x)["model"] for x in files), rtol=0, atol=2e-3)
