"""Audit a script or notebook as it is, by changing copies of its data files.

Start at `audit`, which chooses the runs and gives the verdict. It uses, in this order:

    data/       reads the data files, and writes copies with other values from an origin on
    running/    runs the script on such copies, in its own Python
    inside/     is what runs there: it isolates the user's files, and returns the output
    forecasts/  finds the output's forecasts and their origins, and detects their changes
    blame/      locates the source line of a leak

`limitations` and `result` build the report.
"""
