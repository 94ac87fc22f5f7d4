import os
import subprocess
import sys
from pathlib import Path

import pytest

from supervise.checkpoints.listing import list_checkpoints
from tests.checkpoints.saves import chosen, cut, states

JOB = Path(__file__).parents[1] / "jobs" / "frameworks" / "real_saves.py"

pytestmark = pytest.mark.e2e


def test_what_the_frameworks_really_write(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, JOB], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {
        one.path: (one.contents.format, one.contents.step, one.state)
        for one in list_checkpoints(str(tmp_path), None)
        if one.state != "unrelated"
    }
    assert found == {
        **{f"trainer/checkpoint-{step}": ("trainer", step, "complete") for step in (1, 2)},
        **{f"peft/checkpoint-{step}": ("trainer", step, "complete") for step in (1, 2)},
        **{f"model-only/checkpoint-{step}": ("trainer", step, "weights-only") for step in (1, 2)},
        "sharded/checkpoint-7": ("pretrained", 7, "weights-only"),
        "lightning/epoch=0-step=3.ckpt": ("lightning", 3, "complete"),
        "lightning/epoch=1-step=6.ckpt": ("lightning", 6, "complete"),
        "lightning-weights/epoch=0-step=3.ckpt": ("lightning", 3, "weights-only"),
        "lightning-weights/epoch=1-step=6.ckpt": ("lightning", 6, "weights-only"),
        **{f"dcp/step-{step}": ("dcp", step, "complete") for step in (3, 6)},
        "plain/step-0.safetensors": ("safetensors", 0, "complete"),
        "plain/a.pt": ("torch.save", 1, "complete"),
        "plain/b.pt": ("torch.save", 2, "complete"),
        "plain/c.pth.tar": ("torch.save", 3, "complete"),
        "plain/step-4.pt": ("torch.save", 4, "torn"),
        "plain/step-5.pt": ("torch.save", 5, "complete"),
    }

    (tmp_path / "peft/checkpoint-2/adapter_model.safetensors").unlink()
    os.utime(cut(tmp_path / "dcp/step-6/__0_3.distcp"), (0, 0))
    next(tmp_path.glob("sharded/*/model-00002-*")).unlink()
    assert (chosen(tmp_path / "peft"), chosen(tmp_path / "dcp")) == ("checkpoint-1", "step-3")
    old_format = tmp_path / "plain/step-5.pt"
    os.truncate(old_format, old_format.stat().st_size - 1)
    assert chosen(tmp_path / "plain") == "c.pth.tar"
    assert states(tmp_path / "sharded") == {"checkpoint-7": "torn"}
