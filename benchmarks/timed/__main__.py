"""python -m timed MODULE TASK CONTENDER WORKLOAD_JSON RESULT_FILE"""

import importlib
import json
import resource
import sys
from pathlib import Path

import torch

from .common import Workload

module, task, contender, fields, result = sys.argv[1:]
workload = Workload(**json.loads(fields))
samples = getattr(importlib.import_module(f"timed.{module}"), task)(contender, workload)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
if workload.device == "cuda" and torch.cuda.is_initialized():
    peak = torch.cuda.max_memory_reserved()
Path(result).write_text(json.dumps({"samples": samples, "peak": peak}))
