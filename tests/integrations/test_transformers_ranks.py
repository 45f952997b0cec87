"""The same figures on any number of ranks. Each world runs every case, as it is slow to start."""

import contextlib
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import sacrebleu
import torch
import transformers
from integrations.tiny_models import (
    FAMILIES,
    LENGTHS,
    Words,
    arguments,
    close,
    collate,
    make,
)
from integrations.trainer_ranks import in_world, told

import truetally as tt
from truetally.integrations.transformers import TallyMixin, TallyTrainer, attach, internals

BATCH_SIZES = (1, 2, 3, 10)
LLAMA, T5 = FAMILIES["llama"], FAMILIES["t5"]


class Translator(TallyMixin, transformers.Seq2SeqTrainer):
    pass


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def squared_logits(logits, labels):
    return logits.square().mean(-1)[labels != -100]


def count_labels(batch):
    return (batch["labels"] != -100).sum()


class OwnLoss(TallyTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        self.tally.sum("rows", len(labels))
        if self.args.process_index == self.args.world_size - 1:
            self.tally.max("last_rank", self.args.process_index)
        loss = squared_logits(outputs.logits, labels).mean()
        return (loss, outputs) if return_outputs else loss


def families(folder):
    for name, family in FAMILIES.items():
        # With a learning rate of 0, an epoch's loss is that of the untouched model.
        trainer = make(TallyTrainer, family, folder, learning_rate=0, gradient_accumulation_steps=2)
        for size in BATCH_SIZES:
            trainer.args.per_device_eval_batch_size = size
            yield ("eval", name, size), trainer.evaluate()
        yield ("train", name), trainer.train().metrics


def resume(folder):
    # Older Trainers load a CPU rank's optimizer onto "cpu:0", which torch does not know.
    torch.serialization.register_package(
        11, lambda _: None, lambda s, at: s if at == "cpu:0" else None
    )
    options = {"num_train_epochs": 3, "learning_rate": 0.05, "per_device_train_batch_size": 1}
    options |= {"save_strategy": "steps", "save_steps": 5, "logging_steps": 3}
    options |= {"eval_strategy": "steps", "eval_steps": 4}
    for name, checkpoint in [("straight", None), ("resumed", f"{folder}/checkpoint-5")]:
        trainer = make(TallyTrainer, LLAMA, folder, **options)
        result = trainer.train(checkpoint)
        losses = [(r["step"], r["loss"]) for r in trainer.state.log_history if "loss" in r]
        logged = tt.read(folder).total() if trainer.is_world_process_zero() else None
        yield name, (result, losses, logged)


def weights(folder):
    options = {"learning_rate": 0.05, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1}
    for cls in (transformers.Trainer, TallyTrainer):
        model = FAMILIES["gpt2"].model(resid_pdrop=0.3)
        # Some models draw random numbers even in evaluation.
        model.register_forward_pre_hook(lambda *_: torch.rand(1) is None or None)
        make(cls, FAMILIES["gpt2"], folder, model=model, **options).train()
        yield cls.__name__, [p.tolist() for p in model.parameters()]


def talkative_t5():
    model = T5.model().eval()
    model.generation_config.suppress_tokens = [0, 1]  # untrained, it may say nothing else
    return model


def generation(folder):
    options = {"predict_with_generate": True, "generation_max_length": 9}
    trainer = Translator(
        model=talkative_t5(),
        args=arguments(folder, transformers.Seq2SeqTrainingArguments, **options),
        data_collator=collate,
        processing_class=Words(),
        text_metrics=["bleu", "chrf"],
    )
    yield "generation", trainer.evaluate(T5.data())


def own_losses(folder):
    options = {"learning_rate": 0, "gradient_accumulation_steps": 2}
    data = LLAMA.data(LENGTHS[:6])  # every world divides it, so training repeats no sample
    options |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 4, "data": data}

    def summed(outputs, labels, num_items_in_batch):
        return squared_logits(outputs.logits, labels).sum() / num_items_in_batch

    def mean(outputs, labels, num_items_in_batch):
        return squared_logits(outputs.logits, labels).mean()

    for name, cls, extra in [
        ("subclass", OwnLoss, {}),
        ("mean", TallyTrainer, {"compute_loss_func": mean}),
        ("summed", TallyTrainer, {"compute_loss_func": summed, "loss_uses_num_items": True}),
    ]:
        extra = {"loss_weight": count_labels, **extra}
        trainer = make(cls, LLAMA, folder, trainer=extra, **options)
        yield ("own", name), trainer.evaluate() | trainer.train().metrics
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TallyWarning)
        make(OwnLoss, LLAMA, folder, eval_strategy="epoch", **options).train()
    yield "told", [str(w.message) for w in caught if w.category is tt.TallyWarning]


