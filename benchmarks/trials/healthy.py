"""Correct training programs that look odd. Any finding in one of them is a false alarm."""

import copy
import math

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from . import data
from .catalogue import healthy
from .models import (
    GPT,
    Block,
    CharacterRNN,
    Elman,
    Encoder,
    FeedForward,
    FunctionalMLP,
    LeNet,
    Recurrent,
    ResNet,
    hugging_face,
    initialise,
    mlp,
    named,
)
from .training import adam, adamw, causal, cross_entropy, fit, sgd, supervised

# Runs alternate between the halves, so those that are odd in the same way come in pairs.


@healthy
def frozen_layers(trial):
    model = ResNet()
    model.stem.requires_grad_(False)
    model.blocks[:2].requires_grad_(False)
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.images()))


@healthy
def gradual_unfreezing(trial):
    model = GPT()
    model.blocks.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    loss = supervised(model, data.text())

    def loss_at(step):
        if step in (30, 60, 90):
            block = model.blocks[3 - step // 30].requires_grad_()
            optimizer.add_param_group({"params": block.parameters(), "lr": 5e-4})
        return loss(step)

    return fit(trial, model, optimizer, loss_at, 120)


class LowRank(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


@healthy
def low_rank_adapters_start_at_zero(trial):
    model = GPT().requires_grad_(False)
    for block in model.blocks:
        block.attention.qkv = LowRank(block.attention.qkv)
        block.mlp.down = LowRank(block.mlp.down)
    return fit(trial, model, adamw(model, 3e-3), supervised(model, data.text()), 120)


@healthy
def bottleneck_adapters_start_near_zero(trial):
    class Adapter(FeedForward):
        def forward(self, x):
            return x + super().forward(x)

    model = Encoder().requires_grad_(False)
    for layer in model.encoder.layers:
        adapter = Adapter(32)
        nn.init.normal_(adapter.down.weight, std=1e-4)
        nn.init.zeros_(adapter.down.bias)
        layer.linear2 = nn.Sequential(layer.linear2, adapter)
    return fit(trial, model, adamw(model), supervised(model, data.text()), 120)


@healthy
def residual_norms_start_at_zero(trial):
    model = ResNet(4)
    for block in model.blocks:
        nn.init.zeros_(block.norm2.weight)
    optimizer = sgd(model, 0.1, momentum=0.9, weight_decay=5e-4)
    return fit(trial, model, optimizer, supervised(model, data.images()), 120)


class Scaled(Block):
    def __init__(self, width, fused, norm):
        super().__init__(width, fused, norm)
        self.gains = nn.Parameter(torch.full((2, width), 1e-6))

    def forward(self, x, padding):
        x = x + self.gains[0] * self.attention(self.norm1(x), padding)
        return x + self.gains[1] * self.mlp(self.norm2(x))


@healthy
def layer_scales_and_head_start_at_zero(trial):
    model = GPT(block=Scaled)
    nn.init.zeros_(model.head.weight)
    return fit(trial, model, adamw(model), supervised(model, data.text()), 120)


class Experts(nn.Module):
    """Sends each row to one expert. An expert with no row is not called."""

    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(FeedForward(width) for _ in range(count))

    def forward(self, x):
        logits = self.router(x)
        chosen = (logits + torch.randn_like(logits)).argmax(1)
        gates = logits.softmax(1)
        self.imbalance = gates.shape[1] * gates.mean(0).pow(2).sum() - 1
        mixed = x.clone()
        for index in chosen.unique().tolist():
            rows = chosen == index
            mixed[rows] += gates[rows, index, None] * self.experts[index](x[rows])
        return mixed


@healthy
def experts_sit_steps_out(trial):
    model = named(embed=nn.Linear(64, 32), mixture=Experts(32, 12), head=nn.Linear(32, 10))
    loss = supervised(model, data.digits(size=8))
    return fit(trial, model, adam(model, 3e-3), lambda s: loss(s) + model.mixture.imbalance, 210)


@healthy
def task_heads_take_turns(trial):
    class Tasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(64, 64, 32)
            self.heads = nn.ModuleList(nn.Linear(32, classes) for classes in (10, 2, 3))

        def forward(self, x, task):
            return self.heads[task](F.relu(self.body(x)))

    model, batches = Tasks(), data.digits()

    def loss_at(step):
        x, y = batches(step)
        task = step // 12 % 3
        return cross_entropy(model(x, task), (y, y % 2, y % 3)[task])

    return fit(trial, model, adam(model, 3e-3), loss_at, 220)


@healthy
def attention_masked_with_minus_infinity(trial):
    model = GPT(fused=False)
    return fit(trial, model, adamw(model), supervised(model, data.padded_text()), 120, clip=1)


@healthy
def padding_mask_in_torchs_encoder(trial):
    model = Encoder(3)
    return fit(trial, model, adamw(model), supervised(model, data.padded_text()), 120, clip=1)


@healthy
def logits_masked_with_minus_infinity(trial):
    class Forbid(nn.Module):
        def forward(self, logits):
            return logits.masked_fill(unused, -torch.inf)

    unused = data.characters().bincount(minlength=data.CHARACTERS) == 0
    model = named(body=CharacterRNN(nn.GRU), forbid=Forbid())
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.text()), 120)


