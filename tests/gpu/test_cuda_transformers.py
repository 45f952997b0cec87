"""The Trainer under CUDA's autocast, whose `log_softmax` is in 16 bits."""

import contextlib

import pytest
import torch
from devices import HAS_A_GPU, never_waiting, on_stand_in, waiting
from torch.nn import functional

pytestmark = pytest.mark.gpu
transformers = pytest.importorskip("transformers")

from accelerate.state import AcceleratorState  # noqa: E402
from integrations.tiny_models import FAMILIES, LENGTHS, make  # noqa: E402

from truetally.integrations.transformers import TallyTrainer, attach  # noqa: E402

NAMES = "llama", "masked", "t5", "classifier", "tagger", "mixtral"
PRECISIONS = "bf16", "fp16"


def on_cuda(name, folder, cls=TallyTrainer, **options):
    AcceleratorState._reset_state(reset_partial_state=True)  # which remembers a precision
    return make(cls, FAMILIES[name], folder, use_cpu=False, **options)


@contextlib.contextmanager
def losses_of_logits(model, shifted):
    """Yield a list of each label's loss, in float64, from the logits that the model returns."""
    losses = []

    def take(_, args, kwargs, outputs):
        logits, labels = outputs.logits.detach().cpu().double(), kwargs["labels"].cpu()
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shifted else (logits, labels)
        scored = labels != -100
        losses.extend(functional.cross_entropy(logits[scored], labels[scored], reduction="none"))

    with model.register_forward_hook(take, with_kwargs=True):
        yield losses


def in_mixed_precision(folder):
    for name in NAMES:
        for precision in PRECISIONS:
            options = {precision: True, "gradient_accumulation_steps": 2}
            trainer, figures = on_cuda(name, folder, **options), {}
            if name == "mixtral":  # the stand-in has no grouped matrix product
                trainer.model.set_experts_implementation("eager")
            for key, run in [("eval_loss", trainer.evaluate), ("train_loss", trainer.train)]:
                with losses_of_logits(trainer.model, FAMILIES[name].labels == "next") as losses:
                    metrics = run()
                ours = getattr(metrics, "metrics", metrics)[key]
                figures[key] = ours, torch.stack(losses).mean().item()
            yield (name, precision), (trainer.model.device.type, figures)


def by_perplexity(folder):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    options |= {"metric_for_best_model": "perplexity", "learning_rate": 0.01}
    for precision in PRECISIONS:
        weights = []
        for prepare, more in [(lambda t: t, {"metric_for_best_model": None}), (attach, {})]:
            chosen = options | more | {precision: True}
            trainer = prepare(on_cuda("masked", folder, transformers.Trainer, **chosen))
            trainer.train()
            weights.append([weight.tolist() for weight in trainer.model.parameters()])
        logged = [row["eval_perplexity"] for row in trainer.state.log_history if "eval_loss" in row]
        yield ("best", precision), (trainer.state.best_metric, logged, weights)


def overflowing(folder):
    trainer = on_cuda("llama", folder, fp16=True, trainer={"guard": True})
    trainer.accelerator.scaler._init_scale = 2.0**40
    metrics = trainer.train().metrics
    yield "skipped", (metrics, trainer.accelerator.scaler.get_scale(), trainer.guard.findings)


def without_waiting(folder):
    """From the second step on, only the model's own code may wait."""

    def strictly(method):
        def call(*args, **kwargs):
            with never_waiting() if trainer.state.global_step else contextlib.nullcontext():
                return method(*args, **kwargs)

        return call

    def allow(patience):
        return lambda *_: patience.enter_context(waiting()) and None

    for name in ("llama", "masked", "classifier"):
        for steps in (1, 2):
            options = {"bf16": True, "gradient_accumulation_steps": steps}
            trainer, patience = on_cuda(name, folder, **options), contextlib.ExitStack()
            trainer.model.register_forward_pre_hook(allow(patience))
            trainer.model.register_forward_hook(lambda *_, done=patience: done.close())
            trainer.compute_loss = strictly(trainer.compute_loss)
            yield ("waits", name, steps), trainer.train().metrics


def every_case(folder):
    results = {}
    for cases in (in_mixed_precision, by_perplexity, overflowing, without_waiting):
        results.update(cases(folder))
    AcceleratorState._reset_state(reset_partial_state=True)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("runs"))
    return every_case(folder) if HAS_A_GPU else on_stand_in(every_case, folder)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NAMES)
def test_the_losses_are_those_of_the_logits(results, name, precision):
    device, figures = results[name, precision]
    assert device == "cuda"
    for ours, direct in figures.values():
        assert ours == pytest.approx(direct, rel=1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_perplexity_chooses_the_best_model_and_the_weights_are_the_stock_ones(results, precision):
    best, (first, second), (stock, ours) = results["best", precision]
    assert best == second < first and ours == stock


def test_fp16s_skipped_steps_are_counted(results):
    metrics, scale, findings = results["skipped"]
    assert metrics["train_skipped_steps"] == 5 and metrics["train_loss"] < 10
    assert scale == 2.0**35 and not [finding for finding in findings if finding.is_alarm]


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("name", ["llama", "masked", "classifier"])
def test_no_step_after_the_first_waits_for_the_device(results, name, steps):
    metrics = results["waits", name, steps]
    assert metrics["train_tokens"] == sum(LENGTHS)
    assert ("train_perplexity" in metrics) == (name != "classifier")
