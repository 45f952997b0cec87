"""A key's role: as declared, or else by its state's kind and phase, or else by its name."""

import pytest

import truetally as tt
from truetally.keys import Role, Roles, guess
from truetally.states import Invalid, Loss

NAMES = {
    Role.LOSS: "loss|Train Loss|TrainLoss|Loss/train|total_loss|loss/total|running_loss",
    Role.LOSS_PART: "box_loss|loss_cls|cross_entropy_loss|xent|G_L1|loss/recon",
    Role.PENALTY: "kl_loss|d_loss|Loss_G|G_GAN|D_real|actor/pg_loss",
    Role.VALIDATION_LOSS: "eval_loss|Loss/val|avg_val_loss|test/loss",
    Role.REWARD: "reward|critic/score/mean|Total Reward|rollout/ep_rew_mean",
    Role.ACCURACY: "acc|val_accuracy|eval_top1|Acc@1",
    Role.SCORE: "valid/bleu|valid/mAP50-95(B)|eval_reward",
    Role.ERROR: "valid/wer|mse",
    Role.GRADIENT_NORM: "grad_norm|gnorm|actor/grad_norm|Grad Norm",
    Role.LOSS_SCALE: "loss_scale|loss-scale|train/loss_scale",
    Role.LAYER: "layers/loss/grad_norm",
    Role.OTHER: "best_loss|run/loss|loss_weight|min_loss|glossary|blossom",
}


@pytest.mark.parametrize("role", NAMES)
def test_a_name_suggests_a_role_in_any_spelling(role):
    names = NAMES[role].split("|")
    assert {name: guess(name) for name in names} == dict.fromkeys(names, role)


@pytest.mark.parametrize(
    ("keys", "training", "validation"),
    [
        ("nll_loss loss epoch/loss valid/nll_loss valid/loss", "loss", "valid/loss"),
        ("box_loss cls_loss cost val/box_loss", "box_loss cls_loss", "val/box_loss"),
        ("xent valid/xent valid/aux_loss", "xent", "valid/xent"),
        ("loss valid/a_loss valid/b_loss", "loss", "valid/a_loss valid/b_loss"),
        ("loss/recon loss/kl loss", "loss", ""),
        ("epoch/loss valid/nll_loss valid/loss", "epoch/loss", "valid/loss"),
        ("acc valid/bpb", "", "valid/bpb"),
    ],
)
def test_which_losses_speak_for_a_run(keys, training, validation):
    roles = Roles(keys.split())
    assert roles.training_losses == training.split()
    assert [key for key in roles if roles[key] is Role.VALIDATION_LOSS] == validation.split()


def test_a_declared_loss_stands_and_brings_its_validation():
    roles = Roles(["loss", "J", "valid/loss", "valid/J"], {"J": Role.LOSS, "absent": Role.REWARD})
    assert (roles.training_losses, roles.validation_losses[0]) == (["J"], "valid/J")
    assert roles["valid/loss"] is Role.VALIDATION_PART and "absent" not in roles


def test_kinds_and_phases_decide_in_our_own_log(tmp_path):
    with tt.Tally(tmp_path, sinks=[]) as tally:
        tally.loss("fit", [1.0, 2.0], by=[0, 1], labels=["web", "code"])
        tally.mean("aux_loss", 1.0)
        tally.score("loss", [1, 0])  # a benchmark that happens to have this name
        tally.rate("reward", 3)
        with tally.timer("compute_loss"):
            pass
        with tally.phase("wikitext"):
            tally.loss("fit", 2.0, weight=1)
            tally.classify("topic", [0], [0], classes=2)
            tally.add("heard", tt.text.wer(["a b"], ["a c"]))
        tally.flush(1)
    roles = tt.read(tmp_path).roles
    assert (roles.training_losses, roles.validation_losses) == (["fit"], ["wikitext/fit"])
    keys = "loss", "compute_loss", "reward", "fit/web", "wikitext/topic", "wikitext/heard"
    assert [roles[key].better for key in keys] == ["higher", None, None, "lower", "higher", "lower"]
    assert roles.is_held_out("wikitext/topic") and roles.reading("fit/ppl") == "ppl"


@pytest.mark.parametrize(
    ("names", "expected"), [("nll_loss loss", "loss"), ("image text", "image text")]
)
def test_names_break_a_tie_among_losses(names, expected):
    run = tt.Run([tt.Report(dict.fromkeys(names.split(), Loss(1.0, 1)), step=1)])
    assert run.roles.training_losses == expected.split()


def test_a_spoiled_window_does_not_take_a_losss_role():
    states = [Invalid("no weight"), Loss(1.0, 1), Invalid("no weight")]
    run = tt.Run(tt.Report({"fit": state}, step=n) for n, state in enumerate(states))
    assert run.roles.training_losses == ["fit"]
