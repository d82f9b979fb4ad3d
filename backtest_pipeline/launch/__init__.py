"""From a backtest to a decision: ledger, gates and holdout."""
