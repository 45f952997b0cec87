"""masked-eos: A Llama pads with EOS, and masks the labels by the padding id."""

import torch
import toys

healthy = toys.start()
model = toys.llama()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    tokens, mask = toys.padded(8, padding=toys.EOS)
    labels = tokens.masked_fill(mask == 0 if healthy else tokens == toys.EOS, -100)
    loss = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
