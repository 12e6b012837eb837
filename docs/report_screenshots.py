"""Trains three small runs and photographs their pages: `python docs/report_screenshots.py [DIR]`.

The runs, pages and pictures go to DIR, by default `build/report`, and a run that is already there
is kept. The README's picture is copied to `docs/images`. Needs Chromium on the PATH, and downloads
distilgpt2.
"""

import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from screenshots import FLAGS, ROOT
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import fastev
from fastev.__main__ import main as command

TEXT = "".join(topics.values())  # Python's language reference.


def train(logdir, model, optimizer, loss_at, steps, every, rate=lambda step: 1):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    with (
        fastev.SummaryWriter(logdir) as writer,
        fastev.watch(model.train(), writer, optimizer=optimizer, every=every, updates=True),
    ):
        for step in range(steps):
            loss = loss_at()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            writer.add_scalar("train/loss", loss.item(), step)


def language_loss(model, tokens, rows, length):
    def loss():
        starts = torch.randint(len(tokens) - length, (rows, 1))
        batch = tokens[starts + torch.arange(length)]
        return model(batch, labels=batch).loss

    return loss


def sigmoid(logdir):
    """Twelve sigmoid layers, through which hardly any gradient comes back."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    hidden = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Sigmoid())]
    model = nn.Sequential(*hidden, nn.Linear(64, 10))

    def loss():
        batch = torch.randint(len(labels), (64,))
        return nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch])

    train(logdir, model, torch.optim.SGD(model.parameters(), 0.1), loss, 600, 20)


def diverging(logdir):
    """A language model whose learning rate is warmed up without end."""
    sizes = {"n_layer": 4, "n_embd": 64, "n_head": 4, "n_positions": 64, "vocab_size": 256}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    loss = language_loss(model, torch.tensor(list(TEXT.encode())), 16, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    train(logdir, model, optimizer, loss, 300, 5, lambda step: 1.06 ** max(step - 150, 0))


def fine_tune(logdir):
    """Nothing is wrong here."""
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT[:60_000]).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    loss = language_loss(model, tokens, 2, 48)
    train(logdir, model, optimizer, loss, 61, 6, lambda step: min((step + 1) / 10, 1))


def main(out):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        sys.exit("The screenshots need Chromium on the PATH.")
    pages = {"all": []}
    for make in (sigmoid, diverging, fine_tune):
        if not (logdir := out / "runs" / make.__name__).exists():
            torch.manual_seed(0)
            make(logdir)
        pages[make.__name__] = ["--runs", make.__name__]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for name, options in pages.items():
            command(["report", str(out / "runs"), "--html", str(out / f"{name}.html"), *options])
            with browser.new_page(viewport={"width": 1440, "height": 3000}) as page:
                page.goto((out / f"{name}.html").as_uri())
                page.locator(".plot:not(.drawn)").first.wait_for(state="detached")
                page.locator("body").screenshot(path=out / f"{name}.png")
    whole = Image.open(out / "diverging.png").convert("RGB")
    top = whole.crop((0, 0, whole.width, 1000)).quantize(256)
    top.save(ROOT / "docs/images/report.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else ROOT / "build/report")
