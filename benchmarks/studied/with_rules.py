"""train_net.py, after the file in $FSAF_RULES has registered its selection rules."""

import os
import runpy
from pathlib import Path

runpy.run_path(os.environ["FSAF_RULES"])  # up here, so that each GPU's process runs it too

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "train_net.py"))["main"]()
