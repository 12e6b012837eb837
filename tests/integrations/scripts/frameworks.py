"""Short, seeded runs of the frameworks named as arguments. Knows nothing of fastev."""

import os
import sys

import torch


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
    os.environ["TENSORBOARD_LOGGING_DIR"] = "trainer"
    arguments = TrainingArguments(
        output_dir="output",
        max_steps=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        report_to="tensorboard",
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()


def accelerate():
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=".")
    accelerator.init_trackers("accelerate", config={"lr": 0.1, "optimizer": "sgd"})
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(3):
        loss = model(torch.randn(8, 4)).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        parts = {"bias": model.bias.item(), "norm": model.weight.norm().item()}
        accelerator.log({"loss": loss.item(), "note": f"step {step}", "parts": parts}, step)
    accelerator.end_training()


def sb3():
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.logger import HParam

    class Extras(BaseCallback):
        def _on_training_start(self):
            self.logger.record("hparams", HParam({"gamma": 0.99}, {"train/loss": 0.0}))

        def _on_step(self):
            self.logger.record("policy", self.model.policy.action_net.weight.detach().clone())
            return True

    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
    PPO("MlpPolicy", "CartPole-v1", tensorboard_log="sb3", **options).learn(96, Extras())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
