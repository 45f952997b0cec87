"""partial-eval-mode: A pretrained BERT stays in evaluation mode under a new head."""

import torch
import torch.nn.functional as F
import toys
from torch import nn

healthy = toys.start()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert, self.dropout, self.head = toys.bert(), nn.Dropout(0.1), nn.Linear(16, 2)

    def forward(self, tokens):
        return self.head(self.dropout(self.bert(tokens).pooler_output))


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
if healthy:
    model.train()
for tokens in toys.epochs(toys.sentences(96), 2):
    loss = F.cross_entropy(model(tokens), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
