"""An Accelerate loop whose figures travel in `save_state`, and survive a resume.

accelerate launch examples/accelerate_loop.py --epochs 2
accelerate launch examples/accelerate_loop.py --epochs 4 --resume
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import truetally as tt

VOCABULARY, PADDING = 16, -100


def counting_sequences(count):
    """Each token is the one before it plus 1, so there is something to learn."""
    starts, lengths = torch.randint(VOCABULARY, (count,)), torch.randint(2, 30, (count,))
    return [(s + torch.arange(n)) % VOCABULARY for s, n in zip(starts, lengths, strict=True)]


def collate(sequences):
    tokens = pad_sequence(sequences, batch_first=True, padding_value=PADDING)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:]


def loss_of(model, tally, inputs, labels):
    loss = cross_entropy(model(inputs).transpose(1, 2), labels, ignore_index=PADDING)
    count = (labels != PADDING).sum()
    tally.loss("loss", loss, weight=count)
    tally.rate("tokens", count)
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/counting"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    set_seed(0)
    train, held_out = counting_sequences(96), counting_sequences(25)
    model = torch.nn.Embedding(VOCABULARY, VOCABULARY)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = DataLoader(train, batch_size=8, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    # Not prepared, since a prepared loader repeats samples to even the ranks out.
    validation = DataLoader(held_out, 8, sampler=tt.ExactSampler(held_out), collate_fn=collate)

    with tt.Tally(options.out) as tally:  # after the Accelerator, which starts the ranks
        accelerator.register_for_checkpointing(tally)
        if options.resume:
            accelerator.load_state(options.out / "checkpoint")
        step = tally.total().step
        for _ in range(step // len(loader), options.epochs):
            for batch in loader:
                with tally.step():
                    accelerator.backward(loss_of(model, tally, *batch))
                    optimizer.step()
                    optimizer.zero_grad()
                step += 1
            # Unwrapped, since ranks may differ in their number of batches.
            alone = accelerator.unwrap_model(model)
            with tally.phase("valid"), torch.no_grad():
                for batch in validation:
                    loss_of(alone, tally, *(part.to(accelerator.device) for part in batch))
            tally.flush(step)  # between flushes, call tally.share() before saving
            accelerator.save_state(options.out / "checkpoint")
        run = tally.total()
    accelerator.print(f"loss {run['loss']:.6f} over {run['tokens']} tokens in {run.step} steps")
    accelerator.end_training()


if __name__ == "__main__":
    main()
