"""`fsaf.check`: a dataset's counts and problems."""

from pathlib import Path

from ..config import load_config
from ..console import logger, speaking
from ..data import load_dataset
from ..errors import UserError
from ..outputs import owning
from ..planning import Request, planned_input
from ..report import REPORT_FILE, describe, problems_of, write_page
from .options import Settings, output_folder, with_options
from .train import DEFAULT_CONFIG


@speaking()
def check(
    data: str | Path, *, output: str | Path | None = None, settings: Settings | None = None
) -> Path:
    """Print a dataset's counts and problems, and return the path of its report.

    Raises `UserError` if the dataset cannot be trained on as it is.
    """
    settings = with_options(settings, output=output)
    request = Request(load_config(DEFAULT_CONFIG), settings)
    folder = output_folder(settings.get("OUTPUT_DIR"), "check")
    with owning(folder, "check", [REPORT_FILE]):
        dataset = load_dataset(data)
        logger.info(describe(dataset))
        write_page(dataset, planned_input(request, dataset), folder / REPORT_FILE)
    logger.info(f"See {folder / REPORT_FILE}.")
    if errors := sum(problem.severity == "error" for problem in problems_of(dataset)):
        raise UserError(f"Mend the errors above ({errors} in all) before training.")
    return folder / REPORT_FILE
