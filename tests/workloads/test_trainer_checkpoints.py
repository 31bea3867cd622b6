"""transformers' Trainer resumes from the newest checkpoint that is complete, and a user's other choice stands."""

import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def write_checkpoint(name, ranks=2, state="{}"):
    (path := Path(name)).mkdir(parents=True)
    (path / "trainer_state.json").write_text(state)
    for rank in range(ranks):
        zipfile.ZipFile(path / f"rng_state_{rank}.pth", "w").close()
    return str(path.resolve())


def test_only_a_torn_checkpoint_in_the_output_directory_is_replaced(monkeypatch):
    from staffel.train.script.trainer_callback import complete_checkpoint

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert complete_checkpoint(True, "out") is True
    torn_first = write_checkpoint("out/checkpoint-1", state="")
    assert complete_checkpoint(torn_first, "out") is None
    whole = write_checkpoint("out/checkpoint-9")
    lacks_a_rank = write_checkpoint("out/checkpoint-10", ranks=1)
    lacks_its_state = write_checkpoint("out/checkpoint-11", state='{"glo')
    assert {complete_checkpoint(asked, "out") for asked in (True, whole, lacks_a_rank, lacks_its_state)} == {whole}
    weights_only = write_checkpoint("other/checkpoint-12", ranks=0, state="")
    assert complete_checkpoint(weights_only, "out") == weights_only
    assert complete_checkpoint(None, "out") is None
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert complete_checkpoint(True, "out") == whole


def test_a_resized_trainer_keeps_its_batch_and_its_newest_checkpoint(monkeypatch, tmp_path):
    import torch
    from transformers import Trainer, TrainingArguments

    from staffel.train.script.trainer_callback import SupervisionCallback, complete_checkpoint

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def train(batch, accumulation):
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        arguments = TrainingArguments("out", max_steps=2, save_steps=2, use_cpu=True, report_to="none", **sizes)
        trainer = Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 8)
        trainer.add_callback(SupervisionCallback(trainer))
        trainer.train()

    monkeypatch.setenv("STAFFEL_BATCH_FILE", str(tmp_path / "batch"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    train(4, 1)
    train(2, 2)
    with pytest.raises(ValueError, match="global batch is 2, and it was 4"):
        train(2, 1)
    # Four ranks saved step 1, one rank saved step 2, and now the run has grown back.
    write_checkpoint("out/checkpoint-1", ranks=4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert complete_checkpoint(True, "out") == str(Path("out/checkpoint-2").resolve())
