"""Two losses per epoch in a time-stamped run, with a scheduled profile."""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.profiler import profile, schedule

import fastev

torch.manual_seed(0)
pixels = torch.tensor(load_digits().data, dtype=torch.float32) / 16
encoder, decoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU()), nn.Linear(32, 64)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
twice = schedule(wait=5, warmup=2, active=3, repeat=2)

with (
    fastev.SummaryWriter(time.strftime("runs/autoencoder/%Y%m%d-%H%M%S")) as writer,
    profile(schedule=twice, on_trace_ready=fastev.trace_handler(writer)) as profiler,
):
    for epoch in range(5):
        history = []
        for batch in pixels.split(64):
            code = encoder(batch)
            losses = torch.stack([nn.functional.mse_loss(decoder(code), batch), 0.1 * code.mean()])
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            history.append(losses.detach())
            profiler.step()
        reconstruction, sparsity = torch.stack(history).mean(0)
        writer.add_metrics(
            {"loss/reconstruction": reconstruction, "loss/sparsity": sparsity}, epoch
        )

print(f"tensorboard --logdir {writer.log_dir}")
