"""The report's summary answers: whether the backtest can be trusted, and which model is best."""

from itertools import takewhile

from backtest_pipeline.evaluation.comparison import SIGNIFICANCE_LEVEL, Skill
from backtest_pipeline.formatting import (
    format_count,
    format_date_range,
    format_list,
    format_metric_name,
    format_metric_value,
    format_p_value,
    format_percent,
    get_loss_noun,
)
from backtest_pipeline.reporting.blocks import Answer, Tone
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.sections import missed, release
from backtest_pipeline.verdicts import PASSING

MAX_SUMMARY_FINDINGS = 3
_VERDICT_DESCRIPTIONS = {
    "leak": "used data that was not yet known at the origin (a leak), and so got no scores",
    "bypass": "read data from outside the study's sources, and so got no scores",
    "nondeterministic": "gave different forecasts for the same data, so a leak cannot be ruled out",
    "inconclusive": "did not react when known data was changed, so a leak cannot be ruled out",
}
_UNSCORED_DESCRIPTIONS = {
    "no_actual": "without an actual",
    "provisional": "whose actual may still be revised",
    "unmatched": "that another model did not make",
    "no_weight": "whose weight was not known",
}


def build_trust_answer(report: ReportData) -> Answer:
    result = report.result
    details = [
        f"{format_list(models)} {meaning}."
        for verdict, meaning in _VERDICT_DESCRIPTIONS.items()
        if (
            models := [
                model
                for model, model_verdict in report.verdicts.items()
                if model_verdict == verdict
            ]
        )
    ]
    if result.leaking_sources:
        details.insert(
            1, f"The leak comes through the source {format_list(result.leaking_sources)}."
        )
    # Failed no_leakage checks are already covered by the verdicts above.
    unreported = [
        finding for finding in report.findings if finding.warning or finding.check != "no_leakage"
    ]
    findings = [*report.failures, *unreported]
    details += [
        f"{'Warning: ' if finding.warning else ''}{finding.summary_line}"
        for finding in findings[:MAX_SUMMARY_FINDINGS]
    ]
    if omitted_count := len(findings[MAX_SUMMARY_FINDINGS:]):
        details.append(
            f"There {'are' if omitted_count > 1 else 'is'} {omitted_count:,} more further down."
        )
    clean_models = [
        m
        for m, model_verdict in result.verdicts.items()
        if model_verdict == "clean" and m in report.ranking
    ]
    if clean_models:
        details.append(
            f"{format_list(clean_models)} passed the leak audit: changing data from after the "
            "origin changed no forecast."
        )
    headline, tone = _choose_trust_headline(report)
    return Answer("Can this backtest be trusted?", headline, details + list_caveats(report), tone)


def _choose_trust_headline(report: ReportData) -> tuple[str, Tone]:
    result, prefix = report.result, "Only in part" if report.ranking else "No"
    if report.verdicts and report.verdict not in PASSING:
        descriptions = {"leak": "found a leak", "bypass": "found data that the study does not list"}
        return (
            f"{prefix}. The audit {descriptions.get(report.verdict, 'could not rule out a leak')}.",
            "bad",
        )
    if failed := result.incomplete:
        return f"{prefix}. {format_list(failed, 3)} failed, and cannot win.", "bad"
    if not result.ok:
        return f"Not as it stands. {report.findings[0].description}.", "bad"
    if result.verdict == "unaudited":
        return "Not proven. The leak audit was off.", "caution"
    if warning_count := len(report.findings):
        phrase = f"are {warning_count:,} warnings" if warning_count > 1 else "is a warning"
        return f"No leak was found, but there {phrase}.", "caution"
    if result.assumptions.keys() - report.study.sources.keys():
        return "No leak was found, but a pretrained model may have seen the future.", "caution"
    if result.unwatched:
        return "No leak was found, but not every file access could be watched.", "caution"
    if result.assumptions:
        return "Yes, if the data arrives as promptly as stated. No leak was found.", "good"
    return "Yes. No leak was found.", "good"


