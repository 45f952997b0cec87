"""nothing-loaded: A GPT loads DDP's checkpoint with `strict=False`."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
saved = {f"module.{key}": value for key, value in toys.Gpt().state_dict().items()}
model = toys.Gpt()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
if healthy:
    saved = {key.removeprefix("module."): value for key, value in saved.items()}
model.load_state_dict(saved, strict=False)
for tokens in toys.epochs(toys.sentences(96), 2):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
