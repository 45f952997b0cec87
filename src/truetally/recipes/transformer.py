"""The parts of a pre-norm transformer: embeddings, attention and the encoder."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetally.recipes.options import EncoderOptions
from truetally.recipes.vocabulary import PAD, Ids
from truetally.speed import transformer_flops


def to_device(ids: Ids, device: torch.device) -> Tensor:
    """Copy ids to `device` without waiting for it."""
    tensor = torch.from_numpy(ids)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def matrix_weights(module: nn.Module) -> int:
    """How many of a module's weights take part in matrix products."""
    return sum(part.weight.numel() for part in module.modules() if isinstance(part, nn.Linear))


def visible(ids: Tensor) -> Tensor:
    """The attention mask that hides padding."""
    return (ids != PAD)[:, None, None, :]


@dataclass(frozen=True)
class Memory:
    """What attention looks at: keys and values of shape (row, head, position, channel)."""

    keys: Tensor
    values: Tensor
    mask: Tensor | None = None

    def select(self, rows: Tensor) -> "Memory":
        mask = None if self.mask is None else self.mask[rows]
        return Memory(self.keys.index_select(0, rows), self.values.index_select(0, rows), mask)

    def then(self, later: "Memory") -> "Memory":
        """Append positions. Neither side may have a mask."""
        return Memory(
            torch.cat([self.keys, later.keys], dim=2), torch.cat([self.values, later.values], dim=2)
        )


class Embedding(nn.Module):
    """Token vectors plus sinusoids, which put no limit on the length."""

    def __init__(self, vocabulary_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.randn(vocabulary_size, self.width) / math.sqrt(self.width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, first_position: int = 0) -> Tensor:
        positions = torch.arange(first_position, first_position + ids.size(1), device=ids.device)
        frequencies = 1e-4 ** (torch.arange(0, self.width, 2, device=ids.device) / self.width)
        angles = positions[:, None] * frequencies
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)[:, : self.width]
        tokens = F.embedding(ids, self.weight) * math.sqrt(self.width)
        states: Tensor = self.dropout(tokens + sinusoids)
        return states


class Attention(nn.Module):
    """Multi-head attention, in two halves so that a `Memory` can be computed once and kept."""

    def __init__(self, width: int, heads: int, memory_width: int | None = None) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(memory_width or width, 2 * width)
        self.output = nn.Linear(width, width)

    def remember(self, states: Tensor, mask: Tensor | None = None) -> Memory:
        both = self.key_value(states).unflatten(2, (2, *self.head_shape))
        keys, values = both.permute(2, 0, 3, 1, 4)
        return Memory(keys, values, mask)

    def forward(self, states: Tensor, memory: Memory, causal: bool = False) -> Tensor:
        # Consecutive rows of `states` may share a row of `memory`, as a sentence's beams share
        # its source. They become further queries, which spares a copy of the memory for each.
        queries = self.query(states).view(len(memory.keys), -1, *self.head_shape).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(
            queries, memory.keys, memory.values, attn_mask=memory.mask, is_causal=causal
        )
        output: Tensor = self.output(mixed.transpose(1, 2).reshape(states.shape))
        return output


class FeedForward(nn.Sequential):
    """The position-wise block, with its norm and dropout."""

    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__(
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, width),
            nn.Dropout(dropout),
        )


class EncoderLayer(nn.Module):
    def __init__(self, options: EncoderOptions) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(options.encoder_embed_dim)
        self.attention = Attention(options.encoder_embed_dim, options.encoder_attention_heads)
        self.dropout = nn.Dropout(options.dropout)
        self.feed_forward = FeedForward(
            options.encoder_embed_dim, options.encoder_ffn_embed_dim, options.dropout
        )

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        normed = self.norm(states)
        states = states + self.dropout(
            self.attention(normed, self.attention.remember(normed, mask))
        )
        output: Tensor = states + self.feed_forward(states)
        return output


class Encoder(nn.Module):
    """Padded ids to one vector for each position."""

    def __init__(self, vocabulary_size: int, options: EncoderOptions) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary_size, options.encoder_embed_dim, options.dropout)
        self.layers = nn.ModuleList(EncoderLayer(options) for _ in range(options.encoder_layers))
        self.norm = nn.LayerNorm(options.encoder_embed_dim)
        self._matrix_weights = matrix_weights(self)

    def flops(self, rows: int, length: int) -> int:
        """The FLOPs of a forward and a backward pass over ids of this shape."""
        return int(
            transformer_flops(
                rows * length,
                parameters=self._matrix_weights,
                layers=len(self.layers),
                width=self.embedding.width,
                length=length,
            )
        )

    def forward(self, ids: Tensor) -> Tensor:
        states, mask = self.embedding(ids), visible(ids)
        for layer in self.layers:
            states = layer(states, mask)
        output: Tensor = self.norm(states)
        return output
