"""Lightning as Hydra runs it: a new folder for each launch, and a config object among the hyperparameters."""

import sys
import time
from pathlib import Path

import lightning
import story
import torch


class Config(dict):
    pass


class Module(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.network = story.network()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def training_step(self, batch, _):
        if self.global_step == 9 and "hangs" in sys.argv and not Path("hung").exists():
            Path("hung").touch()
            time.sleep(3600)
        return self.network(batch).pow(2).mean()

    def on_train_start(self):
        print("BEGAN", self.global_step)


saver = lightning.pytorch.callbacks.ModelCheckpoint(f"out/{time.strftime('%Y-%m-%d_%H-%M-%S')}/checkpoints")
trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], logger=False, enable_progress_bar=False)
trainer.fit(Module(Config(lr=0.01)), torch.utils.data.DataLoader(torch.rand(8, 8), batch_size=2))
