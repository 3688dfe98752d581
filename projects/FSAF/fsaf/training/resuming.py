"""The trainer's part of a checkpoint, and whether a run can go on from it."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config import differences, parse_config, setting
from ..console import logger
from ..data.loader import TrainingBatches
from ..errors import UserError, some_of
from .state import process_state, restore_process_state

# With another value of these, the saved step count or optimizer state would mean something else.
KEYS_THAT_STAY = ("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER")
_BOOKKEEPING = ("SEED", "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "SOLVER.REFERENCE")


def state_of(trainer: Any) -> dict[str, Any]:
    iteration = min(trainer.iter, trainer.max_iter - 1)  # After the last step, `iter` is past it.
    states = list(trainer.process_states)  # A user's hook may save at any step.
    states[comm.get_rank() % len(states)] = process_state(trainer.model)
    return {
        "iteration": iteration,
        # where Detectron2's main branch has it
        "_trainer": {"iteration": iteration, "optimizer": trainer.optimizer.state_dict()},
        "seed": trainer.cfg.SEED,
        "processes": states,
    }


def restore(trainer: Any, state: dict[str, Any]) -> None:
    # Momentum comes from the checkpoint; rates and the other settings from the config.
    optimizer, scheduler = trainer.optimizer, trainer.scheduler
    momentum = state["_trainer"]["optimizer"]["state"]
    optimizer.load_state_dict(optimizer.state_dict() | {"state": momentum})
    scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, scheduler.get_lr(), strict=True):
        group["lr"] = rate

    states = trainer.process_states = state["processes"]
    restore_process_state(trainer.model, states[comm.get_rank() % len(states)])
    trainer.cfg.SEED = state["seed"]
    batches = getattr(trainer.data_loader, "batch_sampler", None)
    if isinstance(batches, TrainingBatches):
        batches.seed, batches.start = state["seed"], state["iteration"] + 1


def check(cfg: CfgNode, file: Path, content: dict[str, Any]) -> None:
    """Refuse a checkpoint that does not fit `cfg`, and say which settings change."""

    def refuse(problem: str) -> UserError:
        return UserError(
            f"Cannot resume the run in {cfg.OUTPUT_DIR}: {problem}. To start from its weights, "
            f"set MODEL.WEIGHTS to {file} and train into a new folder."
        )

    if "processes" not in content.get("trainer", {}):
        raise refuse(f"{file.name} does not hold this trainer's state")
    if content["class_names"] != list(cfg.MODEL.FSAF.CLASS_NAMES):
        raise refuse(f"it has other classes than the data: {some_of(content['class_names'])}")
    earlier = parse_config(content["config"], file)
    for key in KEYS_THAT_STAY:
        if setting(earlier, key) != setting(cfg, key):
            raise refuse(f"its {key} is {setting(earlier, key)}, not {setting(cfg, key)}")
    if (done := content["trainer"]["iteration"] + 1) > cfg.SOLVER.MAX_ITER:
        raise refuse(f"it has done {done} steps, more than SOLVER.MAX_ITER")
    changed = [key for key in differences(earlier, cfg) if not key.startswith(_BOOKKEEPING)]
    if changed:
        logger.info(f"It goes on with {', '.join(f'{k} {setting(cfg, k)}' for k in changed)}.")


def check_agreement(cfg: CfgNode, start: int) -> None:
    if len(set(comm.all_gather((start, cfg.SOLVER.MAX_ITER)))) > 1:
        raise UserError(
            f"The machines disagree on where the run starts or ends. Give each the same data and "
            f"settings and, to resume, the same {cfg.OUTPUT_DIR}."
        )
