"""`TallyTrainer` in one process: its logs, bad numbers, restarts and misuse."""

import copy
import json
import math
import pickle
import statistics

import pytest
import torch
import transformers
from integrations.tiny_models import FAMILIES, LENGTHS, close, collate, make

import truetally as tt
from truetally.integrations.transformers import TallyMixin, TallyTrainer
from truetally.integrations.transformers.objectives import CrossEntropy

LLAMA, MASKED = FAMILIES["llama"], FAMILIES["masked"]


def rows(trainer, key="loss"):
    return [row for row in trainer.state.log_history if key in row]


def test_the_stock_eval_loss_moves_with_the_batch_size(tmp_path):
    stock = make(transformers.Trainer, LLAMA, tmp_path, data=LLAMA.data([2, 16, 3, 12]))
    losses = []
    for stock.args.per_device_eval_batch_size in (1, 4):
        losses.append(stock.evaluate()["eval_loss"])
    assert abs(losses[0] - losses[1]) > 0.01


def test_each_logged_loss_covers_the_steps_since_the_last_whatever_was_evaluated_between(tmp_path):
    options = {"learning_rate": 0, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 1}

    class InOrder(TallyTrainer):
        def _get_train_sampler(self, *_):
            return range(len(LENGTHS))

    trainer = make(InOrder, LLAMA, tmp_path, **options)
    trainer.train()
    assert [row["step"] for row in rows(trainer)] == [2, 4]
    for row, start in zip(rows(trainer), (0, 4), strict=True):
        lengths = LENGTHS[start : start + 4]
        assert close(row["loss"], LLAMA.direct_loss(LLAMA.model(), LLAMA.data()[start : start + 4]))
        assert row["perplexity"] == math.exp(row["loss"])
        assert row["tokens"] == sum(lengths)
        assert row["padded_tokens"] == 2 * max(lengths[:2]) + 2 * max(lengths[2:])
        share = row["tokens_per_second"] / row["padded_tokens_per_second"]
        assert share == pytest.approx(row["tokens"] / row["padded_tokens"])
        assert (row["nonfinite_steps"], row["skipped_steps"]) == (0, 0)
        assert not [key for key in row if key.startswith("eval")]


def test_a_nan_loss_stays_visible_and_is_counted(tmp_path):
    model = LLAMA.model()
    trainer = make(TallyTrainer, LLAMA, tmp_path, model=model, logging_steps=5)
    spoil = lambda *call: call[2] * (math.nan if trainer.state.global_step >= 3 else 1)  # noqa: E731
    model.lm_head.register_forward_hook(spoil)
    assert math.isnan(trainer.train().training_loss)
    (row,) = rows(trainer)
    assert math.isnan(row["loss"]) and math.isfinite(row["loss_finite"])
    assert (row["loss_nonfinite"], row["nonfinite_steps"]) == (2, 2)


def test_a_run_that_is_nan_from_the_start_does_not_log_zero(tmp_path):
    model = LLAMA.model()
    model.lm_head.weight.data.fill_(math.nan)
    metrics = make(TallyTrainer, LLAMA, tmp_path, model=model).train().metrics
    assert math.isnan(metrics["train_loss"]) and metrics["train_nonfinite_steps"] == 5


def test_steps_that_the_loss_scaler_skips_are_counted(tmp_path):
    trainer = make(TallyTrainer, LLAMA, tmp_path)
    # `fp16=True` makes no scaler on a CPU.
    scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    spoil = lambda grad: grad * (math.inf if trainer.state.global_step in (1, 3) else 1)  # noqa: E731
    trainer.model.lm_head.weight.register_hook(spoil)
    metrics = trainer.train().metrics
    assert scaler.get_scale() == 256
    assert metrics["train_skipped_steps"] == 2 and math.isfinite(metrics["train_loss"])


def test_no_labels_at_all_give_an_undefined_loss(tmp_path):
    data = [
        sample | {"labels": torch.full_like(sample["labels"], -100)} for sample in MASKED.data()
    ]
    for family in (MASKED, LLAMA):
        metrics = make(TallyTrainer, family, tmp_path, data=data).evaluate()
        assert isinstance(metrics["eval_loss"], tt.Undefined) and "eval_perplexity" not in metrics