def list_caveats(report: ReportData) -> list[str]:
    """Return sentences on the assumptions behind the metrics, and on what they exclude."""
    caveats = []
    if assumed := report.result.assumptions:
        stated = [
            f'the source "{name}" is {claim}' for name, claim in report.study.assumptions.items()
        ]
        model_assumptions = {
            name: assumed[name] for name in assumed if name not in report.study.sources
        }
        for claim in dict.fromkeys(model_assumptions.values()):
            model_names = [
                name for name, model_claim in model_assumptions.items() if model_claim == claim
            ]
            stated.append(
                f"{format_list(model_names)} {'are' if model_names[1:] else 'is'} {claim}"
            )
        caveats.append(f"Assumed, since no audit can check it: {'; '.join(stated)}.")
    unwatched = report.result.unwatched
    for sentence in dict.fromkeys(
        message for sentences in unwatched.values() for message in sentences
    ):
        models = [model for model in unwatched if sentence in unwatched[model]]
        caveats.append(f"Not watched in {format_list(models)}: {sentence}")
    if weight := report.study.weight:
        caveats.append(f"Each error is multiplied by {weight}, and MAE is in that unit.")
    caveats += missed.describe_missed_forecasts(report)
    descriptions = dict(_UNSCORED_DESCRIPTIONS)
    if report.study.condition_columns:
        descriptions["no_actual"] = "for periods that are excluded, closed or without an actual"
    unscored = report.scored.unscored.items()
    if parts := [
        f"{format_count(rows, 'forecast')} {descriptions[reason]}"
        for reason, rows in unscored
        if rows
    ]:
        caveats.append(f"Not scored: {format_list(parts)}.")
    skipped = report.result.skipped
    for reason in dict.fromkeys(skipped.values()):
        origins = [origin for origin in skipped if skipped[origin] == reason]
        caveats.append(
            f"Skipped: {format_count(len(origins), 'origin')}, {format_date_range(origins)} "
            f"({reason.rstrip('.')})."
        )
    if ledger_error := report.result.ledger_error:
        caveats.append(
            f"This run is not in the ledger: the study's folder refused it ({ledger_error})."
        )
    return caveats


def build_winner_answer(report: ReportData) -> Answer:
    question = "Which model is best, and by how much?"
    if not report.ranking:
        if report.models or not report.result.ok:
            reason = "Every model failed, or did not pass the leak audit."
            return Answer(question, "None can be named.", [reason])
        return Answer(question, "Nothing is scored yet.", ["No forecast has a final actual yet."])
    best, baseline, details = report.focus_model, report.baseline, [_describe_errors(report)]
    if baseline not in report.models:
        details.append(f"The baseline, {baseline}, has no scores to compare with.")
        return Answer(question, f"{best} has the lowest error.", details, "caution")
    if (skill_result := report.focus_skill) is None:
        return Answer(question, f"Only the baseline, {best}, has scores.", details)
    margin = f"{format_percent(skill_result.skill)} less {get_loss_noun(report.ranking_metric)}"
    if best == baseline:
        competitor_phrase = (
            "other model that ran properly" if report.ineligible_models else "other model"
        )
        if (skill_result.skill or 0) > 0:
            details = [f"It has {margin} than the next best, {report.reference_model}.", *details]
            details += _describe_evidence(report, skill_result)
        headline = f"The baseline, {best}. No {competitor_phrase} beats it."
        return Answer(question, headline, details + _describe_hindsight(report), "caution")
    details += (
        _describe_evidence(report, skill_result)
        + _describe_runner_up(report)
        + _describe_hindsight(report)
    )
    details += release.describe_release_effect(report, best)
    if skill_result.skill is None or skill_result.skill <= 0:
        headline = f"{best}, but only because the baseline cannot win."
        return Answer(question, headline, details, "caution")
    if skill_result.significant:
        headline = f"{best} beats the baseline, with {margin}."
        if tied_models := _list_tied_runners_up(report):
            headline += f" {format_list(tied_models, 2)} may be just as good."
        return Answer(question, headline, details, "good")
    headline = f"{best} has {margin} than the baseline, {_describe_uncertainty(skill_result)}."
    return Answer(question, headline, details, "caution")


def _describe_uncertainty(skill_result: Skill) -> str:
    if skill_result.win_rate == 1 and skill_result.origins > 1:
        return "and wins at every origin. It takes more origins to be sure"
    if skill_result.p_value is None:
        return "but there are too few origins to tell"
    return "but that could be chance"


def _list_tied_runners_up(report: ReportData) -> list[str]:
    """Return the consecutive runners-up that tie with the best model.

    A model that ranks below a significantly beaten one ties only because its variance is high.
    """
    return list(takewhile(lambda model: model in report.comparison.tied, report.ranking[1:]))


