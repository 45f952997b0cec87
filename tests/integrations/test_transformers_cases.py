"""Situations from bug reports, in one process. `make versions` runs them on older versions too."""

import math
import pickle

import peft
import pytest
import sacrebleu
import torch
import transformers
from integrations import tiny_trl
from integrations.tiny_models import FAMILIES, LENGTHS, arguments, close, collate, make
from integrations.trainer_ranks import told
from torch.nn import functional

import truetally as tt
from truetally.integrations.transformers import TallyTrainer, attach

LLAMA, T5, CLASSIFIER = FAMILIES["llama"], FAMILIES["t5"], FAMILIES["classifier"]


def test_a_loss_that_the_model_rounds_to_bfloat16_is_that_of_its_logits(tmp_path):
    model = T5.model(vocab_size=32).bfloat16()
    model.lm_head.register_forward_hook(lambda *call: call[2] * 0)
    trainer = make(TallyTrainer, T5, tmp_path, model=model, learning_rate=0)
    metrics = trainer.train().metrics | trainer.evaluate()
    assert close(metrics["eval_loss"], math.log(32)) and close(metrics["train_loss"], math.log(32))
    assert trainer.tally.total()["eval/loss/weight"] == sum(17 - length for length in LENGTHS)


def test_prompt_tuning_scores_the_first_label_too(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(LLAMA.model(), config).eval()
    losses = []
    for sample in LLAMA.data():
        logits = model(sample["input_ids"][None]).logits[0, 1:-1].double()
        losses.append(functional.cross_entropy(logits, sample["labels"], reduction="none"))
    options = {"learning_rate": 0, "gradient_accumulation_steps": 2, "label_names": ["labels"]}
    trainer = make(TallyTrainer, LLAMA, tmp_path, model=model, **options)
    assert close(trainer.evaluate()["eval_loss"], torch.cat(losses).mean().item())
    assert close(trainer.train().training_loss, torch.cat(losses).mean().item())


def weighted(outputs, labels, num_items_in_batch=None):
    return functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 3.0, 1.0]))


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = weighted(outputs, labels)
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("classes", [(0, 0, 0, 1), (0, 0, 1, 1), (0, 2, 0, 1)])
@pytest.mark.parametrize(
    ("cls", "parts"), [(transformers.Trainer, {"compute_loss_func": weighted}), (Weighted, {})]
)
def test_the_batches_that_could_be_weighted_do_not_stand_for_all(tmp_path, cls, parts, classes):
    samples = zip(CLASSIFIER.data(), classes, strict=False)
    data = [sample | {"labels": torch.tensor(label)} for sample, label in samples]
    options = {"learning_rate": 0, "per_device_eval_batch_size": 2, "logging_steps": 1}
    trainer = make(cls, CLASSIFIER, tmp_path, data=data, trainer=parts, **options)
    trainer._get_train_sampler = lambda *_: range(4)
    stock = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    with told() as messages:
        attach(trainer)
        assert (trainer.train().training_loss, trainer.evaluate()["eval_loss"]) == stock
    total = tt.read(tmp_path).total()
    assert isinstance(total["loss"], tt.Undefined) and isinstance(total["eval/loss"], tt.Undefined)
    assert len(messages) == 1 and "loss_weight=" in messages[0]


