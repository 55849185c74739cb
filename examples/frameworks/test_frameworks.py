"""Accelerate, Hugging Face's Trainer, Lightning and torchmetrics, in forked ranks, with no set-up."""

import os

import pytest
import torch
import torch.distributed as dist

pandas = pytest.importorskip("pandas")
accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")
Trainer = pytest.importorskip("transformers.trainer").Trainer

pytestmark = pytest.mark.ranks(2)

# Work at module level is fine, though this starts OpenMP's threads.
FRAME = pandas.DataFrame(torch.rand(512, 512).softmax(1)[:8, :4].numpy())
ROWS = torch.tensor(FRAME.to_numpy())
IMPORTED_BY = os.getpid()


@pytest.fixture(autouse=True)
def forked():
    assert os.getpid() != IMPORTED_BY, "this rank imported the module itself, so it was spawned"


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_trained_together(model, seen):
    """Both ranks took part: they saw different halves of the data, and ended with the same weights."""
    assert len(seen) == 4
    assert sorted(value for half in gathered(seen) for value in half) == sorted(ROWS[:, 0].tolist())
    first, second = gathered(model.layer.weight.tolist())
    assert first == second


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.seen = []

    def forward(self, rows):
        self.seen += rows[:, 0].tolist()
        return {"loss": self.layer(rows).square().mean()}


def test_accelerate(world):
    accelerator = accelerate.Accelerator()
    assert (accelerator.process_index, accelerator.num_processes) == (world.rank, 2)
    model = Model()
    wrapped, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(ROWS, batch_size=2)
    )
    for rows in loader:
        accelerator.backward(wrapped(rows)["loss"])
        optimizer.step()
    assert_trained_together(model, model.seen)


def test_hugging_face_trainer(world, tmp_path):
    from transformers import TrainingArguments

    model = Model()
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    assert (arguments.process_index, arguments.world_size) == (world.rank, 2)
    Trainer(model, arguments, train_dataset=[{"rows": row} for row in ROWS]).train()
    assert_trained_together(model, model.seen)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, rows):
        return self.model(rows)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightning(world, tmp_path):
    assert lightning.pytorch.utilities.rank_zero_only(lambda: True)() == (True if world.rank == 0 else None)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True, default_root_dir=tmp_path
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, batch_size=2))
    assert (trainer.global_rank, trainer.world_size) == (world.rank, 2)
    assert_trained_together(module.model, module.model.seen)


def test_torchmetrics(world):
    assert torchmetrics.utilities.prints.rank_zero_only(lambda: True)() == (True if world.rank == 0 else None)
    mean = torchmetrics.MeanMetric()
    mean.update(torch.tensor([1.0, 2.0] if world.rank == 0 else [6.0]))
    assert mean.compute() == 3
