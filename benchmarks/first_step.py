"""What a new process gets with default settings, as it fine-tunes pretrained GPT-2.

python -m benchmarks.first_step    # Twice, if the compiled kernel is not in the cache yet.

It says which kernel counted the first step that `watch` logged, and checks that step with numpy.
"""

import collections
import tempfile
import time
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastev
from fastev.kernels import cpu, numpy_kernel

GPT2 = "openai-community/gpt2"
TEXT = "A histogram of the gradients shows whether a network is still learning. " * 4


def main():
    tokens = AutoTokenizer.from_pretrained(GPT2)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(GPT2).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    embedding = model.transformer.wte.weight.detach().numpy().astype(np.float64)
    choices, choose, loading, expect = collections.Counter(), cpu.kernel, [], cpu.expect

    def kernel():
        chosen = choose()
        choices["numpy" if chosen is numpy_kernel else "compiled"] += 1
        return chosen

    def timed_expect(values):
        start = time.perf_counter()
        expect(values)
        loading.append(time.perf_counter() - start)

    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.multiple(cpu, kernel=kernel, expect=timed_expect),
    ):
        with fastev.SummaryWriter(run) as writer, fastev.watch(model, writer, optimizer=optimizer):
            for step in range(3):
                start = time.perf_counter()
                optimizer.zero_grad()
                loss = model(tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
                writer.flush()
                print(f"step {step}: loss {loss:.3f}, {time.perf_counter() - start:.2f} s")
                if step == 0:
                    print(f"Calls of each kernel in that step: {dict(choices)}")
        print(f"Loading, or starting the compiler, took {1e3 * max(loading):.0f} ms.")
        [found] = fastev.read(run).values()
        logged = found.histograms["weights/transformer.wte.weight"].values[0]
    assert np.array_equal(logged.counts, np.histogram(embedding, logged.edges)[0])
    print(f"The embedding's {logged.num:,} values have numpy's counts.")


if __name__ == "__main__":
    main()
