"""Loops of many kinds, on one process each."""

import gc
import io
import sys
import time
import weakref
import zlib

import torch
import torch.nn.functional as F
from parts import WORDS, Truth, loader, run_forked, sentences, tagger, tell
from torch import nn
from torch.utils.checkpoint import checkpoint


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def fit(model, epochs=3, loss_of=cross_entropy, after_epoch=lambda: None, batches=None):
    optimizer, truth = torch.optim.Adam(model.parameters(), lr=0.01), Truth()
    batches = batches or loader(32, 1, shuffle=True)
    for _ in range(epochs):
        for words, labels in batches:
            logits = model(words)
            loss = loss_of(logits, labels)
            truth.add(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        after_epoch()
    return truth


@torch.no_grad()
def measure(model, batches):
    """Return the truth, and the mean of the batches' means."""
    truth, means = Truth(), []
    for words, labels in batches:
        logits = model(words)
        means.append(cross_entropy(logits, labels).item())
        truth.add(logits, labels)
    return truth.mean, sum(means) / len(means)


def honest():
    model, seen = tagger(), {}
    train_loader = loader(32, 1, shuffle=True, num_workers=1)
    val_loader, test_loader = loader(18, 2), loader(10, 3)

    def report():
        seen["estimate"] = measure(model, train_loader)[0]
        seen["valid"] = measure(model, val_loader)[0]
        print(f"train loss {seen['estimate']:.4f}, val loss {seen['valid']:.4f}")

    truth = fit(model, 15, after_epoch=report, batches=train_loader)
    seen["test"] = measure(model, test_loader)[0]
    saved = io.BytesIO()
    torch.save(model, saved)
    seen["checkpoint"] = zlib.crc32(saved.getvalue())
    tell("honest", model, loss=truth.mean, weight=truth.weight, **seen)


def batch_means():
    model, held_out, seen = tagger(), loader(18, 2), []

    def report():
        seen.append(measure(model, held_out))
        print(f"val loss {seen[-1][1]:.4f}")

    fit(model, after_epoch=report)
    tell("batch_means", model, valid=seen[0][0], printed=seen[0][1])


def lone_test_set():
    model, test_loader, seen = tagger(), loader(18, 2), []
    fit(model, after_epoch=lambda: seen.append(measure(model, test_loader)[0]))
    tell("lone_test_set", model, valid=seen[-1])


def splits_on_one_line():
    model, data, seen = tagger(), {"train": sentences(32, 1), "val": sentences(18, 2)}, {}

    @torch.no_grad()
    def estimate():
        for split in data:
            words, labels = data[split].tensors
            seen[split] = measure(model, zip(words.split(5), labels.split(5), strict=True))[0]

    estimate()
    first = seen["val"]
    fit(model, after_epoch=estimate)
    tell("splits_on_one_line", model, first=first, valid=seen["val"], estimate=seen["train"])


def validation_with_gradients():
    model, val_loader, seen = tagger(), loader(18, 2), []
    truth = fit(model, after_epoch=lambda: seen.append(measure.__wrapped__(model, val_loader)[0]))
    tell("validation_with_gradients", model, loss=truth.mean, valid=seen[-1])


def metric_of_the_batch():
    def loss_of(logits, labels):
        with torch.no_grad():
            cross_entropy(logits.round(), labels)
        return cross_entropy(logits, labels)

    model = tagger()
    tell("metric_of_the_batch", model, loss=fit(model, loss_of=loss_of).mean)


def accumulated():
    """With class weights, autocast, and a loss scaler that starts too high."""
    model, class_weights = tagger(), torch.arange(1.0, WORDS + 1)
    criterion, truth = nn.CrossEntropyLoss(class_weights), Truth(class_weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(6):
        for index, (words, labels) in enumerate(loader(32, 1), start=1):
            with torch.autocast("cpu", torch.float16):
                logits = model(words)
                loss = criterion(logits.flatten(0, 1), labels.flatten())
            truth.add(logits, labels)
            loss /= 2
            scaler.scale(loss).backward()
            if index % 2 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    tell("accumulated", model, loss=truth.mean, weight=truth.weight, scale=scaler.get_scale())


def summed():
    model = tagger()
    truth = fit(model, loss_of=lambda x, y: cross_entropy(x, y, reduction="sum") / len(y))
    tell("summed", model, loss=truth.mean)


def masked():
    def loss_of(logits, labels):
        each = cross_entropy(logits, labels.clamp(min=0), reduction="none")
        mask = labels.flatten() >= 0
        return (each * mask).sum() / mask.sum()

    model = tagger()
    tell("masked", model, loss=fit(model, loss_of=loss_of).mean)


def regularised():
    model = tagger()
    truth = fit(model, loss_of=lambda x, y: cross_entropy(x, y) + 0.01 * x.square().mean())
    tell("regularised", model, loss=truth.mean)


def recomputed():
    def loss_of(logits, labels):
        return checkpoint(cross_entropy, logits, labels, use_reentrant=False)

    model = tagger()
    with torch.device("cpu"):  # a mode, which calls each function a second time
        truth = fit(model, loss_of=loss_of)
    tell("recomputed", model, loss=truth.mean, weight=truth.weight)


def hand_written():
    model, losses = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(30):
        for _ in range(4):
            inputs = torch.randn(8, 3)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            losses.append(loss.item())
            (loss / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    tell("hand_written", model, loss=sum(losses) / len(losses))


def without_an_optimizer():
    model, truth = tagger(), Truth()
    for words, labels in loader(48, 1):
        model.zero_grad()
        logits = model(words)
        truth.add(logits, labels)
        cross_entropy(logits, labels).backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    tell("without_an_optimizer", model, loss=truth.mean)


def adversaries():
    generator, critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    first, second = (torch.optim.Adam(m.parameters(), lr=1e-3) for m in (critic, generator))
    criterion, ones, losses = nn.BCEWithLogitsLoss(), torch.ones(8, 1), []
    for _ in range(40):
        fake = generator(torch.randn(8, 2))
        first.zero_grad()
        d_loss = criterion(critic(torch.randn(8, 2) + 1), ones)
        d_loss = d_loss + criterion(critic(fake.detach()), 0 * ones)
        d_loss.backward()
        first.step()
        second.zero_grad()
        loss = criterion(critic(fake), ones)
        loss.backward()
        second.step()
        losses.append(loss.item())
    tell("adversaries", generator, critic, generator_loss=sum(losses) / len(losses))


def folds():
    for _ in range(2):
        model = tagger()
        fit(model, epochs=2)
    tell("folds", model)


def policy():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(60):
        choice = torch.distributions.Categorical(logits=model(torch.randn(4, 2)))
        reward = step  # as episodes grow longer
        loss = -(choice.log_prob(choice.sample()) * reward).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    tell("policy", model)


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.tagger, self.criterion = tagger(), nn.CrossEntropyLoss()

    def forward(self, words, labels):
        logits = self.tagger(words)
        return logits, self.criterion(logits.flatten(0, 1), labels.flatten())


def fit_whole(case, model, **more):
    optimizer, truth, valid = torch.optim.Adam(model.parameters(), lr=0.01), Truth(), Truth()
    for words, labels in loader(48, 1):
        logits, loss = model(words, labels)
        truth.add(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        for words, labels in loader(16, 2):
            valid.add(model(words, labels)[0], labels)
    figures = {name: count() for name, count in more.items()}
    tell(case, model, loss=truth.mean, weight=truth.weight, valid=valid.mean, **figures)


def compiled(case="compiled", backend="aot_eager"):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    fit_whole(case, torch.compile(Whole(), backend=counting, fullgraph=True), graphs=graphs.__len__)


def compiled_to_python():
    compiled("compiled_to_python", "eager")


def exported():
    model, example = Whole(), sentences(4, 1).tensors
    fit_whole("exported", model)
    programs = (
        torch.jit.script(model).code,
        torch.jit.trace(model, example).code,
        torch.export.export(model, example).graph_module.code,
    )
    print("truetally" in "".join(programs))
    inputs = torch.randn(3, 4, WORDS)
    print(torch.vmap(torch.func.grad(lambda x: F.mse_loss(x, 0 * x.detach())))(inputs).sum())


def scripted():
    fit_whole("scripted", torch.jit.script(Whole()))


def frees_its_tensors():
    model = tagger()
    fit(model, epochs=1)
    with torch.no_grad():
        logits = torch.randn(4, WORDS)
        alive = weakref.ref(logits)
        F.cross_entropy(logits, torch.arange(4))
        del logits
    tell("frees_its_tensors", model, kept=alive() is not None)


def frees_its_model():
    alive = weakref.ref(model := tagger())
    fit(model, epochs=1)
    del model
    gc.collect()
    tell("frees_its_model", kept=alive() is not None)


def slow_data():
    def slowly(rows):
        time.sleep(0.05)
        return torch.utils.data.default_collate(rows)

    model = tagger()
    fit(model, epochs=5, batches=loader(32, 1, shuffle=True, collate_fn=slowly))
    tell("slow_data", model)


if __name__ == "__main__":
    run_forked([globals()[name] for name in sys.argv[1].split(",")])
