"""Trainers of which nothing is known train and log as they would alone, on two ranks."""

import importlib

import pytest
import tokenizers
import torch
import transformers
import trl
from integrations import tiny_trl
from integrations.tiny_models import FAMILIES, Family, arguments
from integrations.tiny_trl import answer, completions, model, pairs, prompt, prompts, table, text
from integrations.trainer_ranks import in_world, told

from truetally.integrations.transformers import attach

STEPS = {"learning_rate": 0.01, "max_steps": 2, "logging_steps": 1, "eval_strategy": "steps"}
STEPS |= {"eval_steps": 2, "per_device_eval_batch_size": 2}
SAMPLING = {"num_generations": 2, "max_completion_length": 4}
REWARDED = {"reward_funcs": lambda completion_ids, **_: [sum(ids) / 9 for ids in completion_ids]}
SELF_TAUGHT = {"distillation_topk": 5, **SAMPLING}


def say(role, tokens):
    return {"role": role, "content": text(tokens)}


def chats():
    return table(5, messages=lambda i: [say("user", prompt(i)), say("assistant", answer(i))])


def taught(folder):
    return {"teacher_model": tiny_trl.saved(folder, model(1))}


def taught_in_bytes(folder):
    tokenizer = tiny_trl.tokenizer()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return taught(folder) | {"processing_class": tokenizer}


def from_trl(name, data, extra=lambda _: {}, *, package="", policy=model, **options):
    def build(folder):
        module = importlib.import_module(f"trl.experimental.{package}") if package else trl
        classes = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
        made = tiny_trl.saved(folder, policy())
        return tiny_trl.build(
            *classes, folder, made, data(), trainer=extra(folder), **STEPS | options
        )

    return build


def sentence_transformer(folder):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    encoder = tiny_trl.saved(folder, FAMILIES["masked"].model(hidden_dropout_prob=0.1).bert)
    embedder = st.SentenceTransformer(encoder.name_or_path, device="cpu")
    return st.SentenceTransformerTrainer(
        embedder,
        arguments(folder, st.SentenceTransformerTrainingArguments, **STEPS),
        train_dataset=completions(5),
        eval_dataset=completions(5),
        loss=losses.MultipleNegativesRankingLoss(embedder),
    )


def scorer():
    return Family("Llama", "ForSequenceClassification", "", 1).model()


def hinted():
    return prompts(6, privileged_context=lambda i: text(answer(i)[:2]))


SHORT = {"max_completion_length": 4}
TRAINERS = {
    "KTO": from_trl("KTO", lambda: completions(7, label=lambda i: i % 2 == 0)),
    "Reward": from_trl("Reward", lambda: pairs(5), policy=scorer),
    "RLOO": from_trl("RLOO", lambda: prompts(5), lambda _: REWARDED, **SAMPLING),
    "Distillation": from_trl("Distillation", lambda: prompts(5), taught, **SHORT),
    "CPO": from_trl("CPO", lambda: pairs(5), package="cpo"),
    "ORPO": from_trl("ORPO", lambda: pairs(5), package="orpo"),
    "GKD": from_trl("GKD", chats, taught, package="gkd", max_new_tokens=4),
    "GOLD": from_trl("GOLD", chats, taught_in_bytes, package="gold", **SHORT),
    "IWOPD": from_trl("IWOPD", chats, taught, package="iw_opd", **SHORT),
    "GMPO": from_trl("GMPO", lambda: prompts(5), lambda _: REWARDED, package="gmpo", **SAMPLING),
    "OnlineDPO": from_trl(
        "OnlineDPO",
        lambda: prompts(5),
        lambda _: REWARDED,
        package="online_dpo",
        max_new_tokens=4,
        eval_strategy="no",
    ),
    "SDFT": from_trl("SDFT", hinted, package="sdft", **SELF_TAUGHT),
    "SDPO": from_trl("SDPO", hinted, lambda _: REWARDED, package="sdpo", **SELF_TAUGHT),
    "sentence-transformers": sentence_transformer,
}
# These derive from a trainer that is known, so some of their figures become the true ones.
CORRECTED = {"GMPO"}


def outcome(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    torch.manual_seed(0)
    weights = tiny_trl.trained(trainer)
    timed = "second", "time", "flos"
    rows = trainer.state.log_history
    return weights, [{k: v for k, v in r.items() if not any(t in k for t in timed)} for r in rows]


def every_case(rank, folder):
    results = {}
    for name, build in TRAINERS.items():
        stock = outcome(build(folder))
        with told() as messages:
            results[name] = stock, outcome(attach(build(folder))), messages
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return in_world(2, every_case, str(tmp_path_factory.mktemp("runs")))


@pytest.mark.parametrize("name", TRAINERS)
def test_the_weights_and_the_forward_passes_are_the_stock_trainers(ranks, name):
    for rank in ranks:
        (stock, _), (ours, _), _ = rank[name]
        assert ours == stock


@pytest.mark.parametrize("name", sorted(TRAINERS.keys() - CORRECTED))
def test_each_figure_stays_as_it_was_and_one_warning_says_so(ranks, name):
    (_, stock), (_, ours), messages = ranks[0][name]
    for theirs, row in zip(stock, ours, strict=True):
        assert {key: row[key] for key in theirs} == pytest.approx(theirs, rel=0, abs=0, nan_ok=True)
    if name == "sentence-transformers":  # which drops the last batch on several ranks
        assert "left out 1 of 5 samples" in messages[-1]
        messages = messages[:-1]
    assert len(messages) == 1 and "stays the Trainer's own" in messages[0], messages
