"""What each device kernel asks of a GPU, traced without one: `python -m benchmarks.traced`.

An operation is a call that is neither a view nor an allocation, and it moves the bytes of its
arguments and results. A launch of the fused kernel also moves the tensors in its table, once. The
copies to and from the host are counted too.
"""

from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastev.histogram.edges import DEFAULT
from fastev.kernels import torch_kernel, triton_kernel
from fastev.kernels.protocol import DeviceValues, Plan

COPIES_BACK = 2


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = self.bytes = 0

    def note(self, *operands):
        self.operations += 1
        self.bytes += sum(x.nbytes for x in tree_leaves(operands) if torch.is_tensor(x))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.__name__:
            self.note(() if "new_" in function.__name__ else args, result)
        return result


def traced(kernel, calls):
    """Operations, and bytes for each value, for calls that are lists of sizes with a plan."""
    device = "cpu" if kernel is triton_kernel else "meta"
    trace = Trace()
    for sizes, plan in calls:
        tensors = [torch.empty(size, device=device) for size in sizes]

        def launch(name, programs, arguments, tensors=tensors):
            trace.note(arguments, tensors if name == "count" else ())

        with mock.patch.object(triton_kernel, "_loaded", lambda device: (launch, [])), trace:
            kernel.count([DeviceValues(tensor) for tensor in tensors], plan)
        trace.operations += COPIES_BACK + (kernel is triton_kernel)  # Its table goes up.
    return trace.operations, trace.bytes / sum(sum(sizes) for sizes, _ in calls)


def main():
    config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16)
    with torch.device("meta"):
        sizes = [weight.numel() for weight in transformers.GPT2LMHeadModel(config).parameters()]
    usual, zoom = Plan(DEFAULT), Plan(DEFAULT, zoom=True)
    work = {
        "512 values": [([512], usual)],
        "16 M values": [([1 << 24], usual)],
        "GPT-2-medium's weights and gradients": [(sizes, zoom), (sizes, usual)],
    }
    traced(torch_kernel, work["512 values"])  # The first call makes its constants.
    for name, calls in work.items():
        for kernel in (triton_kernel, torch_kernel):
            operations, moved = traced(kernel, calls)
            print(f"{name:38} {kernel.__name__:30} {operations:6,} operations {moved:7.1f} bytes")


if __name__ == "__main__":
    main()
