"""The queue, its memory budget, the two threads and the stores. Knows nothing of tensors."""
