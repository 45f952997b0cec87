"""TRL's DPO and GRPO on 1, 2 and 3 ranks, against direct calculations and stock weights."""

import pytest
import trl
from integrations import tiny_trl
from integrations.tiny_models import arguments
from integrations.tiny_trl import assert_equal, direct_dpo, direct_grpo, dpo, grpo, lora, model
from integrations.trainer_ranks import in_world, told

from truetally.integrations.transformers import TallyMixin, attach

ONE_WINDOW = {"gradient_accumulation_steps": 2, "logging_strategy": "epoch"}


class TalliedDPO(TallyMixin, trl.DPOTrainer):
    pass


def experts(seed=0):
    return model(seed, "mixtral")


EXACT = {
    "dpo": lambda f: dpo(f, TalliedDPO, **ONE_WINDOW),
    "dpo experts": lambda f: attach(
        dpo(f, policy=experts(), trainer={"ref_model": experts(1)}, **ONE_WINDOW)
    ),
    "grpo": lambda f: attach(grpo(f, **ONE_WINDOW)),
}
LEARNING = {"learning_rate": 0.01, "max_steps": 2, "logging_steps": 1, "eval_strategy": "steps"}
LEARNING |= {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
HARMLESS = {
    "dpo lora": lambda f: dpo(f, trainer=lora(), **LEARNING),
    "grpo sampling": lambda f: grpo(
        f, trl.GRPOTrainer, trainer={}, max_completion_length=5, num_iterations=2, **LEARNING
    ),
}


def logged(trainer):
    return [row for row in trainer.state.log_history if "loss" in row]


def every_case(rank, folder):
    results, ranks = {}, arguments(folder).world_size
    for name, make in EXACT.items():
        trainer = make(folder)
        for size in (1, 3):
            # GRPO's ranks must hold whole groups between them.
            whole_groups = name != "grpo" or size * ranks % tiny_trl.GENERATIONS == 0
            trainer.args.per_device_eval_batch_size = size if whole_groups else 2 * size
            results["eval", name, size] = trainer.evaluate()
        results["run", name] = trainer.train().metrics
        (results["train", name],) = logged(trainer)
    for name, make in HARMLESS.items():
        stock = tiny_trl.trained(make(folder))
        with told() as messages:
            results["harm", name] = stock, tiny_trl.trained(attach(make(folder))), messages
    saving = {"save_strategy": "steps", "save_steps": 1, **ONE_WINDOW}
    saving["per_device_train_batch_size"] = 1
    for name, make in {"dpo": dpo, "grpo": grpo}.items():
        attach(make(f"{folder}/{name}", max_steps=1, **saving)).train()
        resumed = attach(make(f"{folder}/{name}", **saving | {"save_strategy": "no"}))
        results["resumed", name] = resumed.train(resume_from_checkpoint=True).metrics
    return results


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    return in_world(request.param, every_case, str(tmp_path_factory.mktemp("runs")))


def direct(name, training):
    if name == "grpo":
        return direct_grpo(12 if training else 7)[0]
    make = experts if "experts" in name else model
    return direct_dpo(make(), make(1))


@pytest.mark.parametrize("name", EXACT)
def test_evaluation_gives_the_direct_figures(ranks, name):
    expected = direct(name, training=False)
    for rank in ranks:
        for size in (1, 3):
            assert_equal(rank["eval", name, size], expected, "eval_")


@pytest.mark.parametrize("name", EXACT)
def test_training_with_accumulation_gives_the_direct_figures(ranks, name):
    expected = direct(name, training=True)
    for rank in ranks:
        assert_equal(rank["train", name], expected)
        assert_equal(rank["run", name], expected, "train_")


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_resumed_run_reports_all_of_its_steps(ranks, name):
    assert_equal(ranks[0]["resumed", name], direct(name, training=True), "train_")


@pytest.mark.parametrize("name", HARMLESS)
def test_the_weights_and_the_forward_passes_are_the_stock_trainers(ranks, name):
    for rank in ranks:
        stock, ours, messages = rank["harm", name]
        assert ours == stock and not messages
