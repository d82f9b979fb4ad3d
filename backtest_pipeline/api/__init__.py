"""The Python API: backtests of in-memory frames and objects, and results that render themselves."""
