"""Saves over its one checkpoint, in the folder given. With "dies" it is killed in the middle of its second save."""

import os
import signal
import sys
from pathlib import Path

import torch


class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


path = Path(sys.argv[1], "ckpt.pt")
path.parent.mkdir(exist_ok=True)
done = torch.load(os.environ["SUPERVISE_CHECKPOINT"])["step"] if "SUPERVISE_CHECKPOINT" in os.environ else 0
print("began with", done)
for step in range(done + 10, 31, 10):
    dies = "dies" in sys.argv and step == 20 and not done
    state = {"model": {"a.weight": torch.ones(9)}, "optimizer": {"param_groups": []}, "step": step}
    torch.save(state | {"last": Fatal() if dies else None}, path)
