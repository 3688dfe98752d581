"""`fsaf check`: a dataset's counts and problems."""

from argparse import Namespace

from ...config import default_device, load_config
from ...console import logger
from ...data import load_dataset
from ...errors import UserError
from ...report import describe, problems_of, write_page
from ..options import output_folder
from ..recipe import DEFAULT_CONFIGS


def run(args: Namespace) -> None:
    dataset = load_dataset(args.data)
    logger.info(describe(dataset))
    keys = load_config(DEFAULT_CONFIGS[default_device()], args.rest).INPUT
    page = output_folder(args.output, "check") / "report.html"
    write_page(dataset, (keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST), page)
    logger.info(f"See {page}.")
    if errors := sum(problem.severity == "error" for problem in problems_of(dataset)):
        raise UserError(f"Mend the errors above ({errors} in all) before training.")
