"""After three steps the ranks ask each other for ever whether a file has come."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(1, 4):
    dist.barrier()
    print(f"step {step}", flush=True)
    time.sleep(0.2)
while True:
    dist.all_reduce(torch.tensor(float(Path("ready").exists())))
    time.sleep(0.002)
