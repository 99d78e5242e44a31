"""What keys' names say: which way is best, which keys belong together, and which matter most."""

import re
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from steptally.reading import pooling


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSSES = _set("loss losses error errors err perplexity ppl")
_REWARDS = _set("reward rewards rew return returns")
# These keep their direction after any other words, as in `policy_loss` and `format_reward`.
_LOWER_ENDINGS = _LOSSES | _set("nll mse rmse mae crossentropy")
_HIGHER_ENDINGS = _REWARDS | _set("acc accuracy fscore auc auroc")
_LOWER = _LOWER_ENDINGS | _set(
    "rmsle msle mape smape mase crps wer cer ter eer fid kid fvd lpips kl kld divergence cost "
    "regret bpb bpc bpd bce ce xent ece brier latency epe ade fde"
)
_HIGHER = _HIGHER_ENDINGS | _set(
    "auprc ap map precision recall iou miou dice psnr ssim bleu rouge rougel meteor cider chrf "
    "ndcg mrr success win winrate correct pass em exact explained pearson pearsonr spearman "
    "spearmanr mcc likelihood throughput fps sps mfu"
)
# These say where or how a metric was taken, and leave its direction alone.
_NEUTRAL = _set(
    "train training val valid validation eval test dev mean avg average median min max total sum "
    "best final epoch step batch ep episode episodes episodic rate score top at k b macro micro "
    "approx match value policy actor critic metrics rollout charts"
)
# A loss is often named for what it is made from, as in `loss_iou`.
_LOSS_TERMS = _set("iou giou dice cls box bbox reg mask rpn loc aux")
# Anywhere in a key, these make it a time, a setting, a spread or an opposite.
_UNCERTAIN = _set(
    "time timing timer seconds ms duration std count num coef coeff weight weights scale norm "
    "rejected neg negative penalty"
)
_TIMES = _set("time timing timer second seconds ms duration")
_TUNE_KEYS = _set(
    "timestamp time_this_iter_s time_total_s time_since_restore done pid "
    "iterations_since_restore timesteps_since_restore should_checkpoint"
)
_HISTOGRAM_TOTALS = _set("min max sum nan posinf neginf")
# Counters and clocks of Stable-Baselines3, Lightning, Transformers and wandb.
_COUNTERS = _set(
    "time/iterations time/episodes time/fps time/time_elapsed time/total_timesteps "
    "train/n_updates epoch train/epoch global_step train/global_step"
)


def goal_of(key: str) -> str | None:
    """Return "min" or "max" if the name makes that certain. A wrong guess is worse than none.

    The last part that is not neutral decides: `loss/accuracy/mean` is an accuracy.
    """
    parts = list(map(_words, key.split("/")))
    everything = {word for part in parts for word in part}
    if everything & _UNCERTAIN:
        return None
    words = next(filter(None, ([w for w in p if w not in _NEUTRAL] for p in parts[::-1])), None)
    if words is None:
        return "max" if everything & {"score", "top"} else None
    if words[-1] in _LOWER_ENDINGS or (words[0] == "loss" and _LOSS_TERMS.issuperset(words[1:])):
        return None if "win" in words else "min"
    if _LOWER.issuperset(words):
        return "min"
    is_higher = _HIGHER.issuperset(words) or words[-1] in _HIGHER_ENDINGS
    # `loss/dice` may be the score, or the loss that is made from it.
    may_be_loss = everything & _LOSSES and words[-1] not in ("acc", "accuracy", "explained")
    return "max" if is_higher and not may_be_loss and _LOWER.isdisjoint(words) else None


def _words(name: str) -> list[str]:
    """Split at capitals too, as in `valMAE`. Digits are dropped, as in `top5`."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z]{2}|[A-Z][a-z])", " ", name).lower()
    name = re.sub(r"cross[ _-]?entropy", "crossentropy", name).replace("f1", " fscore ")
    name = re.sub(r"explained[ _]var\w*", "explained", name)
    return re.findall(r"[a-z]+", re.sub(r"loss\b", " loss", name))


def headlines(keys: Sequence[str]) -> dict[str, str]:
    """Return the plainest key that is a "loss", and the plainest that is a "reward"."""
    chosen = {}
    for name, kind in (("loss", {"loss", "losses"}), ("reward", _REWARDS)):
        if found := [key for key in keys if _traits(key)[0] & kind and _traits(key)[1]]:
            chosen[name] = min(found, key=lambda key: len(_traits(key)[0] - _NEUTRAL))
    return chosen


def by_interest(keys: Iterable[str]) -> list[str]:
    """Order keys for a first look: a loss and a reward, what else has a goal, and times last."""
    listed = list(keys)
    others = sorted(listed, key=lambda key: (bool(_traits(key)[0] & _TIMES), not _traits(key)[1]))
    return list(dict.fromkeys([*headlines(listed).values(), *others]))


@lru_cache(maxsize=1 << 15)  # The runs of a sweep have the same keys.
def _traits(label: str) -> tuple[frozenset[str], bool]:
    """Return a key's words, and whether they tell which way is best."""
    return frozenset(_words(label)), bool(goal_of(label.rpartition(":")[2]))


def is_bookkeeping(key: str, keys: Container[str]) -> bool:
    """Is it a histogram's total, or something that wandb or Ray Tune adds to every row?"""
    group, _, name = key.rpartition("/")
    if key == "_runtime" or (name in _HISTOGRAM_TOTALS and f"{group}/edges" in keys):
        return True
    return "trial_id" in keys and (key in _TUNE_KEYS or key.startswith("config/"))


def details(keys: Iterable[str]) -> set[str]:
    """Return the bookkeeping, the counters, and the keys for which a mean can stand."""
    roles = pooling.roles_of(tuple(keys))
    return fold(roles).hidden | {
        key
        for key, role in roles.items()
        if is_bookkeeping(key, roles)
        or key in _COUNTERS
        or role is pooling.TOTAL
        or (key.endswith(("/min", "/max", "/std")) and pooling.sibling(key, "mean") in roles)
    }


class Folds(NamedTuple):
    """Lets one line stand for the several keys of an aggregate or a histogram."""

    # For each aggregate's mean, the last parts of the keys beside it.
    aggregates: dict[str, list[str]]
    # For each histogram's `counts`, the name that it was logged under.
    histograms: dict[str, str]
    # The keys that those stand for.
    hidden: set[str]


def fold(keys: Iterable[str]) -> Folds:
    folds = Folds({}, {}, set())
    roles = pooling.roles_of(tuple(keys))
    for key, role in roles.items():
        group, _, name = key.rpartition("/")
        if role.stands_alone:
            continue
        if role.adds_up and name != "mean" and f"{group}/mean" in roles:
            folds.aggregates.setdefault(f"{group}/mean", []).append(name)
            folds.hidden.add(key)
        elif role is pooling.HISTOGRAM["counts"] and name == "counts":
            folds.histograms[key] = group
        elif role in pooling.HISTOGRAM.values():
            folds.hidden.add(key)
    return folds
