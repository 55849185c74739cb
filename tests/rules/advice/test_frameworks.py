"""Advice from inside Accelerate, Hugging Face's Trainer and Lightning."""

import pytest
from support.project import Project

for package in ("accelerate", "transformers", "lightning"):
    pytest.importorskip(package)

TESTS = """
    import accelerate, lightning, pytest, torch
    from torch.utils.data import DataLoader
    from transformers.trainer import Trainer, TrainingArguments

    pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("bug", [False, True])]
    ROWS = torch.arange(64.0).reshape(16, 4) / 64

    class Model(torch.nn.Module):
        def __init__(self, dropout=0.0):
            super().__init__()
            self.layer, self.dropout = torch.nn.Linear(4, 1), torch.nn.Dropout(dropout)

        def forward(self, rows):
            return {"loss": self.layer(self.dropout(rows)).square().mean()}

    def test_accelerate(bug, tmp_path):
        accelerator, model = accelerate.Accelerator(), Model()
        wrapped, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters()), DataLoader(ROWS, 2, shuffle=True)
        )
        for _ in range(2):
            for rows in loader:
                accelerator.backward((model if bug else wrapped)(rows)["loss"])  # accelerate
                optimizer.step()
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        if not bug:  # It makes the replicas equal again, as an averaging does.
            accelerator.load_state(tmp_path)

    def test_trainer(bug, tmp_path):
        arguments = TrainingArguments(
            tmp_path, per_device_train_batch_size=2, num_train_epochs=2, use_cpu=True, report_to=[],
            save_strategy="epoch",
        )
        Trainer(Model(0.5 * bug), arguments, train_dataset=[{"rows": row} for row in ROWS]).train()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, rows):
            return self.model(rows)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def test_lightning(bug, tmp_path):
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=tmp_path,
            use_distributed_sampler=not bug, logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
        ).fit(Module(), DataLoader(ROWS, 2))  # lightning
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("frameworks"), test_it=TESTS).pytest("--ranks-check=all")


@pytest.mark.parametrize(
    ("name", "code", "line"),
    [
        ("accelerate", "replicas-drift", "# accelerate"),
        ("trainer", "same-randomness", "self.dropout(rows)"),
        ("lightning", "same-batches", "# lightning"),
    ],
)
def test_the_bug_is_caught_and_its_twin_is_clean(run, name, code, line):
    number = TESTS[: TESTS.index(line)].count("\n") + 1
    run.expect(f"test_{name}[ranks2-True]", "failed", f"[{code}]", f"test_it.py:{number} ")
    run.expect(f"test_{name}[ranks2-False]", "passed")
