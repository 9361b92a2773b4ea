from pathlib import Path

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset, random_split


class RingsDataModule(LightningDataModule):
    """Points on three rings. `prepare_data` writes them once, as a download would."""

    def __init__(self, data_dir, split, batch_size, num_workers=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.file = Path(data_dir, "rings.pt")
        self.parts = None

    def prepare_data(self):
        if self.file.exists():
            return
        generator = torch.Generator().manual_seed(7)
        rings = torch.arange(sum(self.hparams.split)) % 3
        directions = torch.nn.functional.normalize(torch.randn(len(rings), 2, generator=generator))
        radii = 1 + rings + 0.1 * torch.randn(len(rings), generator=generator)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        torch.save((directions * radii[:, None], rings), self.file)

    def setup(self, stage=None):
        assert self.hparams.batch_size % self.trainer.world_size == 0
        if self.parts is None:
            points = TensorDataset(*torch.load(self.file))
            self.parts = random_split(points, self.hparams.split, torch.Generator().manual_seed(1))

    def loader(self, index, shuffle=False):
        options = self.hparams
        return DataLoader(
            self.parts[index], options.batch_size, shuffle, num_workers=options.num_workers
        )

    def train_dataloader(self):
        return self.loader(0, shuffle=True)

    def val_dataloader(self):
        return self.loader(1)

    def test_dataloader(self):
        return self.loader(2)
