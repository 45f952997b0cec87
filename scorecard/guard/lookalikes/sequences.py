"""Models of sequences whose targets are not simply the next token."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.guard.lookalikes.loop import fit, next_token_loss
from scorecard.guard.scripts import toys


def _batches():
    return toys.epochs(toys.sentences(112), 1)


def heads_that_look_further(watch, tally):
    """A second head that predicts the token after the next"""

    class TwoHeads(nn.Sequential):
        def forward(self, tokens):
            return [head(tokens) for head in self]

    model = TwoHeads(toys.Gpt(), toys.Gpt())

    def loss(tokens):
        return sum(next_token_loss(x, tokens, ahead) for ahead, x in enumerate(model(tokens), 1))

    fit(model, watch, loss, _batches())


def masked_language_model(watch, tally):
    """BERT's masked language modelling, padded with EOS"""
    model = toys.bert("ForMaskedLM").train()

    def loss(_):
        tokens, mask = toys.padded(16, padding=toys.EOS)
        is_hidden = (torch.rand(tokens.shape) < 0.3) & (tokens != toys.EOS)
        inputs, labels = tokens.masked_fill(is_hidden, 0), tokens.where(is_hidden, -100)
        return model(input_ids=inputs, attention_mask=mask, labels=labels).loss

    fit(model, watch, loss, range(7))


def autoencoder(watch, tally):
    """An autoencoder of tokens, which looks both ways"""
    model = toys.Gpt(is_causal=False)
    fit(model, watch, lambda x: F.cross_entropy(model(x).transpose(1, 2), x), _batches())


def encoder_decoder(watch, tally):
    """A T5 that copies, and whose targets are longer than its padded sources"""
    from transformers import T5Config, T5ForConditionalGeneration

    shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=toys.WORDS, decoder_start_token_id=0, **shape)
    model = T5ForConditionalGeneration(config)

    def loss(index):
        tokens, mask = toys.padded(16, padding=0)
        labels = tokens.where(mask == 1, toys.sentences(16) if index % 2 else -100)
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    fit(model, watch, loss, range(7))


def shifts_inside(watch, tally):
    """An LSTM that shifts its input inside, so its targets are the tokens that it is given"""

    class Shifting(nn.Sequential):
        def forward(self, tokens):
            return self[0](F.pad(tokens[:, :-1], (1, 0)))

    model = Shifting(toys.Lstm())
    fit(model, watch, lambda x: F.cross_entropy(model(x).transpose(1, 2), x), _batches())


def masked_prompts(watch, tally):
    """A Llama with masked prompts, padded on the left with EOS, whose last EOS is labelled"""
    model = toys.llama()

    def loss(_):
        tokens, mask = (part.flip(1) for part in toys.padded(16, padding=toys.EOS))
        tokens[:, -1] = toys.EOS
        labels = tokens.where(mask.cumsum(1) > 3, -100)
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    fit(model, watch, loss, range(7))


def time_first(watch, tally):
    """An LSTM that is given time first, as it expects"""
    model = toys.Lstm(batch_first=False)
    fit(model, watch, lambda x: next_token_loss(model(x.T).transpose(0, 1), x), _batches())


def experts_with_a_capacity(watch, tally):
    """A causal model whose experts drop the tokens beyond their capacity"""

    class Limited(nn.Linear):
        def forward(self, x):
            scores = x[..., 0].flatten()
            return super().forward(x) * (scores.softmax(0) * (scores >= scores.median())).view(
                *x.shape[:2], 1
            )

    model = toys.Gpt()
    model.mlp = Limited(16, 16)
    fit(model, watch, lambda x: next_token_loss(model(x), x), _batches())
