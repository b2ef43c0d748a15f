"""The findings with which the report opens: rules, the previous model, and guardrails."""

from collections.abc import Mapping, Sequence
from typing import Any

from recsys_spark.evaluation.backtest import MODEL, POLICY_TITLES
from recsys_spark.evaluation.gate import PUBLISHED_MODEL
from recsys_spark.report.quality import STANDARD_ERRORS, Finding

IS_GOOD_BY_VERDICT = {"pass": True, "fail": False}


def assess_backtest(backtest: Mapping[str, Any] | None) -> list[Finding]:
    """Compare the model with the best rule on each metric."""
    if not backtest:
        return [Finding(None, "Run `recsys-spark backtest`, and then `report`.")]
    findings, policies = [], backtest["policies"]
    titles = {
        "hit_rate": f"Hit rate of the top {backtest['top_k']}",
        "group_auc": f"AUC within {backtest['group']}s",
    }
    for metric, title in titles.items():
        if not policies[MODEL][metric]:
            findings.append(Finding(None, f"{title}: too few outcomes for an estimate."))
            continue
        values = {name: policy[metric]["value"] for name, policy in policies.items()}
        best_baseline = max((name for name in values if name != MODEL), key=values.__getitem__)
        gain = policies[best_baseline]["model_gain"][metric]
        is_significant = gain["low"] > 0 or gain["high"] < 0
        text = (
            f"{title}: {values[MODEL]:.3f}, against {values[best_baseline]:.3f} for "
            f"{POLICY_TITLES[best_baseline]}"
            f"{'' if is_significant else ', which is not significant'}."
        )
        findings.append(Finding(gain["value"] > 0 if is_significant else None, text))
    return findings


def assess_previous_model(metrics: Mapping[str, Any], titles: Mapping[str, str]) -> list[Finding]:
    findings = []
    for comparison in (metrics.get("gate") or {}).get("comparisons", []):
        if comparison["rival"] == PUBLISHED_MODEL and comparison["rival_loss"]:
            gap = comparison["rival_loss"] - comparison["loss"]
            is_significant = abs(gap) > STANDARD_ERRORS * comparison["standard_error"]
            text = (
                f"{titles[comparison['target']]}: the loss is "
                f"{abs(gap) / comparison['rival_loss']:.1%} {'lower' if gap > 0 else 'higher'}"
                f"{'' if is_significant else ', which is not significant'}."
            )
            findings.append(Finding(gap > 0 if is_significant else None, text))
    return findings or [Finding(None, "This model was compared with no earlier one.")]


def assess_guardrails(
    metrics: Mapping[str, Any],
    rejected_metrics: Mapping[str, Any] | None,
    experiments: Sequence[Mapping[str, Any]],
) -> list[Finding]:
    findings = [Finding(True, "This model passed the gate.")]
    if not metrics.get("gate"):
        findings = [Finding(None, "The gate was off when this model was published.")]
    if rejected_metrics:
        objections = "; ".join(rejected_metrics["gate"]["objections"])
        findings.append(Finding(False, f"A newer model failed the gate: {objections}."))
    return findings + [
        Finding(
            IS_GOOD_BY_VERDICT.get(verdict),
            f"{experiment['name']}, {arm}: the {metric} guardrail result is {verdict}.",
        )
        for experiment in experiments
        for arm, verdicts in experiment.get("guardrails", {}).items()
        for metric, verdict in verdicts.items()
    ]
