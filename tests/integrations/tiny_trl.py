"""TRL's trainers on tiny models, and their figures calculated directly, one sample at a time."""

import os
import statistics

import datasets
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import trl
from integrations.tiny_models import FAMILIES, VOCABULARY, arguments
from torch.nn import functional

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
datasets.disable_progress_bars()

EOS, GENERATIONS, BETA = 1, 2, 0.1
LENGTHS = (2, 14, 3, 9, 1, 16, 4, 2, 11, 5, 7)


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{i}" for i in range(2, VOCABULARY))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "w2")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )
    made.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    return made


def model(seed=0, family="llama", **options):
    made = FAMILIES[family].model(eos_token_id=EOS, bos_token_id=None, **options)
    noise = torch.Generator().manual_seed(seed)
    for weight in made.parameters():
        weight.data += 0.1 * seed * torch.randn(weight.shape, generator=noise)
    return made


def saved(folder, made):
    """Return a model that has a path, from which TRL loads its reference."""
    path = f"{folder}/model-{os.getpid()}"
    made.config.architectures = [type(made).__name__]
    made.config.save_pretrained(path)  # the model's own method saves on the first rank only
    safetensors.torch.save_model(made, f"{path}/model.safetensors", {"format": "pt"})
    tokenizer().save_pretrained(path)
    return type(made).from_pretrained(path)


def ids(seed, length):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (length,), generator=generator).tolist()


def text(tokens):
    return "".join(f"w{token} " for token in tokens)


def prompt(index):
    return [2 + index, *ids(index, index % 3)]


def answer(index, which=0):
    return ids(100 + index + 50 * which, LENGTHS[(index + 4 * which) % len(LENGTHS)])


def table(count, **columns):
    rows = [{key: make(i) for key, make in columns.items()} for i in range(count)]
    return datasets.Dataset.from_list(rows)


def prompts(count, **columns):
    return table(count, prompt=lambda i: text(prompt(i)), **columns)


def completions(count=11, **columns):
    return prompts(count, completion=lambda i: text(answer(i)), **columns)


def pairs(count=11):
    return prompts(count, chosen=lambda i: text(answer(i)), rejected=lambda i: text(answer(i, 1)))


def build(cls, config, folder, policy, data, *, trainer=None, **options):
    names = "activation_checkpointing", "gradient_checkpointing"  # the second is the older one
    checkpointing = next(name for name in names if name in config.__dataclass_fields__)
    plain = {"bf16": False, checkpointing: False, "learning_rate": 0}
    made = cls(
        **{"model": policy, "processing_class": tokenizer(), "eval_dataset": data}
        | (trainer or {}),
        args=arguments(folder, config, **plain | options),
        train_dataset=data,
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def lora(**options):
    return {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)}


def sft(folder, cls=trl.SFTTrainer, policy=None, data=None, **options):
    return build(cls, trl.SFTConfig, folder, policy or model(), data or completions(), **options)


def dpo(folder, cls=trl.DPOTrainer, policy=None, trainer=None, **options):
    trainer = {"ref_model": model(1)} if trainer is None else trainer
    return build(cls, trl.DPOConfig, folder, policy or model(), pairs(), trainer=trainer, **options)


def length(completion_ids, **_):
    return [len(tokens) % 5 for tokens in completion_ids]


def first_word(completion_ids, **_):
    return [None if tokens[0] % 4 == 0 else tokens[0] / 7 for tokens in completion_ids]


def scripted(index, which):
    """What the sampler says. Long completions are cut off."""
    tokens = answer(index, which)
    return tokens if len(tokens) > 9 else [*tokens, EOS]


def rollout(texts, trainer):
    first = trainer.args.process_index * len(texts)
    prompt_ids = trainer.processing_class(texts)["input_ids"]
    said = [scripted(p[0] - 2, (first + i) % GENERATIONS) for i, p in enumerate(prompt_ids)]
    logprobs = [[-1.0] * len(tokens) for tokens in said]
    return {"prompt_ids": prompt_ids, "completion_ids": said, "logprobs": logprobs}


