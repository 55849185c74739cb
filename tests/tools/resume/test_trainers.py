"""Trainers that others wrote, unchanged."""

import pytest
import torch
from torch import nn

import everyrank

lightning = pytest.importorskip("lightning")
Trainer = pytest.importorskip("transformers.trainer").Trainer
TrainingArguments = pytest.importorskip("transformers").TrainingArguments

ROWS = torch.arange(64.0).view(16, 4).sin()


class Model(lightning.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout), nn.Linear(16, 1))

    def forward(self, rows):
        return {"loss": self.layers(rows).square().mean()}

    def training_step(self, rows):
        return self(rows)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def hugging_face(world, folder):
    torch.manual_seed(0)
    args = TrainingArguments(
        folder, max_steps=6, save_steps=3, per_device_train_batch_size=2, use_cpu=True, report_to=[]
    )
    trainer = Trainer(Model(0.2), args, train_dataset=[{"rows": row} for row in ROWS])
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def fit(world, folder, dropout, every, steps=8):
    torch.manual_seed(0)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True, every_n_train_steps=every)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=[saving], logger=False, enable_progress_bar=False
    )
    model, last = Model(dropout), folder / "last.ckpt"
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 4), ckpt_path=last if last.exists() else None)
    return model.layers[0].weight.tolist()


def test_hugging_face_restores_everything(capsys):
    everyrank.assert_resumes(hugging_face, 2, ignore="advice")
    assert "from step 3 agrees with the unbroken run bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dropout", "every", "lost"), [(0, 4, None), (0.2, 4, "a random generator"), (0, 3, "the data")]
)
def test_the_verdict_on_lightning_is_that_of_plain_runs(tmp_path, dropout, every, lost):
    def weights(name, steps):
        return everyrank.run(fit, 1, args=(tmp_path / name, dropout, every, steps))

    weights("broken", every)
    assert (weights("broken", 8) == weights("whole", 8)) == (lost is None)
    if lost is None:
        everyrank.assert_resumes(fit, 1, args=(dropout, every))
    else:
        with pytest.raises(AssertionError, match=f"differs from the unbroken run in {lost}"):
            everyrank.assert_resumes(fit, 1, args=(dropout, every))
