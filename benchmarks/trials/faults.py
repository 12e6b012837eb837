"""Ordinary training programs, each with one mistake in it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from . import data, evidence
from .catalogue import ROOT, fault
from .models import (
    GPT,
    CharacterRNN,
    Elman,
    Encoder,
    FunctionalMLP,
    LeNet,
    Recurrent,
    ResNet,
    hugging_face,
    initialise,
    mlp,
    named,
)
from .training import (
    adam,
    adamw,
    causal,
    cross_entropy,
    fit,
    set_rate,
    sgd,
    supervised,
    with_event,
)

# nonfinite: two causes for each origin.


@fault("nonfinite", evidence.first_nonfinite("input"), "input", begins=57)
def missing_value_in_a_table(trial):
    model = mlp(30, 64, 32, 2)
    batches = data.spoilt(data.rows("breast_cancer"), 57, (3, 7), torch.nan)
    return fit(trial, model, adam(model), supervised(model, batches), 80)


@fault("nonfinite", evidence.first_nonfinite("input"), "input", begins=43)
def blank_image_is_standardised(trial):
    def standardise(x, y):
        return (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True), y

    model = ResNet()
    batches = data.mapped(data.spoilt(data.images(), 43, 5, 0), standardise)
    return fit(trial, model, sgd(model, momentum=0.9), supervised(model, batches), 60)


@fault("nonfinite", evidence.first_nonfinite("output", "blocks.1"), "blocks.1", begins=61)
def empty_sequence_is_wholly_masked(trial):
    model = GPT()
    model.blocks[1].attention.fused = False
    batches = data.spoilt(data.padded_text(), 61, 2, 0)
    return fit(trial, model, adamw(model), supervised(model, batches), 80, clip=1)


class LogFeatures(nn.Linear):
    def forward(self, x):
        return super().forward(torch.log1p(x))


@fault("nonfinite", evidence.first_nonfinite("output", "features"), "features", begins=112)
def logarithm_of_a_sentinel(trial):
    model = named(features=LogFeatures(13, 32), norm=nn.BatchNorm1d(32), body=mlp(32, 32, 3))
    batches = data.spoilt(data.rows("wine", standard=False), 112, (0, 4), -999)
    return fit(trial, model, adam(model), supervised(model, batches))


@fault("nonfinite", evidence.first_nonfinite("gradient", "head"), "head", begins=74)
def distance_between_duplicates(trial):
    model, batches = mlp(64, 64, 48, 16), data.digits(size=64)

    def loss_at(step):
        x, y = batches(step)
        x[32:] += 0.01 * torch.randn(32, 64)
        if step == 74:
            x[32], y[32] = x[0], y[0]
        left, right = model(x).chunk(2)
        distance = (left - right).pow(2).sum(1).sqrt()
        return torch.where(y[:32] == y[32:], distance, F.relu(1 - distance)).mean()

    return fit(trial, model, adam(model), loss_at, 100, clip=1)


class L2Pool(nn.Module):
    def forward(self, x):
        return x.pow(2).mean((2, 3)).sqrt()


@fault("nonfinite", evidence.first_nonfinite("gradient", "conv2"), "conv2", "pool", begins=38)
def root_of_zero_in_pooling(trial):
    model = named(
        conv1=nn.Conv2d(1, 16, 3, bias=False),
        act=nn.GELU(),
        conv2=nn.Conv2d(16, 32, 3, bias=False),
        pool=L2Pool(),
        classifier=mlp(32, 32, 10, activation=nn.GELU),
    )
    batches = data.spoilt(data.images(), 38, 9, 0)
    return fit(trial, model, adam(model, 3e-3), supervised(model, batches), 60, clip=1)


@fault("nonfinite", evidence.first_nonfinite("weight", "embed"), "embed", begins=66)
def padding_row_is_normalised(trial):
    model = CharacterRNN(padding_idx=0)
    table = model.embed.weight
    loss_at = supervised(model, data.padded_text())
    loss_at = with_event(loss_at, 66, lambda: table.div_(table.norm(dim=1, keepdim=True)))
    return fit(trial, model, adam(model, 3e-3), loss_at, 90)


@fault("nonfinite", evidence.first_nonfinite("weight"))
def epsilon_of_adam_is_zero_in_float16(trial):
    model = mlp(64, 64, 32, 10).half()
    loss_at = supervised(model, data.digits(), dtype=torch.float16)
    return fit(trial, model, adam(model), loss_at, 60)


@fault("nonfinite", evidence.first_nonfinite("buffer", "norm"), "norm", begins=70)
def variance_overflows_in_a_half_checkpoint(trial):
    def resume():
        model.load_state_dict({name: value.half() for name, value in model.state_dict().items()})

    model = named(norm=nn.BatchNorm1d(30), body=mlp(30, 48, 2))
    loss_at = supervised(model, data.rows("breast_cancer", standard=False))
    return fit(trial, model, adam(model), with_event(loss_at, 70, resume))


@fault("nonfinite", evidence.first_nonfinite("buffer", "norm"), "norm", begins=48)
def fill_value_overflows_the_variance(trial):
    model = named(norm=nn.BatchNorm2d(3), body=LeNet(3, 2))
    batches = data.spoilt(data.crops(), 48, (0, 1, 2, 2), 1e22)
    return fit(trial, model, adam(model), supervised(model, batches), 120)


# spike


@fault("spike", evidence.leaps, begins=83)
def target_in_the_wrong_unit(trial):
    model = mlp(10, 64, 32, 1)
    batches = data.mapped(data.rows("diabetes"), lambda x, y: (x, y * 1000), 83)
    return fit(trial, model, adam(model), supervised(model, batches, F.mse_loss), clip=1)


@fault("spike", evidence.leaps, begins=71)
def one_batch_is_not_rescaled(trial):
    model = LeNet()
    batches = data.mapped(data.images(), lambda x, y: (x * 255, y), 71)
    return fit(trial, model, adam(model), supervised(model, batches), 120)


@fault("spike", evidence.leaps, begins=92)
def batch_of_one_repeated_token(trial):
    model = GPT()
    batches = data.mapped(data.text(size=16), lambda x, y: (x * 0 + 126, y * 0 + 126), 92)
    return fit(trial, model, adamw(model), supervised(model, batches), 110, clip=1)


@fault("spike", evidence.leaps, begins=55)
def loss_divided_by_a_wrong_count(trial):
    model = hugging_face("gpt2")
    mean = causal(model, data.text())
    return fit(trial, model, adamw(model), lambda s: mean(s) * (184 if s == 55 else 1), 80, clip=1)


@fault("spike", evidence.leaps, begins=127)
def glitch_in_a_forecast_target(trial):
    def next_row(x, y):
        return x[:, :-1], x[:, -1]

    model = Recurrent(nn.GRU(8, 32), 8)
    batches = data.mapped(data.digits((8, 8)), next_row)
    batches = data.mapped(batches, lambda x, y: (x, y.index_fill(0, torch.tensor(0), 999)), 127)
    return fit(trial, model, adam(model, 3e-3), supervised(model, batches, F.mse_loss), clip=5)


# untrained


@fault("untrained", evidence.never_changes("head"), "head")
def head_replaced_after_the_optimizer(trial):
    model = ResNet(classes=100)
    optimizer = adam(model)
    model.head = nn.Linear(16, 10)
    return fit(trial, model, optimizer, supervised(model, data.images()), 110)


@fault("untrained", evidence.never_changes())
def optimizer_built_on_a_copy(trial):
    original = mlp(64, 64, 32, 10)
    optimizer, model = adam(original), copy.deepcopy(original)
    return fit(trial, model, optimizer, supervised(model, data.digits()))


@fault("untrained", evidence.never_changes("embed"), "embed", "rnn")
def features_are_detached(trial):
    class Detached(CharacterRNN):
        def forward(self, tokens):
            return self.head(self.rnn(self.embed(tokens))[0].detach())

    model = Detached()
    return fit(trial, model, adam(model, 3e-3), supervised(model, data.text()))


@fault("untrained", evidence.never_changes("blocks.2"), "blocks.2")
def loop_misses_the_last_block(trial):
    class OffByOne(GPT):
        def running_blocks(self):
            return [self.blocks[index] for index in range(len(self.blocks) - 1)]

    model = OffByOne()
    return fit(trial, model, adamw(model), supervised(model, data.text()))


@fault("untrained", evidence.never_changes("model.layers.0"), "model.layers.0", begins=40)
def thawed_but_not_added_to_the_optimizer(trial):
    model = hugging_face("llama")
    frozen = model.model.layers[0].requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    loss_at = with_event(causal(model, data.text()), 40, frozen.requires_grad_)
    return fit(trial, model, optimizer, loss_at, 120)


@fault("untrained", evidence.never_changes("fc"), "fc")
def layer_left_out_of_the_groups(trial):
    model = LeNet()
    groups = [{"params": part.parameters()} for part in (model.conv1, model.conv2, model.head)]
    return fit(trial, model, torch.optim.Adam(groups), supervised(model, data.images()), 120)


# lost_updates


@fault("lost_updates", evidence.rounds_away())
def bfloat16_weights_with_adamw(trial):
    model = GPT().bfloat16()
    return fit(trial, model, adamw(model, 1e-5), supervised(model, data.text()), 110)


@fault("lost_updates", evidence.rounds_away())
def bfloat16_weights_with_sgd(trial):
    model = mlp(64, 64, 64, 10).bfloat16()
    loss_at = supervised(model, data.digits(), dtype=torch.bfloat16)
    return fit(trial, model, sgd(model, 3e-3), loss_at)


@fault("lost_updates", evidence.rounds_away())
def float16_weights_with_sgd(trial):
    model = FunctionalMLP(30, 64, 64, 2).half()
    loss_at = supervised(model, data.rows("breast_cancer"), dtype=torch.float16)
    return fit(trial, model, sgd(model, 3e-4), loss_at)


@fault("lost_updates", evidence.rounds_away(), begins=60)
def bfloat16_weights_after_the_rate_drops(trial):
    model = LeNet().bfloat16()
    optimizer = adam(model, 2e-3)
    loss_at = supervised(model, data.images(16), dtype=torch.bfloat16)
    loss_at = with_event(loss_at, 60, lambda: set_rate(optimizer, 2e-5))
    return fit(trial, model, optimizer, loss_at, 220)


# large_updates


@fault("large_updates", evidence.rewrites())
def rate_of_sgd_given_to_adam(trial):
    model = ResNet()
    return fit(trial, model, adam(model, 0.3), supervised(model, data.images()), 110)


@fault("large_updates", evidence.rewrites())
def exponent_missing_from_the_rate(trial):
    model = Encoder()
    return fit(trial, model, adamw(model, 3.0), supervised(model, data.text()), 110, clip=1)


@fault("large_updates", evidence.rewrites("head"), "head")
def one_group_has_a_huge_rate(trial):
    model = CharacterRNN()
    body = [*model.embed.parameters(), *model.rnn.parameters()]
    groups = [{"params": body}, {"params": model.head.parameters(), "lr": 1.0}]
    return fit(trial, model, torch.optim.Adam(groups), supervised(model, data.text()))


@fault("large_updates", evidence.rewrites(), begins=80)
def wrong_rate_after_resuming(trial):
    model = mlp(64, 64, 64, 10, activation=nn.LeakyReLU)
    optimizer = adam(model)
    loss_at = with_event(supervised(model, data.digits()), 80, lambda: set_rate(optimizer, 0.5))
    return fit(trial, model, optimizer, loss_at, 220)


# dead_units


@fault("dead_units", evidence.never_fires("fc1"), "fc1", "act1")
def negative_biases(trial):
    model = mlp(64, 64, 64, 64, 10)
    nn.init.normal_(model.fc1.bias, -2, 2)
    return fit(trial, model, adam(model), supervised(model, data.digits()))


@fault("dead_units", evidence.never_fires("conv2", 1), "conv2", ROOT)
def filters_start_with_a_negative_mean(trial):
    model = LeNet()
    nn.init.uniform_(model.conv2.weight[3:], -0.2, 0.02)
    nn.init.constant_(model.conv2.bias[3:], -0.1)
    return fit(trial, model, adam(model), supervised(model, data.images()))


@fault("dead_units", evidence.never_fires("blocks.1.mlp.up"), "blocks.1.mlp", begins=45)
def damaged_bias_in_a_checkpoint(trial):
    model = GPT()
    bias = model.blocks[1].mlp.up.bias
    loss_at = with_event(supervised(model, data.text()), 45, lambda: bias[8:].sub_(10))
    return fit(trial, model, adamw(model), loss_at, 210)


@fault("dead_units", evidence.never_fires("blocks.1.norm1", 1), "blocks.1")
def pruned_channels_are_left_in(trial):
    model = ResNet()
    nn.init.zeros_(model.blocks[1].norm1.weight[4:])
    return fit(trial, model, sgd(model, momentum=0.9), supervised(model, data.images()), 110)


@fault("dead_units", evidence.never_fires("layers.0"), "layers.0", ROOT)
def inputs_far_from_zero(trial):
    model = FunctionalMLP(13, 64, 32, 3)
    batches = data.mapped(data.rows("wine"), lambda x, y: (x + 20, y))
    return fit(trial, model, adam(model, 1e-2), supervised(model, batches), 220)


# saturated


@fault("saturated", evidence.stuck("fc1"), "fc1", "act1")
def tanh_layer_starts_too_large(trial):
    model = mlp(30, 96, 96, 32, 2, activation=nn.Tanh)
    nn.init.normal_(model.fc1.weight, std=3)
    return fit(trial, model, adam(model), supervised(model, data.rows("breast_cancer")))


@fault("saturated", evidence.stuck("fc0", lambda x: 2 * x.sigmoid() - 1), "fc0", "act0", "input")
def raw_measurements_into_sigmoids(trial):
    model = mlp(30, 64, 32, 2, activation=nn.Sigmoid)
    batches = data.rows("breast_cancer", standard=False)
    return fit(trial, model, adam(model, 3e-4), supervised(model, batches))


@fault("saturated", evidence.stuck("conv1"), "conv1", ROOT, "input")
def pixels_up_to_255_into_tanh(trial):
    model = LeNet(3, 2, torch.tanh)
    batches = data.mapped(data.crops(), lambda x, y: (x * 255, y))
    return fit(trial, model, adam(model, 3e-4), supervised(model, batches))


@fault("saturated", evidence.stuck("cell", lambda x: x), "cell")
def recurrent_weights_from_randn(trial):
    model = Elman(width=256)
    nn.init.normal_(model.cell.recur.weight)
    return fit(trial, model, adam(model), supervised(model, data.digits((8, 8))), clip=1)


@fault("saturated", evidence.stuck("rnn", lambda x: x), "rnn", "input")
def raw_pixels_into_a_built_in_rnn(trial):
    model = Recurrent(nn.RNN(8, 48))
    return fit(trial, model, adam(model), supervised(model, data.digits((8, 8), white=255)))


# vanishing


@fault("vanishing", evidence.fades_with_depth("fc0.weight", "head.weight"))
def ten_sigmoid_layers(trial):
    model = mlp(64, *[32] * 10, 10, activation=nn.Sigmoid)
    return fit(trial, model, sgd(model), supervised(model, data.digits()))


@fault("vanishing", evidence.fades_with_depth("layers.0.weight", "head.weight"))
def deep_stack_starts_too_small(trial):
    model = FunctionalMLP(64, *[48] * 8, 10, activation=torch.tanh)
    initialise(model, nn.init.normal_, 0, 0.01)
    return fit(trial, model, sgd(model, momentum=0.9), supervised(model, data.digits()))


@fault("vanishing", evidence.fades_with_depth("0.weight", "41.weight"))
def twenty_convolutions_without_shortcuts(trial):
    layers = [nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.LeakyReLU()]
    for _ in range(19):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))
    return fit(trial, model, sgd(model), supervised(model, data.images(16)), 110)


@fault("vanishing", evidence.fades_with_depth("rnn.weight_ih_l0", "head.weight"))
def twelve_stacked_lstms(trial):
    model = Recurrent(nn.LSTM(16, 24, 12))
    return fit(trial, model, sgd(model), supervised(model, data.digits((4, 16), 16)), 110)


@fault("vanishing", evidence.changes_with_time("fc0.weight", high=1e-4))
def weight_decay_erases_the_network(trial):
    model = mlp(64, 48, 48, 48, 10, activation=nn.Tanh)
    return fit(trial, model, sgd(model, weight_decay=0.5), supervised(model, data.digits()), 250)


# exploding


@fault("exploding", evidence.grows_with_depth("fc0", "fc7"))
def deep_stack_from_randn(trial):
    model = initialise(mlp(64, *[64] * 8, 10), nn.init.normal_)
    return fit(trial, model, adam(model), supervised(model, data.digits()))


@fault("exploding", evidence.grows_with_depth("blocks.0", "blocks.15"))
def residual_blocks_without_norms(trial):
    model = ResNet(16, 8, nn.Identity)
    initialise(model, nn.init.normal_, 0, 0.25)
    return fit(trial, model, adam(model, 1e-4), supervised(model, data.images(8)), 60, clip=1)


@fault("exploding", evidence.changes_with_time("head.weight", low=1e3))
def loss_has_the_wrong_sign(trial):
    model = FunctionalMLP(64, 64, 64, 64, 10)
    loss_at = supervised(model, data.digits(), lambda *pair: -cross_entropy(*pair))
    return fit(trial, model, adam(model, 2e-3), loss_at, 220)


@fault("exploding", evidence.grows_with_depth("cell.read", "cell"))
def relu_recurrence_amplifies_its_state(trial):
    model = Elman(4, activation=F.relu)
    with torch.no_grad():
        model.cell.recur.weight.copy_(2 * torch.eye(48))
    return fit(
        trial, model, adam(model, 1e-4), supervised(model, data.digits((16, 4))), 110, clip=1
    )


@fault("exploding", evidence.changes_with_time("head.weight", low=1e3), begins=50)
def negative_weight_decay_after_resuming(trial):
    model = LeNet()
    optimizer = sgd(model)
    loss_at = supervised(model, data.images())
    loss_at = with_event(loss_at, 50, lambda: optimizer.param_groups[0].update(weight_decay=-0.6))
    return fit(trial, model, optimizer, loss_at, 210, clip=1)


# underflow


@fault("underflow", evidence.flushes("fc1.weight"))
def small_loss_weight_without_a_scaler(trial):
    model = mlp(30, 64, 64, 2, activation=nn.Tanh)
    loss_at = supervised(model, data.rows("breast_cancer"), autocast=torch.float16)
    return fit(trial, model, adam(model), lambda step: 1e-5 * loss_at(step))


@fault("underflow", evidence.flushes("blocks.1.attention.out.weight"))
def mean_loss_is_divided_by_the_size_of_the_text(trial):
    model = GPT(2)
    loss_at = supervised(model, data.text(size=4), autocast=torch.float16)
    return fit(trial, model, adamw(model), lambda step: loss_at(step) / len(data.english()), 110)


@fault("underflow", evidence.flushes("layers.1.weight"))
def tiny_targets_without_a_scaler(trial):
    def criterion(outputs, targets):
        return F.mse_loss(outputs * 1e-3, targets * 1e-3)

    model = FunctionalMLP(10, 64, 64, 1, activation=F.silu)
    loss_at = supervised(model, data.rows("diabetes"), criterion, autocast=torch.float16)
    return fit(trial, model, adam(model), loss_at)


@fault("underflow", evidence.flushes("fc.weight"))
def scaler_starts_at_the_inverse_of_its_scale(trial):
    model = LeNet(activation=F.gelu)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**-16)
    loss_at = supervised(model, data.images(8), autocast=torch.float16)
    return fit(trial, model, adam(model), loss_at, 110, scaler=scaler)


# attention


@fault("attention", evidence.large_logits(1), "blocks.1.attention")
def queries_and_keys_from_randn(trial):
    model = GPT()
    nn.init.normal_(model.blocks[1].attention.qkv.weight[:64], std=2)
    return fit(trial, model, adamw(model), supervised(model, data.text()), 110, clip=1)


@fault("attention", evidence.large_logits(0), "encoder.layers.0")
def embeddings_scaled_by_the_width(trial):
    model = Encoder()
    nn.init.normal_(model.embed.weight, std=32)
    return fit(trial, model, adamw(model, 1e-3), supervised(model, data.text()), 110, clip=1)


@fault("attention", evidence.large_logits(2), "blocks.2.attention", begins=50)
def temperature_falls_to_nearly_zero(trial):
    model = GPT(fused=False)
    attention = model.blocks[2].attention
    loss_at = with_event(
        supervised(model, data.text()), 50, lambda: setattr(attention, "scale", 100)
    )
    return fit(trial, model, adamw(model, 1e-3), loss_at, 210, clip=1)


@fault("attention", evidence.large_logits(1), "model.layers.1.self_attn")
def quantised_projections_loaded_without_scales(trial):
    model = hugging_face("llama")
    attention = model.model.layers[1].self_attn
    with torch.no_grad():
        for weight in (attention.q_proj.weight, attention.k_proj.weight):
            weight.copy_((7 * weight / weight.abs().max()).round())
    return fit(trial, model, adamw(model), causal(model, data.text()), 110, clip=1)
