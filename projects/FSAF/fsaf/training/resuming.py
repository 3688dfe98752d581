"""The trainer's part of a checkpoint, and whether a run can go on from it."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from ..checkpoint import Checkpoint
from ..config import OF_ONE_RUN, differences, setting, variant
from ..console import logger
from ..errors import UserError, some_of
from ..runtime import own_generators
from .state import process_state

# With another value of these, the saved step count or optimizer state would mean something else.
KEYS_THAT_STAY = ("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER")
_BOOKKEEPING = ("SEED", "SOLVER.REFERENCE", *(x for x in OF_ONE_RUN if x != "DATASETS."))


def parameter_names(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[str]:
    """In the order in which the optimizer numbers its state."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    every = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [names.get(parameter, f"#{n}") for n, parameter in enumerate(every)]


def optimizer_state(trainer: Any, small: bool) -> dict[str, Any]:
    """Where Detectron2's main branch has it. `small` rounds the momentum to bfloat16."""
    state = trainer.optimizer.state_dict()
    if small:
        state["state"] = {
            number: {
                key: x.bfloat16() if torch.is_tensor(x) and x.dim() else x for key, x in own.items()
            }
            for number, own in state["state"].items()
        }
    return {"optimizer": state, "names": parameter_names(trainer.optimizer, trainer.model)}


def restore_optimizer(trainer: Any, saved: dict[str, Any], done: int) -> None:
    """Momentum comes from the checkpoint, by name; learning rates come from the config."""
    optimizer, scheduler = trainer.optimizer, trainer.scheduler
    by_name = {saved["names"][number]: x for number, x in saved["optimizer"]["state"].items()}
    names = parameter_names(optimizer, trainer.model)
    state = {number: by_name[name] for number, name in enumerate(names) if name in by_name}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
    set_schedule_position(trainer, done)


def set_schedule_position(trainer: Any, step: float) -> None:
    trainer.scheduler.last_epoch = step
    for group, rate in zip(trainer.optimizer.param_groups, trainer.scheduler.get_lr(), strict=True):
        group["lr"] = rate


def all_process_states(trainer: Any) -> list[dict[str, Any]]:
    """A user's hook may save at any step, when the other processes' states are older."""
    states = list(trainer.process_states)
    states[comm.get_rank() % len(states)] = process_state(trainer.model)
    return states


def in_todays_format(trainer: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """The trainer's state. Format 1 knew parameters by their places under the run's own config."""
    state = checkpoint.content["trainer"]
    if checkpoint.content["format_version"] > 1:
        return state
    cfg = variant(checkpoint.config, {"MODEL.DEVICE": "cpu"})
    with own_generators(torch.device("cpu")):
        model = trainer.build_model(cfg)
    names = parameter_names(trainer.build_optimizer(cfg, model), model)
    hooks = dict(state.get("hooks", {}))
    if average := hooks.get("WeightAverage"):
        trained = [name for name, x in model.named_parameters() if x.requires_grad]
        others = dict(zip(trained, average["others"], strict=True))
        hooks["WeightAverage"] = average | {"others": others}
    return state | {"_trainer": state["_trainer"] | {"names": names}, "hooks": hooks}


def check(cfg: CfgNode, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that does not fit `cfg`, and say which settings change."""
    file, content = checkpoint.file, checkpoint.content

    def refuse(problem: str) -> UserError:
        return UserError(
            f"Cannot resume the run in {cfg.OUTPUT_DIR}: {problem}. To start from its weights, "
            f"set MODEL.WEIGHTS to {file} and train into a new folder."
        )

    if "processes" not in content.get("trainer", {}):
        raise refuse(f"{file.name} does not hold this trainer's state")
    if content["class_names"] != list(cfg.MODEL.FSAF.CLASS_NAMES):
        raise refuse(f"it has other classes than the data: {some_of(content['class_names'])}")
    earlier = checkpoint.config
    for key in KEYS_THAT_STAY:
        if setting(earlier, key) != setting(cfg, key):
            raise refuse(f"its {key} is {setting(earlier, key)}, not {setting(cfg, key)}")
    if (done := content["trainer"]["iteration"] + 1) > cfg.SOLVER.MAX_ITER:
        raise refuse(f"it has done {done} steps, more than SOLVER.MAX_ITER")
    changed = [key for key in differences(earlier, cfg) if not key.startswith(_BOOKKEEPING)]
    listed = ", ".join(f"{key} {setting(cfg, key)}" for key in changed)
    logger.info(
        f"Resuming from {file}, after step {done}, with the run's own config"
        + (f" but for {listed}." if changed else ".")
    )


def check_agreement(cfg: CfgNode, start: int) -> None:
    if len(set(comm.all_gather((start, cfg.SOLVER.MAX_ITER)))) > 1:
        raise UserError(
            f"The machines disagree on where the run starts or ends. Give each the same data and "
            f"settings and, to resume, the same {cfg.OUTPUT_DIR}."
        )
