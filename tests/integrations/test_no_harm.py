"""In one process: unusual losses, searches and retries."""

import json

import pytest
import torch
import transformers
import trl
from integrations import tiny_trl
from integrations.tiny_models import FAMILIES, LENGTHS, arguments, close, collate, make
from torch.nn import functional

import truetally as tt
from truetally.integrations.transformers import TallyTrainer, attach

LLAMA, MIXTRAL, CLASSIFIER = FAMILIES["llama"], FAMILIES["mixtral"], FAMILIES["classifier"]
STILL = {"learning_rate": 0, "gradient_accumulation_steps": 2}
CLASS_WEIGHTS = torch.tensor([1.0, 1.0, 6.0])


def shifted_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def test_attach_returns_the_trainer_under_its_own_name(tmp_path):
    trainer = make(transformers.Trainer, LLAMA, tmp_path)
    assert attach(trainer) is trainer and type(trainer).__name__ == "Trainer"
    assert close(trainer.evaluate()["eval_loss"], LLAMA.direct_loss(trainer.model, LLAMA.data()))
    assert trainer.tally.total()["eval/tokens"] == sum(LENGTHS)
    with pytest.raises(ValueError, match="has a tally already"):
        attach(trainer)
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        attach(trainer.model)


class Chunked(transformers.LlamaForCausalLM):
    """As under Liger's kernels, the head is inside the loss, and there are no logits."""

    def forward(self, input_ids, attention_mask, labels, **kwargs):
        hidden = self.model(input_ids, attention_mask).last_hidden_state[:, :-1]
        rows = zip(hidden, labels[:, 1:], strict=True)
        total = sum(functional.cross_entropy(self.lm_head(h), y, reduction="sum") for h, y in rows)
        return {"loss": total / kwargs["num_items_in_batch"], "logits": None}


def test_a_head_that_returns_no_logits(tmp_path):
    model = Chunked(LLAMA.model().config)
    model.load_state_dict(LLAMA.model().state_dict())
    trainer = make(TallyTrainer, LLAMA, tmp_path, model=model, **STILL)
    metrics = trainer.train().metrics | trainer.evaluate()
    expected = LLAMA.direct_loss(LLAMA.model(), LLAMA.data())
    assert close(metrics["train_loss"], expected) and close(metrics["eval_loss"], expected)
    assert "eval_perplexity" in metrics


@pytest.mark.parametrize("weight", [shifted_labels, lambda batch: len(batch["labels"])])
def test_a_declared_weight_gives_way_to_the_direct_calculation(tmp_path, weight):
    trainer = make(TallyTrainer, MIXTRAL, tmp_path, trainer={"loss_weight": weight}, **STILL)
    assert close(trainer.train().training_loss, MIXTRAL.direct_loss(trainer.model, MIXTRAL.data()))


def test_a_sum_over_num_items_that_is_declared_a_mean_is_refused(tmp_path):
    class Scaled(TallyTrainer):
        def compute_loss(self, *args, **kwargs):
            return 1.5 * super().compute_loss(*args, **kwargs)

    declared = {"loss_weight": shifted_labels}
    with pytest.warns(tt.TallyWarning, match="Pass loss_uses_num_items=True"):
        make(Scaled, LLAMA, tmp_path, trainer=declared, **STILL).train()
    declared["loss_uses_num_items"] = True
    loss = make(Scaled, LLAMA, tmp_path, trainer=declared, **STILL).train().training_loss
    assert close(loss, 1.5 * LLAMA.direct_loss(LLAMA.model(), LLAMA.data()))


@pytest.mark.parametrize("size", [1, 2])
def test_class_weights_that_the_first_batch_hides(tmp_path, size):
    def weighted(outputs, labels, num_items_in_batch=None):
        return functional.cross_entropy(outputs.logits, labels, CLASS_WEIGHTS)

    data = sorted(CLASSIFIER.data(), key=lambda sample: sample["labels"])
    options = {"data": data, "per_device_eval_batch_size": size}
    parts = {"compute_loss_func": weighted}
    stock = make(transformers.Trainer, CLASSIFIER, tmp_path, trainer=parts, **options)
    data.insert(3, data.pop())  # so that a later batch mixes weights
    expected = stock.evaluate()["eval_loss"]
    with pytest.warns(tt.TallyWarning, match="loss_weight="):
        assert attach(stock).evaluate()["eval_loss"] == expected
    parts["loss_weight"] = lambda batch: CLASS_WEIGHTS[batch["labels"]].sum()
    declared = make(TallyTrainer, CLASSIFIER, tmp_path, trainer=parts, **options)
    batch = collate(data)
    true = weighted(declared.model.eval()(**batch), batch["labels"]).item()
    assert close(declared.evaluate()["eval_loss"], true)


def test_a_search_with_the_default_objective_finds_the_lowest_loss(tmp_path):
    def model_init(trial):
        return LLAMA.model(initializer_range=0.02 if trial is None else 1 / (1 + 9 * trial.number))

    data = LLAMA.data()
    args = arguments(tmp_path, max_steps=1, learning_rate=0)
    trainer = TallyTrainer(None, args, collate, data, data, model_init=model_init)
    best = trainer.hyperparameter_search(lambda _: {}, n_trials=2, backend="optuna")
    lowest = LLAMA.direct_loss(LLAMA.model(initializer_range=0.1), data)
    assert best.run_id == "1" and close(best.objective, lowest)