def others(folder):
    data = LLAMA.data([6] * 7)
    yield "stream", make(TallyTrainer, LLAMA, folder).evaluate(Stream(data))
    smoothed = make(TallyTrainer, LLAMA, folder, label_smoothing_factor=0.2, learning_rate=0)
    yield "smoothed", smoothed.evaluate() | smoothed.train().metrics
    options = {"learning_rate": 0, "average_tokens_across_devices": False}
    yield "local", make(TallyTrainer, LLAMA, folder, **options).train().metrics
    options = {"learning_rate": 0, "per_device_train_batch_size": 16}
    yield "one batch", make(TallyTrainer, LLAMA, folder, **options).train()


def last_batches(folder):
    calls = []

    class Counting(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            calls.append(len(inputs["labels"]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    stock = make(Counting, LLAMA, folder, per_device_eval_batch_size=4)
    stock.evaluate()
    seen_alone = calls.copy()
    yield "counted", (attach(stock).evaluate(), seen_alone, calls[len(seen_alone) :])

    tagger = FAMILIES["tagger"]
    options = {"per_device_eval_batch_size": 4, "trainer": {"loss_weight": count_labels}}
    predicted = [make(TallyTrainer, tagger, folder, **options).predict(tagger.data())]
    del options["trainer"]
    predicted.append(make(transformers.Trainer, tagger, folder, **options).predict(tagger.data()))
    yield "predicted", [p.predictions.tolist() for p in predicted]

    # The last rank's only batch has one real sample, and one row for all of its samples.
    size = arguments(folder).world_size
    data = [{"input_ids": s["input_ids"].tolist()} for s in LLAMA.data([5] * (2 * size - 1))]
    flat = make(TallyTrainer, LLAMA, folder, data=data, per_device_eval_batch_size=2)
    flat.data_collator = transformers.DataCollatorWithFlattening()
    with told() as messages:
        flat.evaluate()
    yield "flattened", messages


class Echo(torch.nn.Module):
    """Its samples are their own losses."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, labels):
        return {"loss": (self.weight * labels).mean(), "logits": labels}


def echoing(folder, values, step=lambda trainer, rows: rows.mean()):
    class Echoing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = step(self, outputs["logits"])
            return (loss, outputs) if return_outputs else loss

    args = arguments(folder, per_device_eval_batch_size=2)
    trainer = Echoing(Echo(), args, eval_dataset=[{"labels": float(v)} for v in values])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def steps_that_gather(folder):
    def gathers(trainer, rows):
        trainer.accelerator.gather(rows)
        return rows.mean()

    def draws(trainer, rows):
        return gathers(trainer, rows + 0 * torch.rand(len(rows)))

    def needs_two_rows(trainer, rows):
        return rows[0] / 2 + rows[1] / 2

    def of_all_ranks(trainer, rows):
        return trainer.accelerator.gather(rows).mean()

    for step in (gathers, draws, needs_two_rows, of_all_ranks):
        outcomes = []
        for prepare in (lambda t: t, lambda t: attach(t, loss_weight=lambda b: len(b["labels"]))):
            trainer = prepare(echoing(folder, [1, 2, 3] if step is gathers else range(7), step))
            with told() as messages, contextlib.suppress(IndexError):  # alone, the last has one row
                predicted = trainer.predict(trainer.eval_dataset)
                figures = predicted.predictions.tolist(), torch.rand(1).item()
                outcomes.append((predicted.metrics["test_loss"], figures, messages))
        yield step.__name__, outcomes


def changed_accelerate(folder):
    stock = make(transformers.Trainer, LLAMA, folder).evaluate()["eval_loss"]
    for name in ("DataLoaderShard", "IterableDatasetShard", "BatchSamplerShard"):
        rest = {key: value for key, value in vars(internals.data_loader).items() if key != name}
        with (
            told() as messages,
            mock.patch.object(internals, "data_loader", SimpleNamespace(**rest)),
        ):
            yield name, (stock, make(TallyTrainer, LLAMA, folder).evaluate()["eval_loss"], messages)


def dropped_samples(folder):
    options = {"per_device_eval_batch_size": 3, "dataloader_drop_last": True}
    with told() as messages:
        metrics = make(TallyTrainer, LLAMA, folder, **options).evaluate()
    yield "dropped", (metrics, messages)


def context_parallel(folder):
    """Its attention does not run on a CPU, so the ranks only get the same batch, as under it."""

    class Shared(TallyTrainer):
        def get_cp_size(self):
            return self.args.world_size

        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=collate)

    yield "shared batch", make(Shared, LLAMA, folder, data=LLAMA.data([4, 4])).train().metrics


def every_case(rank, folder):
    results = {}
    in_turn = families, resume, weights, generation, own_losses, others, last_batches
    for cases in (*in_turn, steps_that_gather, changed_accelerate, dropped_samples):
        results.update(cases(f"{folder}/{cases.__name__}"))
    return results | dict(context_parallel(folder))


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    return in_world(request.param, every_case, str(tmp_path_factory.mktemp("runs")))


def direct(family, **options):
    return family.direct_loss(family.model(), family.data(), **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_eval_loss_is_that_of_one_batch_of_everything(ranks, name):
    expected = direct(FAMILIES[name])
    for size in BATCH_SIZES:
        metrics = ranks[0]["eval", name, size]
        assert close(metrics["eval_loss"], expected), size
        assert metrics["eval_tokens"] == sum(LENGTHS)
        assert {rank["eval", name, size]["eval_loss"] for rank in ranks} == {metrics["eval_loss"]}


@pytest.mark.parametrize("name", FAMILIES)
def test_train_loss_counts_each_label_of_the_epoch_once(ranks, name):
    for rank in ranks:
        assert close(rank["train", name]["train_loss"], direct(FAMILIES[name]))
        assert rank["train", name]["train_tokens"] == sum(LENGTHS)


def test_only_a_plain_loss_over_tokens_has_a_perplexity(ranks):
    metrics = ranks[0]["eval", "llama", 3]
    assert metrics["eval_perplexity"] == pytest.approx(torch.e ** direct(LLAMA), rel=1e-5)
    assert "eval_perplexity" not in ranks[0]["eval", "classifier", 3]
    assert "eval_perplexity" not in ranks[0]["smoothed"]


def test_a_resume_in_mid_window_changes_no_figure(ranks):
    if len(ranks) == 3 and transformers.__version__ < "5.1":
        pytest.skip("resumed inside a later epoch, this Trainer itself ends with other weights")
    straight, straight_losses, straight_log = ranks[0]["straight"]
    resumed, resumed_losses, resumed_log = ranks[0]["resumed"]
    expected = pytest.approx(straight.training_loss, rel=1e-12)
    assert resumed.training_loss == resumed.metrics["train_loss"] == expected
    assert resumed_log["loss"] == straight_log["loss"] == expected
    assert dict(resumed_losses) == pytest.approx(dict(straight_losses), rel=1e-12)
    assert resumed_log["steps"] == straight.global_step
    assert resumed.metrics["train_tokens"] == 3 * sum(LENGTHS)


def test_training_is_bit_identical_to_the_stock_trainers(ranks):
    untrained = [p.tolist() for p in FAMILIES["gpt2"].model().parameters()]
    for rank in ranks:
        assert rank["TallyTrainer"] == rank["Trainer"] != untrained


def test_generated_text_scores_as_sacrebleu_scores_the_corpus(ranks):
    batch = collate(T5.data())
    labels = batch.pop("labels")
    generated = talkative_t5().generate(**batch, max_length=9)
    hypotheses, references = (Words().batch_decode(t.tolist(), True) for t in (generated, labels))
    expected = sacrebleu.corpus_bleu(hypotheses, [references]).score
    assert expected > 0
    for rank in ranks:
        metrics = rank["generation"]
        assert metrics["eval_bleu"] == pytest.approx(expected)
        chrf = sacrebleu.corpus_chrf(hypotheses, [references]).score
        assert metrics["eval_chrf"] == pytest.approx(chrf)
        assert close(metrics["eval_loss"], direct(T5))


@pytest.mark.parametrize("name", ["subclass", "mean", "summed"])
def test_a_loss_with_a_declared_weight_is_exact(ranks, name):
    batch = collate(LLAMA.data(LENGTHS[:6]))
    expected = squared_logits(LLAMA.model()(**batch).logits, batch["labels"]).mean().item()
    assert close(ranks[0]["own", name]["eval_loss"], expected)
    assert close(ranks[0]["own", name]["train_loss"], expected)


def test_what_a_subclass_records_counts_each_sample_once_and_may_be_on_one_rank(ranks):
    metrics = ranks[0]["own", "subclass"]
    assert metrics["eval_rows"] == metrics["train_rows"] == 6
    assert metrics["train_last_rank"] == len(ranks) - 1


def test_a_loss_of_unknown_weight_is_explained_once(ranks):
    (message,) = [message for rank in ranks for message in rank["told"]]
    assert "loss_weight=" in message


def test_a_data_set_without_a_length(ranks):
    expected = LLAMA.direct_loss(LLAMA.model(), LLAMA.data([6] * 7))
    assert close(ranks[0]["stream"]["eval_loss"], expected)


def test_label_smoothing(ranks):
    expected = direct(LLAMA, smoothing=0.2)
    assert close(ranks[0]["smoothed"]["eval_loss"], expected)
    assert close(ranks[0]["smoothed"]["train_loss"], expected)


def test_tokens_that_are_not_averaged_across_devices(ranks):
    assert close(ranks[0]["local"]["train_loss"], direct(LLAMA))


def test_a_data_set_of_one_batch(ranks):
    assert ranks[0]["one batch"].global_step == 1
    assert close(ranks[0]["one batch"].training_loss, direct(LLAMA))


def test_a_subclass_sees_the_batches_that_it_would_see_alone(ranks):
    for rank in ranks:
        metrics, alone, attached = rank["counted"]
        assert attached == alone and close(metrics["eval_loss"], direct(LLAMA))


def test_predictions_keep_their_places_when_a_last_batch_loses_its_repeats(ranks):
    ours, stock = (torch.tensor(predictions) for predictions in ranks[0]["predicted"])
    torch.testing.assert_close(ours, stock)


def test_repeats_that_only_the_last_rank_cannot_find_are_told_of_by_the_first(ranks):
    assert ["twice" in message for message in ranks[0]["flattened"]] == [True] * (len(ranks) > 1)


def test_a_step_that_gathers_its_rows_gets_batches_of_one_shape(ranks):
    for rank in ranks:
        (_, stock, _), (loss, ours, messages) = rank["gathers"]
        assert (loss, ours, messages) == (2, stock, [])


def test_a_step_that_draws_random_numbers_is_exact_and_draws_as_many(ranks):
    for rank in ranks:
        (_, stock, _), (loss, ours, messages) = rank["draws"]
        assert (loss, ours, messages) == (3, stock, [])


@pytest.mark.parametrize(
    ("name", "cause"), [("needs_two_rows", "fails on a part"), ("of_all_ranks", "all ranks' rows")]
)
def test_a_loss_that_parts_cannot_free_of_repeats_stays_the_trainers(ranks, name, cause):
    if len(ranks) == 1:
        pytest.skip("one rank has no repeats")
    (stock_loss, stock, _), (loss, ours, (message,)) = ranks[0][name]
    assert (loss, ours) == (stock_loss, stock) and cause in message


@pytest.mark.parametrize("name", ["DataLoaderShard", "IterableDatasetShard", "BatchSamplerShard"])
def test_a_loader_that_accelerate_has_renamed_leaves_several_ranks_the_stock_loss(ranks, name):
    stock, ours, messages = ranks[0][name]
    if len(ranks) == 1:
        assert close(ours, direct(LLAMA)) and not messages
    else:
        assert ours == stock and len(messages) == 1 and name in messages[0]


def test_samples_that_the_loader_drops_are_counted_and_told_of(ranks):
    metrics, (message,) = ranks[0]["dropped"]
    kept = 10 - 10 % (3 * len(ranks))
    assert metrics["eval_samples"] == kept and f"left out {10 - kept} of 10" in message
    assert close(metrics["eval_loss"], LLAMA.direct_loss(LLAMA.model(), LLAMA.data()[:kept]))


def test_context_parallel_ranks_count_their_batch_once(ranks):
    assert ranks[0]["shared batch"]["train_tokens"] == 8


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are not one module")
def test_the_experts_load_is_that_of_the_real_tokens(ranks):
    mixtral, tokens = FAMILIES["mixtral"], torch.zeros(2, 8)
    model = mixtral.model()
    for sample in mixtral.data():
        for layer, logits in enumerate(model(sample["input_ids"][None]).router_logits):
            tokens[layer] += logits.topk(2).indices.flatten().bincount(minlength=8)
    share, unused = tokens.max().item() / (2 * sum(LENGTHS)), (tokens == 0).sum().item()
    logged = [("eval_", ranks[0]["eval", "mixtral", size]) for size in BATCH_SIZES]
    for prefix, metrics in [*logged, ("train_", ranks[0]["train", "mixtral"])]:
        assert metrics[f"{prefix}experts_busiest_share"] == share
        assert metrics[f"{prefix}experts_unused"] == unused
    if len(ranks) == 1:
        whole = model(**collate(mixtral.data())).aux_loss.item()
        assert close(ranks[0]["eval", "mixtral", 10]["eval_aux_loss"], whole)
