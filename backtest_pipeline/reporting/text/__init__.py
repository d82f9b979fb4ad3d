"""The sentences that the terminal, the report and the notebook share."""
