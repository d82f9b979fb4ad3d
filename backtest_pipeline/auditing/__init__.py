"""The audit: perturb source data, rerun the real code, and compare its output."""
