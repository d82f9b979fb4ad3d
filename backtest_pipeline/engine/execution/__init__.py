"""Run tasks in local workers or on Dask, within the available memory."""
