"""A small model for the tests of Hugging Face's Trainer. As a script, it is one of two ranks."""

import json
import os
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

ROWS = torch.randint(16, (32, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


def gpt():
    set_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trainer(model, folder, *callbacks, **options):
    """Eight batches an epoch."""
    options = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "tensorboard",
        "disable_tqdm": True,
        "use_cpu": True,
        **options,
    }
    arguments = TrainingArguments(folder, **options)
    return Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=[*callbacks])


def break_at(call, module):
    """From this call on, the module's output is NaN."""
    calls = iter(range(1, 1000))
    module.register_forward_hook(
        lambda _, args, out: out * (1 if next(calls) < call else torch.nan)
    )


if __name__ == "__main__":
    from fastev.integrations.transformers import Watch

    rank, model = int(os.environ["RANK"]), gpt()
    model.register_buffer("statistic", torch.zeros(1))
    if rank == 1:  # No gradient carries this to the other rank.
        values = iter([0, 0, *[torch.nan] * 9])
        model.register_forward_hook(
            lambda *_: setattr(model, "statistic", torch.full([1], next(values) + 0.0))
        )
    watch = Watch(every=2, stop_on="nonfinite", distributed=True)
    ours = trainer(model, "output", watch, ddp_broadcast_buffers=False, ddp_backend="gloo")
    Path(f"{rank}.json").write_text(json.dumps(ours.train().global_step))