class OffPolicy(trl.GRPOTrainer):
    """Trains as if the reference had sampled, so that ratios are clipped from the start."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"old_per_token_logps": batch["ref_per_token_logps"]}


def grpo(folder, cls=OffPolicy, *, trainer=None, **options):
    """Twelve prompts train, as GRPO drops what does not fill a step, and seven evaluate."""
    extra = {"rollout_func": rollout} if trainer is None else trainer
    extra = {"reward_funcs": [length, first_word], "eval_dataset": prompts(7), **extra}
    options = {"num_generations": GENERATIONS, "beta": BETA, "max_completion_length": 16} | options
    policy = saved(folder, model(1))
    made = build(cls, trl.GRPOConfig, folder, policy, prompts(12), trainer=extra, **options)
    if "peft_config" not in extra:
        made.model.load_state_dict(model().state_dict())
    return made


def scores(policy, before, tokens):
    """Return the log-probability, entropy, correctness and mean logit at each of these tokens."""
    with torch.no_grad():
        logits = policy.eval()(torch.tensor([before + tokens])).logits[0].double()
    logits, tokens = logits[len(before) - 1 : -1], torch.tensor(tokens)
    logs = logits.log_softmax(-1)
    chosen = logs[range(len(tokens)), tokens]
    return chosen, -(logs * logs.exp()).sum(-1), logits.argmax(-1) == tokens, logits.mean(-1)


def mean(parts):
    return torch.cat([part.reshape(-1) for part in parts]).double().mean().item()


def scored_answers(policy, which=0):
    rows = [scores(policy, prompt(i), [*answer(i, which), EOS]) for i in range(11)]
    return zip(*rows, strict=True)


def direct_sft(policy):
    logs, entropy, right, _ = scored_answers(policy)
    if trl.__version__.startswith("0."):  # which counts every position, the prompt's too
        rows = (torch.tensor([[*prompt(i), *answer(i), EOS]]) for i in range(11))
        entropy = [torch.special.entr(policy(r).logits.double().softmax(-1)).sum(-1) for r in rows]
    return {"loss": -mean(logs), "entropy": mean(entropy), "mean_token_accuracy": mean(right)}


def direct_dpo(policy, reference):
    figures, rewards, entropies = {}, [], []
    for which, side in enumerate(("chosen", "rejected")):
        logs, entropy, right, logits = scored_answers(policy, which)
        ours = torch.stack([row.sum() for row in logs])
        theirs = torch.stack([row.sum() for row in next(scored_answers(reference, which))])
        rewards.append(BETA * (ours - theirs))
        entropies += entropy
        figures[f"logps/{side}"], figures[f"logits/{side}"] = mean([ours]), mean(logits)
        figures[f"rewards/{side}"] = mean(rewards[-1:])
        figures.setdefault("mean_token_accuracy", mean(right))
    margins = rewards[0] - rewards[1]
    return figures | {
        "loss": mean([-functional.logsigmoid(margins)]),
        "entropy": mean(entropies),
        "rewards/margins": mean([margins]),
        "rewards/accuracies": mean([margins > 0]),
    }


def direct_grpo(count):
    rows = [(prompt(i), scripted(i, j)) for i in range(count) for j in range(GENERATIONS)]
    said = [tokens for _, tokens in rows]
    by_function = {"length": length(said), "first_word": first_word(said)}
    rewards = [a + (b or 0) for a, b in zip(*by_function.values(), strict=True)]
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, GENERATIONS)
    spread = groups.std(1, keepdim=True)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (spread + 1e-4)).flatten()
    policy, reference = model(), model(1)
    losses, divergences, entropies, lows, highs = [], [], [], [], []
    for row, advantage in zip(rows, advantages, strict=True):
        logs, entropy, *_ = scores(policy, *row)
        gap = scores(reference, *row)[0] - logs
        ratio = (-gap).exp()
        divergences.append((gap.exp() - gap - 1) * ratio)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        losses.append(BETA * divergences[-1] - gain)
        lows.append((ratio < 0.8) & (advantage < 0))
        highs.append((ratio > 1.2) & (advantage > 0))
        entropies.append(entropy)
    figures = {
        "loss": mean(losses),
        "kl": mean(divergences),
        "entropy": mean(entropies),
        "clip_ratio/low_mean": mean(lows),
        "clip_ratio/high_mean": mean(highs),
        "clip_ratio/region_mean": mean(lows) + mean(highs),
        "clip_ratio/low_min": min(mean([row]) for row in lows),
        "clip_ratio/high_max": max(mean([row]) for row in highs),
        "reward": statistics.mean(rewards),
        "reward_std": statistics.stdev(rewards),
        "frac_reward_zero_std": mean([spread == 0]),
        "completions/clipped_ratio": statistics.mean(tokens[-1] != EOS for tokens in said),
    }
    for name, values in by_function.items():
        values = [value for value in values if value is not None]
        figures[f"rewards/{name}/mean"] = statistics.mean(values)
        figures[f"rewards/{name}/std"] = statistics.stdev(values)
    for name, function in {"mean": statistics.mean, "min": min, "max": max}.items():
        ended = [len(tokens) for tokens in said if tokens[-1] == EOS]
        figures[f"completions/{name}_length"] = function(map(len, said))
        figures[f"completions/{name}_terminated_length"] = function(ended)
    return figures, losses


def assert_equal(found, expected, prefix=""):
    found = {key: found[prefix + key] for key in expected}
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)


def trained(trainer):
    """Train, and return the weights' bits and how many forward passes the model made."""
    passes = []
    embeddings = next(m for m in trainer.model.modules() if isinstance(m, torch.nn.Embedding))
    embeddings.register_forward_hook(lambda *_: passes.append(1))
    before = [p.tolist() for p in trainer.model.parameters()]
    trainer.train()
    after = [p.tolist() for p in trainer.model.parameters()]
    assert after != before
    return after, len(passes)
