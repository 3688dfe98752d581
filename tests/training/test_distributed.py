import json
import os
import re
import signal
import socket
from functools import partial

import pytest
import torch
import torch.distributed as dist

from distributed_jobs import STEPS, fail_as_nccl_does, save_gradients, train_with_faults
from fsaf import UserError
from fsaf.cli import main
from fsaf.training import Cluster
from helpers import TINY, as_list, edit_json, gradients, lively, tiny_model
from processes import Job, assert_same_weights, saved_steps

SETTINGS = TINY | {
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
    "DATALOADER.NUM_WORKERS": 1,
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.IMS_PER_PASS": 1,
    "SOLVER.MAX_ITER": 40,
    "SOLVER.CHECKPOINT_PERIOD": 4,
    "TEST.EVAL_PERIOD": 15,
}


def assert_gradients_are_the_mean(folder, device, processes):
    own, averaged = [], []
    for rank in range(processes):
        batch, found = torch.load(folder / f"{rank}.pth", device, weights_only=False)
        model = lively(tiny_model({"MODEL.DEVICE": device}))
        for _ in range(STEPS):  # The running count of positives changes with each.
            passes = [gradients(model, model(part)) for part in (batch[:2], batch[2:])]
        own += passes
        averaged.append(found)
    mean = {name: sum(part[name] for part in own) / len(own) for name in own[0]}
    torch.testing.assert_close(averaged[0], mean, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(averaged[0], averaged[-1], rtol=0, atol=0)


def test_the_gradient_is_the_mean_of_the_processes_own(tmp_path):
    Cluster(2).run(partial(save_gradients, "cpu", tmp_path), "cpu")
    assert_gradients_are_the_mean(tmp_path, "cpu", 2)


def test_the_captured_step_in_a_group_of_one(device, tmp_path):
    backend = {"cuda": "nccl", "cpu": "gloo"}[device]
    dist.init_process_group(backend, (tmp_path / "meet").as_uri(), world_size=1, rank=0)
    try:
        save_gradients(device, tmp_path)
    finally:
        dist.destroy_process_group()
    assert_gradients_are_the_mean(tmp_path, device, 1)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second GPU")
def test_the_captured_step_on_all_gpus(tmp_path):
    count = torch.cuda.device_count()
    Cluster(count).run(partial(save_gradients, "cuda", tmp_path), "cuda")
    assert_gradients_are_the_mean(tmp_path, "cuda", count)


def test_a_fault_on_one_rank_is_dropped_by_both_and_the_weights_are_eager_codes(
    on_scenes, tmp_path
):
    settings = on_scenes | {"DATASETS.TEST": (), "MODEL.RESNETS.NORM": "BN"}
    settings |= {"SOLVER.MAX_ITER": 4, "INPUT.MIN_SIZE_TRAIN": (96,)}
    Cluster(2).run(partial(train_with_faults, settings, tmp_path), "cpu")
    expected = {
        "compiler": ("CUDA graphs", "RuntimeError: Python.h: No such file or directory$"),
        "capture": ("eager code", "RuntimeError: operation not permitted when stream is capturing"),
        "replay": ("eager code", r"the \w+ \(\S+\) and eager code's differ by \d+%"),
    }
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pth")
        assert results["eager"][:2] == ("eager code", [])
        for fault, (wanted, reason) in expected.items():
            route, (line,), weights = results[fault]
            assert route == wanted
            assert re.match(f"Using {wanted} for training, not .*: on rank 1, {reason}", line)
            torch.testing.assert_close(weights, results["eager"][2], rtol=0, atol=0)


@pytest.mark.slow
def test_nccls_own_words_reach_the_user():
    with pytest.raises(UserError, match=r"NCCL failed.*\n.*system error. Cuda failure 802"):
        Cluster(2).run(fail_as_nccl_does, "cpu")


def job(data, folder, settings, *options, log="log"):
    words = ["train", data, "--config", "fsaf_R_50_FPN_1x", "--output", folder, "--resume"]
    options = options or ("--num-gpus", 2)
    return Job([*words, *options, *as_list(SETTINGS | settings)], folder.with_suffix(f".{log}"))


def machine(data, folder, settings, rank, port):
    options = ["--num-machines", 2, "--machine-rank", rank, "--dist-url", f"tcp://127.0.0.1:{port}"]
    return job(data, folder, settings, *options, log=f"log{rank}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_two_processes_survive_a_signal_and_a_death_and_end_as_two_machines(scenes, tmp_path):
    unbroken, folder, port = tmp_path / "unbroken", tmp_path / "run", free_port()
    with (
        machine(scenes, unbroken, {}, 0, port) as first,
        machine(scenes, unbroken, {}, 1, port) as second,
    ):
        assert (first.wait(), second.wait(), second.output().count("Validation")) == (0, 0, 0)
        assert "Gloo" not in first.output()

    with job(scenes, folder, {}) as running:
        running.wait_until(lambda: saved_steps(folder) >= 4)
        running.signal_all(signal.SIGINT)
        assert running.wait(30) == 130
        assert running.output().count(f"It has saved {saved_steps(folder)} steps") == 1
    with job(scenes, folder, {}) as running:
        running.wait_until(lambda: saved_steps(folder) >= 20)
        ranks = sorted(pid for pid, line in running.members().items() if "spawn_main" in line)
        os.kill(ranks[1], signal.SIGKILL)
        assert (running.wait(30), running.leftovers()) == (1, {})
        assert running.output().endswith("with --resume.\n")
        assert "error: A process was killed by SIGKILL" in running.output()
        assert "Traceback" not in running.output()
    with job(scenes, folder, {}) as running:
        assert running.wait() == 0, running.output()
    assert_same_weights(folder, unbroken)

    main(
        ["eval", str(folder / "model_final.pth"), str(scenes), "--output", str(tmp_path / "alone")]
    )
    together, alone = (
        json.loads((tmp_path / name / "inference/coco_instances_results.json").read_text())
        for name in ("run", "alone")
    )
    assert [x["score"] for x in together] == pytest.approx([x["score"] for x in alone], rel=1e-4)
    assert len(alone) == 600


@pytest.mark.slow
def test_two_processes_stop_early_on_one_validation_image(own_scenes, tmp_path):
    def keep_one(content):
        content["images"] = content["images"][:1]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] == 1]

    edit_json(own_scenes / "val.json", own_scenes / "val.json", keep_one)
    settings = {"SOLVER.BASE_LR": 0, "MODEL.RESNETS.NORM": "FrozenBN"}
    settings |= {"SOLVER.PATIENCE": 2, "TEST.EVAL_PERIOD": 3}
    with job(own_scenes, tmp_path / "run", settings) as running:
        assert running.wait() == 0, running.output()
        assert "Stopping early after step 9" in running.output()
    assert torch.load(tmp_path / "run/model_final.pth")["iteration"] == 8


def test_a_machine_whose_partner_dies_exits_with_an_error(scenes, tmp_path):
    folder, port, long = tmp_path / "run", free_port(), {"SOLVER.MAX_ITER": 10**5}
    with (
        machine(scenes, folder, long, 0, port) as first,
        machine(scenes, folder, long, 1, port) as second,
    ):
        second.wait_until(lambda: saved_steps(folder) >= 4)
        first.signal_all(signal.SIGKILL)
        assert second.wait(30) == 1
        assert re.search("error: The processes lost contact.*\n.*by peer", second.output())