def test_the_best_perplexity_is_the_lowest(tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    options |= {"metric_for_best_model": "eval_perplexity", "load_best_model_at_end": True}
    trainer = make(TallyTrainer, LLAMA, tmp_path, learning_rate=0.01, **options)
    trainer.train()
    first, second = (r["eval_perplexity"] for r in trainer.state.log_history if "eval_loss" in r)
    assert trainer.state.best_metric == trainer.evaluate()["eval_perplexity"] == second < first


def test_an_attempt_that_runs_out_of_memory_leaves_nothing_behind(tmp_path):
    trainer, calls = make(TallyTrainer, LLAMA, tmp_path, auto_find_batch_size=True), []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 3:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.register_forward_hook(fail_once)
    result = trainer.train()
    assert result.metrics["train_tokens"] == sum(LENGTHS)
    assert trainer.tally.total()["steps"] == result.global_step == len(LENGTHS)


def test_a_run_with_no_step_saves_strict_json(tmp_path):
    trainer = make(TallyTrainer, LLAMA, tmp_path, num_train_epochs=0)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_state()
    names = "train_results.json", "trainer_state.json"
    saved = [json.loads((tmp_path / n).read_text(), parse_constant=pytest.fail) for n in names]
    assert saved[0]["train_loss"] is None


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "luspo", "sapo", "cispo"])
def test_each_grpo_loss_is_the_stock_one_of_a_single_batch(tmp_path, loss_type):
    trainer = tiny_trl.grpo(tmp_path, loss_type=loss_type, per_device_eval_batch_size=14)
    whole = trainer.evaluate()["eval_loss"]
    trainer.args.per_device_eval_batch_size = 4
    assert attach(trainer).evaluate()["eval_loss"] == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("make_trainer", "options"),
    [
        (tiny_trl.sft, {"loss_type": "dft"}),
        (tiny_trl.sft, {"label_smoothing_factor": 0.1}),
        (tiny_trl.sft, {"padding_free": True, "max_length": None}),
        (tiny_trl.sft, {"trainer": {"compute_metrics": lambda _: {}}}),
        (tiny_trl.dpo, {"loss_type": ["ipo"], "ld_alpha": 0.5}),
        (tiny_trl.dpo, {"precompute_ref_log_probs": True}),
    ],
)
def test_other_settings_give_the_stock_figures_of_a_single_batch(tmp_path, make_trainer, options):
    trainer = make_trainer(tmp_path, per_device_eval_batch_size=11, **options)
    whole = {k: v for k, v in trainer.evaluate().items() if "time" not in k and "second" not in k}
    trainer.args.per_device_eval_batch_size = 2
    metrics = attach(trainer).evaluate()
    assert {key: metrics[key] for key in whole} == pytest.approx(whole, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("make_trainer", [tiny_trl.sft, tiny_trl.dpo, tiny_trl.grpo])
def test_trl_in_bfloat16_gives_the_stock_figures_of_a_single_batch(tmp_path, make_trainer):
    trainer = make_trainer(tmp_path, bf16=True, per_device_eval_batch_size=14)
    trainer.model.bfloat16()
    whole = trainer.evaluate()["eval_entropy"]
    trainer.args.per_device_eval_batch_size = 2
    assert trainer.evaluate()["eval_entropy"] != pytest.approx(whole, rel=1e-3)
    assert attach(trainer).evaluate()["eval_entropy"] == pytest.approx(whole, rel=1e-3)


def test_an_error_of_the_trainers_own_is_raised_once(tmp_path):
    trainer, calls = make(TallyTrainer, LLAMA, tmp_path), []
    trainer.model.register_forward_hook(lambda *_: calls.append(None) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert len(calls) == 1


def test_the_guard_is_given_grpos_rollouts(tmp_path):
    """The scripted sampler claims a log-probability of -1 for every token."""
    trainer = attach(tiny_trl.grpo(tmp_path, trl.GRPOTrainer, logging_steps=4), guard=True)
    trainer.train()
    said = [(tiny_trl.prompt(i), tiny_trl.scripted(i, j)) for i in range(12) for j in range(2)]
    gaps = [tiny_trl.scores(tiny_trl.model(), *row)[0] + 1 for row in said]
    expected = tiny_trl.mean([gap.expm1() - gap for gap in gaps])
    assert trainer.tally.total()["guard/rollout_kl"] == pytest.approx(expected, rel=1e-5)
    assert "stale-rollout" in [finding.kind for finding in trainer.guard.findings]


def test_a_weight_is_refused_for_a_loss_that_the_trainer_has_scaled(tmp_path):
    class Doubled(tiny_trl.OffPolicy):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    trainer = tiny_trl.grpo(tmp_path, Doubled, max_steps=1, gradient_accumulation_steps=2)
    with pytest.warns(tt.TallyWarning, match="scales it for gradient accumulation"):
        attach(trainer, loss_weight=lambda batch: batch["completion_mask"].sum()).train()
