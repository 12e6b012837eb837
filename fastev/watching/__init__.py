"""PyTorch models: watching, capturing and profiling. Only these modules import torch eagerly."""
