"""A replacement for `keras.callbacks.TensorBoard`, on the torch, JAX and TensorFlow backends."""

from fastev.integrations.keras.callback import TensorBoard

__all__ = ["TensorBoard"]
