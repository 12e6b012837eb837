"""Short fine-tunes of pretrained models from the Hugging Face hub. All are healthy."""

import torch
from sklearn.datasets import load_breast_cancer

from . import data
from .catalogue import healthy_fine_tune
from .training import adamw, causal, fit

STEPS = 20


def load(task, name, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, f"Auto{task}").from_pretrained(name, **options)


def tokens(name, text):
    return torch.tensor(load("Tokenizer", name)(text, add_special_tokens=False).input_ids)


def fine_tune(trial, model, loss_at, lr):
    optimizer = adamw(model.train(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / 3, (STEPS - step) / (STEPS - 3))
    )
    return fit(trial, model, optimizer, loss_at, STEPS, clip=1, schedule=schedule)


def classify_photographs(trial, name, lr, side, size, **options):
    model = load("ModelForImageClassification", name, num_labels=2, ignore_mismatched_sizes=True)
    batches = data.crops(side, size)

    def loss_at(step):
        pixels, labels = batches(step)
        return model(pixel_values=2 * pixels - 1, labels=labels, **options).loss

    return fine_tune(trial, model, loss_at, lr)


@healthy_fine_tune
def pretrained_gpt2(trial):
    name = "distilbert/distilgpt2"
    model = load("ModelForCausalLM", name)
    return fine_tune(
        trial, model, causal(model, data.text(16, 2, tokens(name, data.english()[:800]))), 5e-5
    )


@healthy_fine_tune
def pretrained_bert(trial):
    """Tells Python's reference from the description of a medical data set."""
    name = "distilbert/distilbert-base-uncased"
    model = load("ModelForSequenceClassification", name)
    texts = data.english(), load_breast_cancer().DESCR
    sources = [data.text(12, 2, tokens(name, text[:1500])) for text in texts]
    start, end = tokens(name, "[CLS] [SEP]").expand(4, 2).split(1, dim=1)

    def loss_at(step):
        framed = torch.cat([start, torch.cat([source(step)[0] for source in sources]), end], 1)
        return model(input_ids=framed, labels=torch.tensor([0, 0, 1, 1])).loss

    return fine_tune(trial, model, loss_at, 5e-5)


@healthy_fine_tune
def pretrained_resnet(trial):
    return classify_photographs(trial, "microsoft/resnet-50", 1e-3, 64, 8)


@healthy_fine_tune
def pretrained_vit(trial):
    name = "google/vit-base-patch16-224"
    return classify_photographs(trial, name, 5e-5, 48, 4, interpolate_pos_encoding=True)
