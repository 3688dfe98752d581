"""One of test_distributed.py's processes: python two_processes.py RANK FOLDER KEY VALUE..."""

import sys

import torch
import torch.distributed as dist

import fsaf
from fsaf.config import load_config
from fsaf.engine.step import Step
from helpers import lively, random_batch, tiny_model

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=rank)

model = lively(tiny_model())
Step(model, [], torch.optim.SGD(model.parameters(), lr=0))(random_batch(rank, (4 * rank,) * 2))
averaged = {name: parameter.grad for name, parameter in model.named_parameters()}

trainer = fsaf.Trainer(load_config("fsaf_R_50_FPN_1x", sys.argv[3:]))
trainer.resume_or_load(resume=False)
trainer.train()
torch.save((averaged, trainer.model.state_dict()), f"{folder}/{rank}.pth")
dist.destroy_process_group()
