"""Fine-tunes distilgpt2 with `TallyTrainer`, and sets the stock `eval_loss` beside the true one.

    python examples/transformers_distilgpt2.py
    torchrun --nproc-per-node 2 examples/transformers_distilgpt2.py

The text is the language reference that comes with Python, one paragraph a sample.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from truetally.integrations.transformers import TallyTrainer

MODEL = "distilbert/distilgpt2"


def paragraphs():
    found = {" ".join(part.split()) for page in topics.values() for part in page.split("\n\n")}
    prose = sorted(part for part in found if part[:1].isalpha() and " " in part)
    random.Random(0).shuffle(prose)
    return prose


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", default="runs/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=10, help="paragraphs to evaluate on")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    samples = [tokenizer(text, truncation=True, max_length=48) for text in paragraphs()]
    args = TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
    )
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(MODEL),
        "args": args,
        "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
        "train_dataset": samples[options.held_out :],
        "eval_dataset": samples[: options.held_out],
    }

    trainer = TallyTrainer(**parts)  # the one changed line
    trainer.train()

    stock = Trainer(**parts)
    for each in (stock, trainer):
        each.remove_callback(PrinterCallback)
    lines = ["", "batch size  stock eval_loss  true eval_loss"]
    for size in (1, 3, options.held_out):
        args.per_device_eval_batch_size = size
        theirs, ours = (each.evaluate()["eval_loss"] for each in (stock, trainer))
        lines.append(f"{size:10}  {theirs:15.4f}  {ours:14.4f}")
    everything = parts["data_collator"](parts["eval_dataset"]).to(args.device)
    with torch.no_grad():
        direct = parts["model"](**everything).loss
    lines.append(f"\nThe model's own loss, on one batch of everything: {direct:.4f}")
    if trainer.is_world_process_zero():
        print(*lines, f"The run log is in {options.out}.", sep="\n")


if __name__ == "__main__":
    main()
