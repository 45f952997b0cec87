"""padding-in-loss: A Llama's labels keep their padding."""

import torch
import toys

healthy = toys.start()
model = toys.llama()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    tokens, mask = toys.padded(8, padding=0)
    labels = tokens.masked_fill(mask == 0, -100) if healthy else tokens
    loss = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
