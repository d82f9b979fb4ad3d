"""The launch decision, the gates, and the candidates that were tried."""

from backtest_pipeline.formatting import (
    format_count,
    format_metric_label,
    format_number,
    format_percent,
    get_loss_noun,
)
from backtest_pipeline.launch.approval import Decision, Gain, GateResult
from backtest_pipeline.reporting.blocks import Block, Message, Section, TableBlock, Tone
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.text.launch_status import LaunchStatus, describe_holdout_test

MAX_MODELS = 5  # gates are shown for this many of the best models
GATES_HEADING = "Gates in the backtest"
_HEADERS = ["Gate", "Value", "Outcome"]


def build_decision_tables(decision: Decision) -> list[TableBlock]:
    def format_gain_row(choice: str, gain: Gain) -> list[str]:
        return [choice, format_percent(gain.by_volume, "+"), format_percent(gain.equal_weight, "+")]

    choices = [format_gain_row(f"{decision.model} in every series", decision.gain)]
    if decision.canary_gain:
        choices.append(
            format_gain_row(f"{decision.model} only where it passes", decision.canary_gain)
        )
    note = (
        f"The share of the {get_loss_noun(decision.metric)} of {decision.baseline} that is "
        "removed. Below zero it is a loss. Overall, large series count for more."
    )
    if decision.canary_gain:
        note += " The series that pass were picked on this very test, so expect somewhat less."
    rows, tones = (
        [_format_gate_cells(gate) for gate in decision.gates],
        _get_gate_tones(decision.gates),
    )
    return [
        TableBlock("Gates on the holdout", _HEADERS, rows, words=(0, 2), tones=tones),
        TableBlock(
            "Gain over the baseline", ["Using", "Overall", "In the average series"], choices, note
        ),
    ]


def build_decision_section(status: LaunchStatus) -> Section | None:
    if (decision := status.decision) is None:
        return None
    if status.inactive_reason:
        notice = Message(
            "No longer in force",
            f"{status.inactive_reason} {describe_holdout_test(decision)}",
            "caution",
        )
        return Section(
            f"Earlier test of {decision.model}", [notice, *build_decision_tables(decision)]
        )
    blocks: list[Block] = [*build_decision_tables(decision)]
    if decision.decision == "canary":
        lists = {"stay on the baseline": decision.held_back, "may switch": decision.canary_series}
        blocks += [
            Message(f"{format_count(len(names), 'series')} {action}", ", ".join(names), "plain")
            for action, names in lists.items()
        ]
    return Section(f"Launch decision on {decision.model}", blocks)


def build_gates_table(report: ReportData) -> TableBlock:
    """Return the gate results, with no rows if the study sets neither gates nor a holdout."""
    models = [m for m in dict.fromkeys([*report.models, *report.gates]) if m in report.gates]
    model_gates = [(model, gate) for model in models[:MAX_MODELS] for gate in report.gates[model]]
    rows = [[model, *_format_gate_cells(gate)] for model, gate in model_gates]
    note = "How each model does on this backtest. Only the final test, on the holdout, decides."
    if len(models) > MAX_MODELS:
        note += f" These are the best {MAX_MODELS} of {len(models):,}; summary.json has them all."
    tones = _get_gate_tones([gate for _, gate in model_gates])
    return TableBlock("", ["Model", *_HEADERS], rows, note, (0, 1, 3), tones)


def build_gates_section(report: ReportData) -> Section | None:
    return Section(GATES_HEADING, [build_gates_table(report)]) if report.gates else None


def _format_gate_cells(gate: GateResult) -> list[str]:
    metric, _, limits = gate.rule.partition(" ")
    rule = f"{format_metric_label(metric)} {limits}" if gate.rule else gate.name
    name = rule if gate.rule in ("", gate.name) else f"{gate.name}: {rule}"
    value = format_percent(gate.value) if gate.share else format_number(gate.value)
    failure = gate.reason if gate.reason.startswith("fails") else f"fails: {gate.reason}"
    return [name, value, "passes" if gate.passed else failure.strip(": ")]


def _get_gate_tones(gates: list[GateResult]) -> dict[int, Tone]:
    return {index: "good" if gate.passed else "bad" for index, gate in enumerate(gates)}


def build_tuning_section(report: ReportData) -> Section | None:
    folds = report.result.folds
    if "chosen" not in folds or folds["chosen"].isna().all():
        return None
    chosen = folds.groupby(["model", "chosen"], sort=False)["origin"].agg(["size", "max"])
    rows = [
        [*names, f"{origin_count:,}", report.format_origin(last_origin)]
        for names, origin_count, last_origin in chosen.itertuples()
    ]
    note = "At each origin, the model took the settings that had done best up to then."
    headers = ["Model", "Settings", "Origins", "Last chosen at"]
    return Section("Tuning", [TableBlock("", headers, rows, note, words=(0, 1))])
