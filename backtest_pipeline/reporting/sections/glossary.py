"""Definitions of the forecasting terms that the pages use."""

from backtest_pipeline.reporting.blocks import Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData

_DEFINITIONS = {
    "Actual": "What really happened. It is provisional while it may still be revised.",
    "Baseline": "The forecast to beat: a simple rule, or the one in use today.",
    "Bias": "How far the forecasts add up to too much (+) or too little (-).",
    "Coverage": "The share of the actuals that fell within the forecast's interval.",
    "Error (WAPE)": "All misses, high or low, added up and divided by the actual volume.",
    "Gain": "The share of another model's error that a model removes. Also called skill.",
    "Gate": "A limit that a model must meet to launch, set beforehand.",
    "Holdout": "A period that is kept unseen, for one final test before a launch.",
    "Horizon": "How many periods ahead a forecast looks. The first is 1.",
    "Interval": "The range that an actual is expected to fall in, such as 8 times in 10.",
    "Leak": "Use of data that was not yet known. It makes a backtest look better than real life.",
    "MAE": "The average miss, in the unit of what is forecast.",
    "Origin": "The moment at which a forecast is made. It may use only what was known before.",
    "p": "How often luck alone gives so large a difference. Under 0.05 counts as unlikely.",
    "Series": "One of the things that are forecast, such as one item in one shop.",
}


def build_glossary_section(report: ReportData) -> Section:
    rows = [list(entry) for entry in _DEFINITIONS.items()]
    return Section("Glossary", [TableBlock("", ["Word", "Meaning"], rows, words=(0, 1))])
