"""Log a JAX model's parameters, gradients and optimizer state as the trees that they are."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import fastev

images, labels = load_digits(return_X_y=True)
first, second = jax.random.split(jax.random.key(0))
params = {
    "hidden": {"w": jax.random.normal(first, (64, 32)) / 8, "b": jnp.zeros(32)},
    "output": {"w": jax.random.normal(second, (32, 10)) / 6, "b": jnp.zeros(10)},
}
optimizer = optax.adam(0.01)
state = optimizer.init(params)


def evaluate(params):
    hidden = jax.nn.relu(images / 16 @ params["hidden"]["w"] + params["hidden"]["b"])
    logits = hidden @ params["output"]["w"] + params["output"]["b"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, {"loss": loss, "accuracy": (logits.argmax(1) == labels).mean()}


@jax.jit
def train_step(params, state):
    grads, metrics = jax.grad(evaluate, has_aux=True)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, grads, metrics


with fastev.SummaryWriter(fastev.unique_dir("runs/jax")) as writer:
    for step in range(100):
        params, state, grads, metrics = train_step(params, state)
        writer.add_metrics({"train": metrics}, step)
        if step % 10 == 0:
            writer.add_histograms({"weights": params, "grads": grads, "adam": state}, step)
print(f"tensorboard --logdir {writer.log_dir}")