def test_a_term_that_joins_the_loss_late_is_seen_at_once(tmp_path):
    class Late(TallyTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 0.01 * (self.state.global_step >= 3)

    with pytest.warns(tt.TallyWarning, match="loss_weight="):
        make(Late, LLAMA, tmp_path, logging_steps=1).train()
    is_undefined = [isinstance(report["loss"], tt.Undefined) for report in tt.read(tmp_path)]
    assert is_undefined[:5] == [False] * 3 + [True] * 2


def test_a_squared_error_has_no_perplexity_on_the_console(tmp_path, capsys):
    family, sinks = FAMILIES["regression"], {"sinks": [tt.sinks.Console()]}
    data = [sample | {"labels": sample["labels"] * 100} for sample in family.data()]
    make(TallyTrainer, family, tmp_path, data=data, trainer=sinks).evaluate()
    printed = "".join(capsys.readouterr())
    assert "eval/loss" in printed and "ppl" not in printed


def test_the_first_evaluation_that_is_corrected_shows_both_figures(tmp_path, capsys):
    trainer = make(transformers.Trainer, FAMILIES["masked"], tmp_path)
    stock = trainer.evaluate()["eval_loss"]
    attach(trainer).evaluate(trainer.eval_dataset[1:2])
    assert "truetally" not in capsys.readouterr().err
    true, _ = (trainer.evaluate()["eval_loss"] for _ in range(2))
    line = f"truetally: corrected eval_loss from {stock:.6g} to {true:.6g}\n"
    assert capsys.readouterr().err == line


@pytest.mark.parametrize(("logging_steps", "last_step"), [(1, 3), (500, 10)])
def test_the_guard_stops_a_training_that_has_turned_nan(tmp_path, logging_steps, last_step):
    options = {"max_steps": 30, "logging_steps": logging_steps}
    trainer = attach(
        make(transformers.Trainer, CLASSIFIER, tmp_path, **options), guard={"stop": True}
    )
    spoil = lambda grad: grad * (math.nan if trainer.state.global_step >= 2 else 1)  # noqa: E731
    trainer.model.classifier.weight.register_hook(spoil)
    with pytest.raises(tt.GuardError, match="nonfinite"):
        trainer.train()
    assert trainer.state.global_step == tt.read(tmp_path)[-1].step == last_step


def test_an_option_that_the_guard_lacks_is_refused_at_once(tmp_path):
    with pytest.raises(TypeError, match=r"no option 'halt'; there are .*stop"):
        attach(make(transformers.Trainer, LLAMA, tmp_path), guard={"halt": True})


@pytest.mark.parametrize("said", [[3, 4, 5, 6], [3, 4, 5, 6, 2]])
def test_an_unknown_token_in_a_label_is_a_word_that_nothing_matches(tmp_path, said):
    tokenizer = tiny_trl.tokenizer()
    tokenizer.add_special_tokens({"unk_token": "w2"})
    model = T5.model()
    model.generate = lambda **_: torch.tensor([said])
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = transformers.Seq2SeqTrainer(model, args, collate, processing_class=tokenizer)
    data = [T5.data()[0] | {"labels": torch.tensor([3, 4, 5, 6, 2, 1])}]
    expected = sacrebleu.corpus_bleu(["a b c d x"[: 2 * len(said) - 1]], [["a b c d e"]]).score
    metrics = attach(trainer, text_metrics=["bleu"]).evaluate(data)
    assert metrics["eval_bleu"] == pytest.approx(expected) and expected < 78


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_pairs_counts_real_tokens(tmp_path, additive):
    def with_pairs(samples):
        batch = collate(samples)
        pairs = (batch["attention_mask"][:, None, None] * torch.ones(3, 3).tril()).bool()
        mask = torch.where(pairs, 0.0, torch.finfo().min) if additive else pairs
        return batch | {"attention_mask": mask}

    trainer = make(TallyTrainer, LLAMA, tmp_path, data=LLAMA.data([3, 2]))
    trainer.data_collator = with_pairs
    assert trainer.evaluate()["eval_tokens"] == 5


def test_a_pickled_model_loads_where_truetally_is_not(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    trainer = attach(transformers.Trainer(model, arguments(tmp_path)))
    assert model.tally is trainer.tally and b"truetally" not in pickle.dumps(model)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_exact_and_compiles_no_more_often(tmp_path, in_place):
    graphs, data = [], LLAMA.data([8] * 12)

    def backend(graph, _):
        graphs[-1] += 1
        return graph

    for prepare in (lambda trainer: trainer, attach):
        torch.compiler.reset()
        graphs.append(0)
        model = LLAMA.model()
        if in_place:
            model.compile(backend=backend)
        else:
            model = torch.compile(model, backend=backend)
        options = {"model": model, "data": data, "learning_rate": 0, "remove_unused_columns": False}
        trainer = prepare(make(transformers.Trainer, LLAMA, tmp_path, **options))
        loss = trainer.train().training_loss
    assert graphs[0] == graphs[1] > 0 and trainer.tally.total()["loss"] == loss
    assert close(loss, LLAMA.direct_loss(LLAMA.model(), data))
