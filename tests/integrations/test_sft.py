"""TRL's SFT on 1, 2 and 3 ranks. `make versions` runs this on older versions too."""

import pytest
from integrations import tiny_trl
from integrations.tiny_trl import answer, assert_equal, direct_sft, lora, model, prompt, sft
from integrations.trainer_ranks import in_world, told

from truetally.integrations.transformers import attach

ONE_WINDOW = {"gradient_accumulation_steps": 2, "logging_strategy": "epoch"}
LEARNING = {"learning_rate": 0.01, "max_steps": 2, "logging_steps": 1, "eval_strategy": "steps"}
LEARNING |= {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}


def experts():
    return model(0, "mixtral")


def count_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()


EXACT = {
    "default": lambda f: attach(sft(f, **ONE_WINDOW)),
    "lora": lambda f: attach(sft(f, trainer=lora(), **ONE_WINDOW)),
    "declared": lambda f: attach(sft(f, loss_type="nll", **ONE_WINDOW), loss_weight=count_labels),
    "experts": lambda f: attach(sft(f, policy=experts(), **ONE_WINDOW)),
}


def logged(trainer):
    return [row for row in trainer.state.log_history if "loss" in row]


def every_case(rank, folder):
    results = {}
    for name, make in EXACT.items():
        trainer = make(folder)
        for size in (1, 3):
            trainer.args.per_device_eval_batch_size = size
            results["eval", name, size] = trainer.evaluate()
        results["run", name] = trainer.train().metrics
        (results["train", name],) = logged(trainer)

    def learning():
        return sft(folder, trainer=lora(lora_dropout=0.3), **LEARNING)

    stock = tiny_trl.trained(learning())
    with told() as messages:
        results["harm"] = stock, tiny_trl.trained(attach(learning())), messages
    guarded = attach(learning(), guard=True)
    results["guarded"] = tiny_trl.trained(guarded), guarded.guard.findings, logged(guarded)[0]
    return results


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    return in_world(request.param, every_case, str(tmp_path_factory.mktemp("runs")))


@pytest.mark.parametrize("name", EXACT)
def test_evaluation_and_training_give_the_direct_figures(ranks, name):
    expected = direct_sft(experts() if name == "experts" else model())
    for rank in ranks:
        for size in (1, 3):
            assert_equal(rank["eval", name, size], expected, "eval_")
        assert_equal(rank["train", name], expected)
        assert_equal(rank["run", name], expected, "train_")


def test_num_tokens_counts_each_sample_once(ranks):
    tokens = sum(len(prompt(i) + answer(i)) + 1 for i in range(11))
    assert ranks[0]["train", "default"]["num_tokens"] == tokens


def test_the_weights_and_the_forward_passes_are_the_stock_trainers(ranks):
    for rank in ranks:
        stock, ours, messages = rank["harm"]
        assert ours == stock and not messages


def test_the_guard_finds_nothing_with_lora_and_changes_no_bit(ranks):
    for rank in ranks:
        weights, findings, row = rank["guarded"]
        assert weights == rank["harm"][0] and findings == []
        assert not [key for key in row if key.startswith(("guard", "layers"))]


def accuracy(rows):
    return tiny_trl.mean([tiny_trl.scores(model(), prompt(i), [*answer(i), 1])[2] for i in rows])


def test_named_sets_and_predictions_each_get_their_own_accuracy(tmp_path):
    trainer, rows = attach(sft(tmp_path)), {"a": range(6), "b": range(6, 11)}
    trainer.eval_dataset = {name: trainer.train_dataset.select(r) for name, r in rows.items()}
    metrics = trainer.evaluate() | trainer.predict(trainer.train_dataset).metrics
    expected = {"eval_a": accuracy(rows["a"]), "eval_b": accuracy(rows["b"])}
    expected["test"] = accuracy(range(11))
    assert len(set(expected.values())) == 3
    assert_equal(metrics, {f"{key}_mean_token_accuracy": v for key, v in expected.items()})


def test_the_padding_of_a_flattened_batch_is_no_tokens(tmp_path):
    data = tiny_trl.table(2, input_ids=lambda i: tiny_trl.ids(i, 3 - i))
    options = {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8}
    trainer = attach(sft(tmp_path, data=data, **options))
    metrics = trainer.train().metrics
    assert (metrics["train_tokens"], metrics["train_padded_tokens"]) == (5, 8)


def test_dynamic_fine_tuning_has_its_own_loss_and_no_perplexity(tmp_path):
    metrics = attach(sft(tmp_path, loss_type="dft")).evaluate()
    logs = next(tiny_trl.scored_answers(model()))
    assert_equal(metrics, {"eval_loss": -tiny_trl.mean([row * row.exp() for row in logs])})
    assert "eval_perplexity" not in metrics
