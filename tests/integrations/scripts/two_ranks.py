"""For torchrun. Knows nothing of fastev."""

import argparse

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", required=True)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    total = torch.tensor(rank + 1.0)
    dist.all_reduce(total)
    SummaryWriter(f"{parser.parse_args().out}/{rank}").add_scalar("sum", total, rank)
    dist.destroy_process_group()