def test_a_first_batch_without_labels_settles_nothing(tmp_path):
    data = LLAMA.data([1, 1, 9, 2])
    trainer = make(TallyTrainer, LLAMA, tmp_path, data=data, per_device_eval_batch_size=1)
    metrics = trainer.evaluate()
    assert close(metrics["eval_loss"], LLAMA.direct_loss(trainer.model, data))
    assert "eval_perplexity" in metrics


@pytest.mark.parametrize("name", ["llama", "gpt2", "masked", "t5"])
@pytest.mark.parametrize("narrow", ["weights", "autocast"])
def test_bfloat16(tmp_path, name, narrow):
    family = FAMILIES[name]
    model = family.model().bfloat16() if narrow == "weights" else family.model()
    options = {"bf16": narrow == "autocast", "learning_rate": 0, "gradient_accumulation_steps": 2}
    trainer = make(TallyTrainer, family, tmp_path, model=model, **options)
    loss = trainer.train().training_loss
    assert loss == pytest.approx(family.direct_loss(model, family.data()), rel=0.01)
    labels = collate(family.data())["labels"][:, int(family.labels == "next") :]
    assert trainer.tally.total()["loss/weight"] == (labels != -100).sum()


@pytest.mark.parametrize("name", ["llama", "gpt2", "masked", "t5"])
def test_training_spares_a_float32_loss_a_second_pass_over_logits(tmp_path, name, monkeypatch):
    passes, losses = [], CrossEntropy.losses
    monkeypatch.setattr(CrossEntropy, "losses", lambda *a: passes.append(a[0]) or losses(*a))
    family = FAMILIES[name]
    make(TallyTrainer, family, tmp_path, data=family.data([8] * 20)).train()
    assert sorted(objective.shifted for objective in passes) == [False, True]


def test_a_model_with_an_extra_term_is_not_guessed_at(tmp_path):
    class Regularised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            outputs = super().forward(input_ids, attention_mask, labels=labels)
            outputs.loss = outputs.loss + 0.01
            return outputs

    model, data = Regularised(LLAMA.model().config), LLAMA.data([2, 16, 3, 12])
    with pytest.warns(tt.TallyWarning, match="loss_weight=") as caught:
        ours = make(TallyTrainer, LLAMA, tmp_path, model=model, data=data).evaluate()
    stock = make(transformers.Trainer, LLAMA, tmp_path, model=model, data=data).evaluate()
    assert len([w for w in caught if w.category is tt.TallyWarning]) == 1
    assert ours["eval_loss"] == stock["eval_loss"] and "eval_perplexity" not in ours


