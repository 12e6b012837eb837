"""All weights and gradients of pretrained models, logged by each writer.

python benchmarks/real_weights.py
"""

import torch
from rich.console import Console
from sklearn.datasets import load_sample_image
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

from fastev.bench.measuring import compare, contenders
from fastev.bench.tables import print_writers
from fastev.bench.workloads import Workload, histograms

GPT2, RESNET = "openai-community/gpt2", "microsoft/resnet-50"
ROUNDS = 3


def weights_and_gradients(model, **batch):
    model(**batch).loss.backward()
    return {
        f"{kind}/{name}": tensor.detach()
        for name, weight in model.named_parameters()
        for kind, tensor in (("weights", weight), ("grads", weight.grad))
    }


def workload(name, tensors, reference=None):
    millions = sum(tensor.numel() for tensor in tensors.values()) / 1e6
    name = f"{name}, {len(tensors)} tensors, {millions:.0f} M"
    return Workload(name, histograms(tensors, 1), kernels=True, reference=reference)


def workloads():
    text = "A histogram of the gradients shows whether a network is still learning."
    tokens = AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    gpt2 = AutoModelForCausalLM.from_pretrained(GPT2)
    tensors = weights_and_gradients(gpt2, input_ids=tokens, labels=tokens)
    yield workload("GPT-2 float32", tensors)

    narrow = {tag: tensor.bfloat16() for tag, tensor in tensors.items()}
    widened = {tag: tensor.float() for tag, tensor in narrow.items()}
    yield workload("GPT-2 bfloat16", narrow, reference=histograms(widened, 1))

    photo = torch.tensor(load_sample_image("flower.jpg")[100:324, 200:424])
    pixels = photo.permute(2, 0, 1)[None] / 127.5 - 1
    resnet = AutoModelForImageClassification.from_pretrained(RESNET)
    tensors = weights_and_gradients(resnet, pixel_values=pixels, labels=torch.tensor([0]))
    yield workload("ResNet-50", tensors)


if __name__ == "__main__":
    field = contenders(jit=True)
    print_writers(Console(), [compare(each, field, ROUNDS) for each in workloads()])
