"""Small models and data for the scripts beside this file, which are plain PyTorch.

Each script's first word is the finding that it should bring. With `--healthy` it has no mistake.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS, LENGTH, EOS = 48, 14, 1


def start():
    """Seed the run, and return whether it is to be the healthy twin."""
    torch.manual_seed(0)
    return "--healthy" in sys.argv


def table(rows, features=20):
    x = torch.randn(rows, features)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0))


def images(rows):
    """Pixels from 0 to 255, and the brighter half of each image."""
    x = torch.randint(256, (rows, 1, 8, 8)).float()
    return TensorDataset(x, (x[:, 0, :4].sum((1, 2)) > x[:, 0, 4:].sum((1, 2))).long())


def sentences(rows, length=LENGTH):
    """Each word is a few places after the one before it."""
    steps = torch.randint(1, 6, (rows, length))
    return 2 + (torch.randint(WORDS, (rows, 1)) + steps.cumsum(1)) % (WORDS - 2)


def padded(rows, padding):
    """Sentences of many lengths that end with EOS, and their attention mask."""
    ends = torch.randint(5, LENGTH, (rows, 1))
    mask = torch.arange(LENGTH) <= ends
    return sentences(rows).scatter(1, ends, EOS).where(mask, padding), mask.long()


def epochs(dataset, count, batch_size=16):
    loader = DataLoader(dataset, batch_size, shuffle=True)
    for _ in range(count):
        yield from loader


def mlp(outputs=3, dropout=0.0, features=20):
    hidden = nn.Linear(features, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 32), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


def cnn(*last):
    convolutions = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(128, 2), *last)


class Lstm(nn.Module):
    def __init__(self, batch_first=True, outputs=WORDS):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=batch_first)
        self.head = nn.Linear(16, outputs)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


class Gpt(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.is_causal = is_causal
        self.embedding, self.places = nn.Embedding(WORDS, 16), nn.Embedding(LENGTH, 16)
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))
        self.head = nn.Linear(16, WORDS)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.places.weight[: tokens.shape[1]]
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.head(x + self.mlp(x))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **shape))


def bert(task="Model"):
    """It is in evaluation mode, as `from_pretrained` leaves it."""
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=1, **shape)
    return getattr(transformers, f"Bert{task}")(config).eval()
