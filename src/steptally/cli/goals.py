"""Tell from a key's name whether lower or higher is better. A wrong guess is worse than none."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSS = re.compile(r"loss|error|perplexity")
_LOWER = _words(
    "err ppl nll mse rmse rmsle msle mae mape smape mase crps wer cer ter eer fid kid fvd lpips "
    "kl kld divergence cost regret bpb bpc bpd bce ce xent crossentropy ece brier latency epe "
    "ade fde"
)
_HIGHER = _words(
    "acc accuracy top fscore auc auroc auprc ap map precision recall iou miou dice psnr ssim bleu "
    "rouge rougel meteor cider chrf ndcg mrr reward rewards rew return returns success win winrate "
    "correct pass em exact explained pearson pearsonr spearman spearmanr mcc likelihood throughput "
    "fps sps mfu"
)
# Settings and spreads, such as `loss_scale` and `reward/std`, are neither.
_NEITHER = _words(
    "std var count num coef coeff weight scale lr norm len length entropy rejected neg negative "
    "time duration drop penalty gap"
)
# `loss/dice` may be the score or the loss made from it.
_ALSO_LOSSES = _words("iou dice ssim reward return score likelihood")


def goal_of(key: str) -> str | None:
    """The last part of the key that says anything decides: `loss/accuracy` is an accuracy."""
    if "timing" in key.lower():  # verl's `timing_s/reward` is how long the rewards took.
        return None
    parts = re.sub(r"cross[ _-]?entropy", "crossentropy", key, flags=re.IGNORECASE).split("/")
    while parts:
        part = parts.pop()
        # Both ways, for `valMAE` and for `mAP`. Digits are dropped, as in `top5`.
        spellings = f"{part} {re.sub(r'(?<=[a-z])(?=[A-Z])', ' ', part)}".lower()
        words = set(re.findall(r"[a-z]+", spellings.replace("f1", " fscore ")))
        is_loss, is_lower = bool(_LOSS.search(spellings)), bool(words & _LOWER)
        if words & (_NEITHER - {"entropy"} if is_loss else _NEITHER):
            return None
        if is_loss:
            return "min"
        if is_lower:
            return None if words & _HIGHER - {"top"} else "min"
        if words & _HIGHER or "score" in words:
            return None if words & _ALSO_LOSSES and _LOSS.search("/".join(parts).lower()) else "max"
    return None
