"""A Trainer that notes its batches. As a script it fits on several processes and writes what each saw."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rlfeed.trainers.lightning import EpisodeDataModule


class Noting(lightning.LightningModule):
    def __init__(self, stop_at=None):
        super().__init__()
        self.layer, self.trained, self.validated, self.stop_at = torch.nn.Linear(1, 1), [], [], stop_at

    def training_step(self, batch):
        self.trained.append(batch["obs"].tolist())
        self.trainer.should_stop = len(self.trained) == self.stop_at
        return self.layer(batch["obs"][:, None]).mean()

    def validation_step(self, batch):
        self.validated += batch["obs"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(store, folder, seed=0, resume=None, stop_at=None, batch_size=8, validation=0.2, **options):
    lightning.seed_everything(seed, verbose=False)
    every = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    model, trainer = Noting(stop_at), lightning.Trainer(callbacks=[every], **quiet, **{"max_epochs": 2} | options)
    trainer.fit(model, EpisodeDataModule(store, batch_size, validation=validation), ckpt_path=resume)
    return model


if __name__ == "__main__":
    store, folder, *resume = sys.argv[1:]
    noted = fit(store, folder, resume=resume[0] if resume else None, batch_size=4, devices=2, strategy="ddp")
    Path(folder, f"{noted.global_rank}.json").write_text(json.dumps(noted.trained))
