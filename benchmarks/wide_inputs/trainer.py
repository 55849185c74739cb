"""trainer.py [FOLDER [STEPS]]: GPT-2 under Hugging Face's Trainer, which resumes from FOLDER."""

import glob
import sys

import torch
import transformers as hf


class Stop(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= sys.argv[2:] == [str(state.global_step)]


hf.set_seed(0)
plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=512, n_embd=128, n_layer=3, n_head=4, **plain))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (64, 64))]
folder, saving = (sys.argv[1], "steps") if sys.argv[1:] else ("out", "no")
arguments = hf.TrainingArguments(
    folder, max_steps=8, save_strategy=saving, save_steps=2, use_cpu=True, report_to=[]
)
arguments.per_device_train_batch_size = 8 // arguments.world_size
trainer = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Stop()])
trainer.train(resume_from_checkpoint=bool(glob.glob(f"{folder}/checkpoint-*")))