@healthy
def additive_mask_as_an_input(trial):
    class Choice(LeNet):
        def forward(self, x, mask):
            return super().forward(x) + mask

    model, batches = Choice(), data.images()

    def loss_at(step):
        x, y = batches(step)
        mask = torch.zeros(len(y), 10).masked_fill(torch.rand(len(y), 10) < 0.4, -torch.inf)
        return cross_entropy(model(x, mask.scatter(1, y[:, None], 0)), y)

    return fit(trial, model, adam(model), loss_at)


@healthy
def loss_scaler_overflows_as_it_grows(trial):
    model = mlp(64, 64, 64, 10)
    loss_at = supervised(model, data.digits(), autocast=torch.float16)
    scaler = torch.amp.GradScaler("cpu", growth_interval=10)
    return fit(trial, model, adam(model, 3e-3), loss_at, 220, scaler=scaler)


@healthy
def loss_scaler_starts_too_high(trial):
    model = GPT(2)
    loss_at = supervised(model, data.text(size=4), autocast=torch.float16)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    return fit(trial, model, adamw(model), loss_at, 120, scaler=scaler, clip=1)


@healthy
def warm_up_and_decay_to_zero(trial):
    model = hugging_face("gpt2")
    optimizer = adamw(model, 3e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 20, (100 - step) / 80))
    return fit(trial, model, optimizer, causal(model, data.text()), 101, schedule=schedule, clip=1)


@healthy
def cosine_to_zero_with_restarts(trial):
    model = ResNet(2)
    optimizer = sgd(model, 0.1, momentum=0.9, nesterov=True)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 101)
    return fit(trial, model, optimizer, supervised(model, data.images()), 202, schedule=schedule)


@healthy
def converged_on_the_full_batch(trial):
    model = mlp(13, 64, 64, 3)
    return fit(
        trial, model, adam(model, 1e-2), supervised(model, lambda _: data.table("wine")), 300
    )


@healthy
def converged_with_small_batches(trial):
    model = FunctionalMLP(30, 64, 64, 2)
    return fit(
        trial, model, adam(model, 3e-3), supervised(model, data.rows("breast_cancer", 8)), 300
    )


def episode(environment, policy, limit=100):
    """The states and actions of one game of CartPole."""
    state, _ = environment.reset(seed=torch.randint(2**31, ()).item())
    states, actions = [], []
    for _ in range(limit):
        states.append(torch.tensor(state))
        with torch.no_grad():
            actions.append(policy(states[-1]).softmax(0).multinomial(1).item())
        state, _, fallen, _, _ = environment.step(actions[-1])
        if fallen:
            break
    returns = (0.98 ** torch.arange(len(states))).cumsum(0).flip(0)
    return torch.stack(states), torch.tensor(actions), returns


@healthy
def policy_gradients(trial):
    model, environment = mlp(4, 64, 2), gymnasium.make("CartPole-v1")
    shortness = []

    def loss_at(step):
        states, actions, returns = episode(environment, model)
        shortness.append(1 / len(states))
        advantages = (returns - returns.mean()) / returns.std()
        return (F.cross_entropy(model(states), actions, reduction="none") * advantages).sum()

    fit(trial, model, adam(model, 5e-3), loss_at, 120)
    return shortness


