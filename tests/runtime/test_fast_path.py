"""The check and the ladder, with faults put in on purpose. test_distributed.py has two ranks."""

import signal
from unittest.mock import Mock

import pytest
import torch

from fsaf.modeling.fast_prediction import CALLS_BEFORE_CHECK
from fsaf.runtime import EAGER, FastPath, Route, Work, routes, trial
from fsaf.training.step import Gradients, Step
from graphs import FailingTape, StaleTape, Tape, broken_compiler, imitate_graphs
from helpers import assert_same_detections, lively, random_batch, tiny_model

COMPILED, GRAPHS, BOTH = Route(compiled=True), Route(graphs=True), Route(True, True)
PIXELS = torch.arange(24.0).view(2, 1, 3, 4)


class Doubling(Work):
    model, device, dtype = torch.nn.Identity(), torch.device("cpu"), torch.float32

    def compute(self, x):
        return 2 * x

    def evidence(self, call):
        return {"result": {"doubled": call().clone()}}


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def with_compiler(monkeypatch, compiled):
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(routes, "compile_for_any_size", lambda _: compiled)


@pytest.mark.parametrize(
    ("graph", "mode", "route", "reason"),
    [
        (Tape, "always", GRAPHS, "Python.h"),
        (FailingTape, "never", EAGER, "not permitted"),
        (StaleTape, "never", EAGER, "differ by"),
    ],
)
def test_prediction_drops_what_fails_and_detects_as_eager_code(
    monkeypatch, caplog, graph, mode, route, reason
):
    imitate_graphs(monkeypatch, graph)
    monkeypatch.setattr(torch, "compile", broken_compiler)
    fast = lively(tiny_model({"MODEL.FSAF.COMPILE": mode})).eval()
    plain = lively(tiny_model({"MODEL.FSAF.CUDA_GRAPHS": False})).eval()
    for seed in range(CALLS_BEFORE_CHECK + 2):
        batch = random_batch(seed, sizes=((64, 64),) * 2)[:1]
        assert_same_detections(fast(batch)[0]["instances"], plain(batch)[0]["instances"])
    (line,) = warnings_in(caplog)
    assert line.startswith(f"Using {route} for prediction") and reason in line
    assert (fast.fast_prediction.path.route, plain.fast_prediction.path) == (route, None)


def test_a_wrong_gradient_is_found_although_the_losses_are_right(monkeypatch, caplog):
    model = lively(tiny_model())
    bias = model.fsaf_head.cls_logits.bias

    def compiled(*arguments):
        losses = model.compute_losses(*arguments)
        return losses | {"loss_cls": losses["loss_cls"] + (bias - bias.detach()).sum()}

    with_compiler(monkeypatch, compiled)
    Step(model, [], torch.optim.SGD(model.parameters(), 0), route=COMPILED)(random_batch(0))
    (line,) = warnings_in(caplog)
    assert "the gradient (fsaf_head.cls_logits.bias) and eager code's differ" in line


@pytest.mark.parametrize(
    ("compiled", "route"),
    [
        (lambda x: 2.04 * x, COMPILED),
        (lambda x: 2.08 * x, EAGER),
        (lambda x: x * torch.nan, EAGER),
        (lambda x: (4 if torch.equal(x, PIXELS) else 2) * x, COMPILED),  # as in a near tie
    ],
)
def test_compiled_code_may_differ_by_rounding_or_on_one_image(monkeypatch, compiled, route):
    with_compiler(monkeypatch, compiled)
    path = FastPath(Doubling(), COMPILED, "doubling")
    path([(PIXELS,)])
    assert path.route == route


@pytest.mark.parametrize(("graph", "route"), [(Tape, GRAPHS), (FailingTape, EAGER)])
def test_after_a_late_failure_the_work_is_undone_and_the_next_route_is_checked(
    monkeypatch, graph, route
):
    with_compiler(monkeypatch, lambda x: 2 * x.view(PIXELS.shape))
    path, undo = FastPath(Doubling(), BOTH, "doubling"), Mock()
    path([(PIXELS,)], undo)
    assert path.route == BOTH
    imitate_graphs(monkeypatch, graph)
    results = path([(PIXELS,), (PIXELS[:1],)], undo)
    torch.testing.assert_close(results, [2 * PIXELS, 2 * PIXELS[:1]])
    assert (path.route, undo.call_count) == (route, 1)


def test_a_success_is_remembered_for_that_network_and_a_failure_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    outcomes = Mock(side_effect=[trial.FailedTrial, False, True, True, True, True])
    monkeypatch.setattr(trial, "run_trial", outcomes)

    def trials(settings=None, dtype=torch.float32, seed=0):
        before = outcomes.call_count
        trial.try_in_child(Gradients(tiny_model(settings, seed=seed), dtype), GRAPHS, ())
        return outcomes.call_count - before

    with pytest.raises(trial.FailedTrial):
        trials()
    assert [trials(), trials(), trials(seed=1)] == [1, 1, 0]  # The first had no room to run.
    assert trials(dtype=torch.bfloat16) == trials({"MODEL.FSAF.SELECTION": "heuristic"}) == 1
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert trials() == 1


@pytest.mark.slow
def test_a_model_passes_a_trial_in_a_real_child():
    model = tiny_model()
    work, arguments = Gradients(model, torch.float32), model.training_batch(random_batch(0))
    assert trial.run_trial(work, EAGER, arguments)


def test_a_crash_in_the_trial_costs_only_the_route(caplog):
    class Crashing(Doubling):
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGSEGV,)

    path = FastPath(Crashing(), COMPILED, "doubling")
    torch.testing.assert_close(path([(PIXELS,)]), [2 * PIXELS])
    assert warnings_in(caplog) == [
        "Using eager code for doubling, not compiled code: its trial crashed with SIGSEGV"
    ]


def test_a_trial_that_takes_too_long_is_ended():
    with pytest.raises(trial.UnfinishedTrial):
        trial.run_trial(Doubling(), EAGER, (), seconds=0.05)
