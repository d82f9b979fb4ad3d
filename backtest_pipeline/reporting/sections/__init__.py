"""The sections of the report. Each is a function from a ReportData to a Section, or to None."""