@healthy
def actor_and_critic(trial):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = mlp(4, 32, 32, 2, activation=nn.Tanh)
            self.critic = mlp(4, 32, 32, 1, activation=nn.Tanh)
            initialise(self, nn.init.orthogonal_, math.sqrt(2))
            nn.init.orthogonal_(self.actor.head.weight, 0.01)

        def forward(self, states):
            return self.actor(states), self.critic(states)[:, 0]

    model, environment = Agent(), gymnasium.make("CartPole-v1")
    shortness = []

    def loss_at(step):
        states, actions, returns = episode(environment, model.actor)
        shortness.append(1 / len(states))
        logits, values = model(states)
        errors = returns / 20 - values
        surprise = F.cross_entropy(logits, actions, reduction="none")
        return (surprise * (errors - errors.mean()).detach()).mean() + errors.pow(2).mean() / 2

    fit(trial, model, adam(model, 2e-3), loss_at, 120, clip=0.5)
    return shortness


def adversarial(trial, model, reals, penalty=0.0):
    """Train `model.generator` against `model.critic`. Returns the error of the mean image."""
    rates = {model.critic: 2e-3, model.generator: 5e-4}
    optimizers = [adam(part, lr, betas=(0.5, 0.999)) for part, lr in rates.items()]
    errors = []
    with trial.watch(model.critic, optimizers[0]), trial.watch(model.generator, optimizers[1]):
        for step in trial.steps(210):
            real = (2 * reals(step)[0] - 1).requires_grad_(penalty > 0)
            fake = model.generator(torch.randn(len(real), 16))
            scores = model.critic(real)
            loss = F.softplus(-scores).mean() + F.softplus(model.critic(fake.detach())).mean()
            if penalty:
                (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
                loss = loss + penalty * slope.pow(2).sum() / len(real)
            optimizers[0].zero_grad()
            loss.backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            F.softplus(-model.critic(fake)).mean().backward()
            optimizers[1].step()
            errors.append((fake.mean(0) - real.mean(0)).abs().mean().item())
    return errors


@healthy
def gan(trial):
    generator = named(body=mlp(16, 64, 64, 64, activation=nn.LeakyReLU), squash=nn.Tanh())
    critic = mlp(64, 64, 32, 1, activation=lambda: nn.LeakyReLU(0.2))
    return adversarial(trial, named(generator=generator, critic=critic), data.digits())


@healthy
def convolutional_gan_with_a_gradient_penalty(trial):
    generator = nn.Sequential(
        nn.Unflatten(1, (16, 1, 1)),
        nn.ConvTranspose2d(16, 16, 4, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(16, 1, 4, 2, 1),
        nn.Tanh(),
    )
    critic = LeNet(1, 1, lambda x: F.leaky_relu(x, 0.2))
    return adversarial(trial, named(generator=generator, critic=critic), data.images(16), 0.5)


@healthy
def saturated_sigmoid_output(trial):
    model = named(body=mlp(13, 64, 64, 3), probabilities=nn.Sigmoid())
    batches = data.mapped(data.rows("wine"), lambda x, y: (x, F.one_hot(y, 3).float()))
    return fit(
        trial, model, adam(model, 5e-3), supervised(model, batches, F.binary_cross_entropy), 220
    )


@healthy
def saturated_tanh_output(trial):
    class Signs(LeNet):
        def forward(self, x):
            return torch.tanh(super().forward(x))

    model = Signs(activation=F.leaky_relu)
    batches = data.mapped(data.images(), lambda x, y: (x, 2.0 * F.one_hot(y, 10) - 1))
    return fit(trial, model, adam(model), supervised(model, batches, F.mse_loss), 220)


def words(vocabulary=5000):
    """The text as numbers of words. Many rows of an embedding of this size are never used."""
    numbers = {}
    found = [numbers.setdefault(word, len(numbers)) for word in data.english().split()[:12000]]
    return torch.tensor(found) % vocabulary


@healthy
def sparse_embeddings(trial):
    class SkipGram(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Embedding(5000, 16, sparse=True)
            self.context = nn.Embedding(5000, 16, sparse=True)
            nn.init.uniform_(self.centre.weight, -0.03, 0.03)
            nn.init.zeros_(self.context.weight)

        def forward(self, centres, contexts):
            return (self.centre(centres) * self.context(contexts)).sum(-1)

    model, batches = SkipGram(), data.text(1, 128, words())

    def loss_at(step):
        centres, following = batches(step)
        scores = model(centres, torch.cat([following, torch.randint(5000, (128, 3))], 1))
        return F.softplus(scores * torch.tensor([-1, 1, 1, 1])).mean()

    return fit(trial, model, torch.optim.SparseAdam(model.parameters(), 1e-2), loss_at, 210)


@healthy
def sparse_bags_of_words(trial):
    model = named(bag=nn.EmbeddingBag(20000, 16, sparse=True), body=mlp(16, 32, 64))
    batches = data.mapped(data.text(4, 32, words()), lambda x, y: (x, y[:, -1].clamp(max=63)))
    return fit(trial, model, sgd(model, 0.3), supervised(model, batches), 210)


@healthy
def accumulation_with_a_short_last_batch(trial):
    model = ResNet(2)
    loss, optimizer, losses = supervised(model, data.images(8)), adam(model, 3e-3), []
    with trial.watch(model, optimizer):
        for step in trial.steps(110):
            for _ in range(1 if step % 25 == 24 else 3):
                last = loss(step)
                (last / 3).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            losses.append(last.item())
    return losses


@healthy
def checkpointed_blocks_under_bfloat16_autocast(trial):
    class Checkpointed(Block):
        def forward(self, x, padding):
            return checkpoint(super().forward, x, padding, use_reentrant=False)

    model = GPT(2, block=Checkpointed)
    loss_at = supervised(model, data.text(), autocast=torch.bfloat16)
    return fit(trial, model, adamw(model), loss_at, 110)


@healthy
def one_example_at_a_time(trial):
    model = mlp(64, 64, 10)
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.digits(size=1)), 300)


@healthy
def layers_are_dropped_at_random(trial):
    class LayerDrop(GPT):
        def running_blocks(self):
            return [block for block in self.blocks if torch.rand(()) > 0.4]

    model = LayerDrop(4)
    return fit(trial, model, adamw(model), supervised(model, data.text()), 120)


@healthy
def two_lstms_with_tight_clipping(trial):
    model = CharacterRNN(layers=2)
    return fit(trial, model, sgd(model, 5.0), supervised(model, data.text()), 210, clip=0.25)


@healthy
def long_sequences_through_an_lstm(trial):
    model = Recurrent(nn.LSTM(2, 32))
    optimizer = torch.optim.RMSprop(model.parameters(), 3e-3)
    return fit(trial, model, optimizer, supervised(model, data.digits((32, 2))), 300, clip=1)


@healthy
def hand_written_tanh_recurrence(trial):
    model = Elman()
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.digits((8, 8))), 210)