def test_a_prediction_step_that_goes_round_compute_loss_is_told(tmp_path):
    class Own(TallyTrainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return model(**inputs).loss.detach(), None, None

    with pytest.warns(tt.TallyWarning, match="stays the Trainer's own"):
        make(Own, MASKED, tmp_path).evaluate()


def test_a_model_records_on_its_tally_and_can_still_be_copied(tmp_path):
    class Recording(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            self.tally.mean("length", attention_mask.sum(1))
            return super().forward(input_ids, attention_mask, labels=labels)

    trainer = make(TallyTrainer, LLAMA, tmp_path, model=Recording(LLAMA.model().config))
    assert trainer.train().metrics["train_length"] == sum(LENGTHS) / len(LENGTHS)
    assert trainer.evaluate()["eval_length"] == sum(LENGTHS) / len(LENGTHS)
    assert copy.deepcopy(trainer.model).tally is trainer.tally
    assert not pickle.loads(pickle.dumps(trainer.tally)).total()


def test_the_evaluation_calls_reach_the_trainers_metrics(tmp_path):
    class Judged(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            lengths = attention_mask.sum(1)
            self.tally.classify("long", lengths > 4, lengths > 8, classes=2)
            self.tally.auroc("ranking", -lengths.float(), lengths > 8)
            self.tally.score("even", lengths % 2 == 0)
            return super().forward(input_ids, attention_mask, labels=labels)

    metrics = make(TallyTrainer, LLAMA, tmp_path, model=Judged(LLAMA.model().config)).evaluate()
    even = [length % 2 == 0 for length in LENGTHS]
    assert close(metrics["eval_long"], statistics.fmean(not 4 < n <= 8 for n in LENGTHS))
    assert metrics["eval_ranking"] == 0
    assert close(metrics["eval_even_stderr"], statistics.stdev(even) / math.sqrt(len(even)))


def test_several_evaluation_sets_and_predictions_keep_apart(tmp_path):
    family = FAMILIES["classifier"]
    sets = {"a": family.data()[:3], "b": family.data()[3:]}
    extra = {"compute_metrics": lambda p: {"rows": len(p.label_ids), "tokens": -1}}
    trainer = make(TallyTrainer, family, tmp_path, trainer=extra)
    metrics = trainer.evaluate(sets)
    for name, data in sets.items():
        assert close(metrics[f"eval_{name}_loss"], family.direct_loss(trainer.model, data))
        assert (metrics[f"eval_{name}_rows"], metrics[f"eval_{name}_tokens"]) == (len(data), -1)
    predicted = trainer.predict(sets["b"])
    assert predicted.predictions.shape == (7, 3)
    assert predicted.metrics["test_loss"] == metrics["eval_b_loss"]


@pytest.mark.parametrize("prefix", ["train", ""])
def test_an_evaluation_during_training_may_take_any_prefix(tmp_path, prefix):
    class Twice(TallyTrainer):
        def evaluate(self, **_):
            return super().evaluate(LLAMA.data()[:2], metric_key_prefix=prefix)

    trainer = make(Twice, LLAMA, tmp_path, learning_rate=0, eval_strategy="epoch")
    assert close(trainer.train().training_loss, LLAMA.direct_loss(trainer.model, LLAMA.data()))
    evaluated = rows(trainer, f"{prefix}_loss")[0][f"{prefix}_loss"]
    assert close(evaluated, LLAMA.direct_loss(trainer.model, LLAMA.data()[:2]))


def test_an_interrupted_evaluation_does_not_leak_into_the_next(tmp_path):
    trainer = make(TallyTrainer, LLAMA, tmp_path)
    with pytest.raises(KeyError):
        trainer.evaluate([*LLAMA.data([9] * 7), {}])
    assert close(trainer.evaluate()["eval_loss"], LLAMA.direct_loss(trainer.model, LLAMA.data()))


def test_the_best_model_is_chosen_by_the_true_loss(tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = make(TallyTrainer, LLAMA, tmp_path, num_train_epochs=2, **options)
    trainer.train()
    assert close(trainer.state.best_metric, LLAMA.direct_loss(trainer.model, LLAMA.data()))
    saved = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())
    assert saved["log_history"][-1]["eval_loss"] == rows(trainer, "eval_loss")[-1]["eval_loss"]


def test_a_second_training_is_a_new_run(tmp_path):
    trainer = make(TallyTrainer, LLAMA, tmp_path, learning_rate=0.05)
    first, second = trainer.train(), trainer.train()
    assert second.metrics["train_tokens"] == sum(LENGTHS)
    assert tt.read(tmp_path).total()["loss"] == second.training_loss
    assert tt.read(tmp_path, run=0).total()["loss"] == first.training_loss


@pytest.fixture
def finished(tmp_path):
    return make(TallyTrainer, LLAMA, tmp_path, save_strategy="epoch").train()


def test_a_resume_with_no_step_left_reports_the_whole_run(tmp_path, finished):
    again = make(TallyTrainer, LLAMA, tmp_path).train(resume_from_checkpoint=True)
    assert (again.global_step, again.training_loss) == (5, finished.training_loss)
    assert tt.read(tmp_path).total()["steps"] == 5


def test_a_stock_checkpoint_resumes_with_a_warning(tmp_path):
    make(transformers.Trainer, LLAMA, tmp_path, save_strategy="epoch").train()
    with pytest.warns(tt.TallyWarning, match="starts from the resume"):
        again = make(TallyTrainer, LLAMA, tmp_path).train(resume_from_checkpoint=True)
    assert isinstance(again.training_loss, tt.Undefined)


def test_a_damaged_state_is_named(tmp_path, finished):
    (tmp_path / "checkpoint-5" / "tally_state.json").write_text('{"tally": ')
    with pytest.raises(tt.InputError, match=r"tally_state\.json.*delete it"):
        make(TallyTrainer, LLAMA, tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_metrics": "bleu"}, "predict_with_generate=True"),
        ({"text_metrics": ["rouge"]}, "there are bleu, chrf"),
        ({"loss_weight": 3}, "is a function"),
        ({"loss_uses_num_items": True}, "loss_weight="),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(TallyTrainer, LLAMA, tmp_path, trainer=options)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="put TallyMixin first"):
        type("Late", (transformers.Trainer, TallyMixin), {})
