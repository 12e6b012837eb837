"""Small models, written in the several ways that people write them."""

from collections import OrderedDict
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from .data import CHARACTERS


def mlp(*widths, activation=nn.ReLU):
    """fc0, act0, fc1, act1 and so on, then head."""
    layers = OrderedDict()
    for index, (inputs, outputs) in enumerate(pairwise(widths[:-1])):
        layers[f"fc{index}"] = nn.Linear(inputs, outputs)
        layers[f"act{index}"] = activation()
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(*widths[-2:])))


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def initialise(model, init, *arguments):
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            init(module.weight, *arguments)
    return model


class FunctionalMLP(nn.Module):
    def __init__(self, *widths, activation=F.relu):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths[:-1]))
        self.head = nn.Linear(*widths[-2:])
        self.activation = activation

    def forward(self, x):
        for layer in self.layers:
            x = self.activation(layer(x))
        return self.head(x)


class LeNet(nn.Module):
    def __init__(self, channels=1, classes=10, activation=F.relu):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 16, 3, stride=2, padding=1)
        self.fc = nn.Linear(16 * 4 * 4, 48)
        self.head = nn.Linear(48, classes)
        self.activation = activation

    def forward(self, x):
        x = self.activation(self.conv2(self.activation(self.conv1(x))))
        return self.head(self.activation(self.fc(x.flatten(1))))


class Residual(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.norm1 = norm(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.norm2 = norm(width)

    def forward(self, x):
        return self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


class ResNet(nn.Module):
    def __init__(self, depth=3, width=16, norm=nn.BatchNorm2d, channels=1, classes=10):
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Residual(width, norm) for _ in range(depth)))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Recurrent(nn.Module):
    """Classifies a sequence by the last output of one of torch's recurrent layers."""

    def __init__(self, rnn, classes=10):
        super().__init__()
        self.rnn = rnn
        self.head = nn.Linear(rnn.hidden_size, classes)

    def forward(self, x):
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])


class Cell(nn.Module):
    def __init__(self, inputs, width, activation):
        super().__init__()
        self.read = nn.Linear(inputs, width)
        self.recur = nn.Linear(width, width, bias=False)
        self.activation = activation

    def forward(self, x, state):
        return self.activation(self.read(x) + self.recur(state))


class Elman(nn.Module):
    def __init__(self, inputs=8, width=48, activation=torch.tanh):
        super().__init__()
        self.cell = Cell(inputs, width, activation)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        state = x.new_zeros(len(x), self.head.in_features)
        for row in x.unbind(1):
            state = self.cell(row, state)
        return self.head(state)


class CharacterRNN(nn.Module):
    def __init__(self, rnn=nn.LSTM, layers=1, **embedding):
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, 24, **embedding)
        self.rnn = rnn(24, 48, layers, batch_first=True)
        self.head = nn.Linear(48, CHARACTERS)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


class Attention(nn.Module):
    """Causal. With `fused` off it is spelt out, and hides padding too."""

    def __init__(self, width, fused, heads=2):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads, self.fused, self.scale = heads, fused, (width // heads) ** -0.5

    def forward(self, x, padding):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = q @ k.transpose(-2, -1) * self.scale
            scores = scores.masked_fill(future | padding[:, None, None], -torch.inf)
            mixed = F.softmax(scores, dim=-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(F.relu(self.up(x)))


class Block(nn.Module):
    def __init__(self, width, fused, norm):
        super().__init__()
        self.norm1 = norm(width)
        self.attention = Attention(width, fused)
        self.norm2 = norm(width)
        self.mlp = FeedForward(width)

    def forward(self, x, padding):
        x = x + self.attention(self.norm1(x), padding)
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, depth=3, width=32, fused=True, norm=nn.LayerNorm, block=Block):
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, width)
        self.position = nn.Embedding(64, width)
        self.blocks = nn.ModuleList(block(width, fused, norm) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CHARACTERS)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1]))
        for block in self.running_blocks():
            x = block(x, tokens == 0)
        return self.head(self.norm(x))

    def running_blocks(self):
        return self.blocks


class Encoder(nn.Module):
    """A causal language model made of torch's own transformer layers."""

    def __init__(self, depth=2, width=32, **options):
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, width)
        self.position = nn.Parameter(torch.zeros(64, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True, **options)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head = nn.Linear(width, CHARACTERS)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        padding = torch.zeros(tokens.shape).masked_fill(tokens == 0, -torch.inf)
        x = self.embed(tokens) + self.position[: tokens.shape[1]]
        return self.head(self.encoder(x, mask, padding))


def hugging_face(family, task="CausalLM", depth=2, **options):
    """A small model of a family such as "gpt2", with new weights."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=CHARACTERS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=depth,
        num_attention_heads=2,
        max_position_embeddings=64,
        bos_token_id=1,
        eos_token_id=2,
        **options,
    )
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
