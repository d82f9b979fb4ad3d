load_from:
  - python_module:
      module_name: backtest_pipeline.definitions
      location_name: backtest
      working_directory: .
