"""Locate the source line of a leak.

`value_changes` compares recorded runs by statement. `suspects` selects the statements that may
introduce future values, `trials` tests each with a run, `faulty_line` finds the line to fix, and
`diagnosis` builds the findings.
"""
