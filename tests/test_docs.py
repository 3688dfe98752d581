"""The manual's links lead somewhere, its commands parse and its programs run."""

import re
import shlex
import subprocess
import sys

import pytest
from detectron2.config import get_cfg

import fsaf
from fsaf.cli import build_parser
from fsaf.config import default_config, flatten
from helpers import ROOT, TINY, as_list, logged

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs/reference.md"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_links():
    pattern = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text())]
    assert len(links) > 30
    for page, name, anchor in links:
        file = page.parent / (name or page.name)
        assert file.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_commands_parse_and_keys_exist():
    text = "".join(page.read_text() for page in PAGES)
    commands = re.findall(r"^    (?:\./run )?fsaf (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        words = shlex.split(re.sub(r"[][]", "", re.sub(r"\b(N|T|PIXELS)\b", "1", command)), True)
        _, rest = build_parser().parse_known_args(words)
        assert not [word for word in rest if word.startswith("--")]
    known = dict(flatten(default_config()))
    for key in re.findall(r"\b(?:MODEL|SOLVER|INPUT|TEST|DATALOADER)(?:\.[A-Z_\d]+)+", text):
        assert any(f"{name}.".startswith(f"{key}.") for name in known), key


def test_the_reference_lists_every_command_option_public_name_and_key():
    words = set(re.findall(r"[\w.-]+", " ".join(re.findall("`([^`]*)`", REFERENCE.read_text()))))
    commands = build_parser()._subparsers._group_actions[0].choices
    options = {x for sub in commands.values() for a in sub._actions for x in a.option_strings}
    keys = dict(flatten(default_config())).keys() - dict(flatten(get_cfg())).keys()
    sections = ("SOLVER.REFERENCE", "FSAF_TRAINER", "INPUT.COLOR_JITTER")
    keys = {next((x for x in sections if key.startswith(x)), key) for key in keys}
    names = {f"fsaf.{name}" for name in fsaf.__all__}
    assert {*commands, *options, *keys, *names} - words == {"-h"}
    assert {x for x in words if x.startswith("--")} - options == {"--version"}


@pytest.mark.parametrize("page", ["prediction.md", "extending.md"])
def test_programs_run(page, run, scenes, tmp_path):
    (tmp_path / "runs/demo").mkdir(parents=True)
    for file in run.iterdir():
        (tmp_path / "runs/demo" / file.name).symlink_to(file)
    (tmp_path / "runs/demo/scenes").symlink_to(scenes)
    programs = blocks(page, "python")
    assert len(programs) == 2
    subprocess.run([sys.executable, "-c", "\n".join(programs)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("trainer", ["fsaf.Trainer", "DefaultTrainer"])
def test_a_retinanet_script_becomes_fsaf(trainer, scenes, tmp_path):
    (diff,) = blocks("training.md", "diff")
    program = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    settings = TINY | {"OUTPUT_DIR": str(tmp_path), "SOLVER.BASE_LR": 1e-5}
    settings |= {"DATASETS.TRAIN": (fsaf.register_dataset(scenes)["train"],), "DATASETS.TEST": ()}
    program = re.sub(r"\.\.\..*", f"cfg.merge_from_list({as_list(settings)})", program)
    imports = "from detectron2 import model_zoo\nfrom detectron2.config import get_cfg\n"
    imports += "from detectron2.engine import DefaultTrainer\n"
    exec(imports + program.replace("fsaf.Trainer", trainer), {})
    assert {"loss_cls", "loss_af_cls"} <= {key for row in logged(tmp_path) for key in row}