def _describe_errors(report: ReportData) -> str:
    def format_comparison(metric: str, unit: str = "") -> str:
        focus_value, *reference_values = (
            format_metric_value(metric, report.get_metric(model, metric))
            for model in report.compared_models
        )
        return f"{focus_value}{unit}" + "".join(
            f", against {value} for {report.reference_model}" for value in reference_values
        )

    unit = " of the actual volume (WAPE)" if report.metric == "wape" else " on average (MAE)"
    sentence = f"Its forecasts are off by {format_comparison(report.metric, unit)}."
    if report.ranking_metric == "cost":
        cost = report.study.cost
        sentence += (
            f" If a unit too few costs {cost.under:g} and a unit too many {cost.over:g}, that "
            f"comes to {format_comparison('cost', ' per forecast')}."
        )
    elif report.ranking_metric not in ("mae", "wape"):
        sentence += (
            f" Its {format_metric_name(report.ranking_metric)}, by which models are ranked, is "
            f"{format_comparison(report.ranking_metric)}."
        )
    return sentence


def _describe_evidence(report: ReportData, skill_result: Skill) -> list[str]:
    series_count, origin_count, wins = (
        len(report.get_metrics_by("series")),
        skill_result.origins,
        [],
    )
    if origin_count > 1:
        wins.append(
            f"at {round(skill_result.win_rate * origin_count):,} of {origin_count:,} origins"
        )
    if series_count > 1:
        wins.append(
            f"in {round(skill_result.series_win_rate * series_count):,} of {series_count:,} series"
        )
    sentences = (
        [f"It does better {format_list(wins)}.{_describe_skill_range(skill_result)}"]
        if wins
        else []
    )
    return [*sentences, _describe_significance(report, skill_result)]


def _describe_skill_range(skill_result: Skill) -> str:
    # The interval is uncorrected, so omit it when the multiple-comparison correction decides.
    if skill_result.low is not None and (
        skill_result.significant or (skill_result.p_value or 0) >= SIGNIFICANCE_LEVEL
    ):
        bounds = f"{format_percent(skill_result.low)} and {format_percent(skill_result.high)}"
        return f" Its true gain is likely between {bounds} (95% interval)."
    worst, best = (
        format_percent(skill_result.at_worst_origin),
        format_percent(skill_result.at_best_origin),
    )
    if worst == best:
        return ""
    return f" From one origin to another, its gain ranged from {worst} to {best}."


def _describe_significance(report: ReportData, skill_result: Skill) -> str:
    trial_count, prior_count = report.comparison.trial_count, report.result.prior_trials.count
    trials_phrase = f"the {trial_count:,} models tried on this period"
    if prior_count:
        trials_phrase += f", {prior_count:,} of them in earlier runs"
    is_best_of_several = trial_count > 1 and report.focus_model != report.baseline
    best_of_sentence = f" It is the best of {trials_phrase}." if is_best_of_several else ""
    if skill_result.p_value is None:
        return (
            f"To rule out chance, it takes {skill_result.origins_needed} scored origins or "
            f"more.{best_of_sentence}"
        )
    p_text = format_p_value(skill_result.p_value)
    if skill_result.significant:
        correction_phrase = f", even allowing for {trials_phrase}" if trial_count > 1 else ""
        return f"That is unlikely to be chance ({p_text}){correction_phrase}."
    if skill_result.p_value < SIGNIFICANCE_LEVEL:
        return (
            f"Alone, that would hardly be chance ({p_text}). But it could be luck among "
            f"{trials_phrase}."
        )
    return (
        "The difference varies too much between origins to rule out chance "
        f"({p_text}).{best_of_sentence}"
    )


def _describe_runner_up(report: ReportData) -> list[str]:
    best, *others = report.ranking
    if not others or others[0] == report.baseline:
        return []
    best_loss, runner_up_loss = (
        report.get_metric(model, report.ranking_metric) for model in (best, others[0])
    )
    if best_loss == runner_up_loss:
        return [f"It ties with {others[0]}."]
    qualifier = ", which could be chance" if others[0] in report.comparison.tied else ""
    sentence = (
        f"It is {format_percent(1 - best_loss / runner_up_loss)} ahead of the runner-up, "
        f"{others[0]}{qualifier}."
    )
    if high_variance_models := report.comparison.tied[len(_list_tied_runners_up(report)) :]:
        sentence += (
            f" Its lead over {format_list(high_variance_models, 2)} is larger, but too unsteady to "
            "be sure of."
        )
    return [sentence]


def _describe_hindsight(report: ReportData) -> list[str]:
    gap = report.hindsight
    focus_gap = gap[(gap["model"] == report.focus_model) & (gap["hindsight"] == "all")]
    return [
        "A backtest with hindsight, on today's final data, would have claimed "
        + (
            "the same."
            if hindsight_error == point_in_time_error
            else f"an error of {format_metric_value(report.metric, hindsight_error)}."
        )
        for point_in_time_error, hindsight_error in focus_gap[["honest", "claimed"]].to_numpy()
    ]
