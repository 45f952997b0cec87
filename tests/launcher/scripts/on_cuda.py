"""A loop on the GPU, or on its stand-in, that refuses any wait for the device while it trains."""

import devices
import torch
import torch.nn.functional as F
from parts import Truth, loader, seed, tagger, tell

devices.use_cuda()
seed()
model, seen = tagger().cuda(), {"loss": [], "valid": []}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, fused=True)
class_weights = torch.arange(1.0, 9.0)
weights = class_weights.cuda()


def loss_of(batch, kept):
    words, labels = (part.pin_memory().to("cuda", non_blocking=True) for part in batch)
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(words)
    kept.append((logits.detach(), batch[1]))
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), weights)


def epoch():
    for batch in loader(32, 1, shuffle=True):
        optimizer.zero_grad()
        loss_of(batch, seen["loss"]).backward()
        optimizer.step()
    seen["valid"].clear()
    with torch.no_grad():
        for batch in loader(18, 2):
            loss_of(batch, seen["valid"])


epoch()
with devices.never_waiting():
    for _ in range(14):
        epoch()
truths = {name: Truth(class_weights) for name in seen}
for name, batches in seen.items():
    for logits, labels in batches:
        truths[name].add(logits.cpu(), labels)
peak = torch.cuda.max_memory_allocated()
tell("on_cuda", model, peak=peak, **{name: truth.mean for name, truth in truths.items()})