@healthy
def most_weights_are_pruned(trial):
    model = mlp(64, 128, 64, 10)
    for layer in (model.fc0, model.fc1):
        prune.l1_unstructured(layer, "weight", 0.8)
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.digits()), 210)


@healthy
def teacher_follows_a_moving_average(trial):
    student = mlp(64, 64, 64, 10)
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student)})
    model.teacher.requires_grad_(False)
    batches = data.digits()

    def loss_at(step):
        x, y = batches(step)
        with torch.no_grad():
            for old, new in zip(model.teacher.parameters(), student.parameters(), strict=True):
                old.lerp_(new, 0.05)
        logits = student(F.dropout(x, 0.1))
        return cross_entropy(logits, y) + F.mse_loss(logits.softmax(1), model.teacher(x).softmax(1))

    return fit(trial, model, adam(student, 3e-3), loss_at, 210)


@healthy
def masked_language_model(trial):
    model, batches = hugging_face("bert", "MaskedLM"), data.padded_text()

    def loss_at(step):
        tokens, _ = batches(step)
        hidden = (torch.rand(tokens.shape) < 0.15) & (tokens != 0)
        labels = tokens.masked_fill(~hidden, -100)
        return model(tokens.masked_fill(hidden, 3), attention_mask=tokens != 0, labels=labels).loss

    return fit(trial, model, adamw(model), loss_at, 110, clip=1)


@healthy
def large_targets_and_a_summed_loss(trial):
    model = mlp(10, 64, 64, 1, activation=nn.ELU)
    batches = data.mapped(data.rows("diabetes"), lambda x, y: (x, 77 * y + 152))
    return fit(
        trial,
        model,
        adam(model, 3e-3),
        supervised(model, batches, nn.MSELoss(reduction="sum")),
        300,
    )


@healthy
def deep_residual_network_with_validation(trial):
    model = ResNet(8, 8, channels=3, classes=2)
    loss = supervised(model, data.crops())

    def loss_at(step):
        if step % 20 == 0:
            model.eval()
            with torch.inference_mode():
                loss(step)
            model.train()
        return loss(step)

    return fit(trial, model, adam(model), loss_at, 110)
