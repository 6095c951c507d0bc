"""What users ask about the choice of algorithm: `plan`, `explain`, `tune` and `build_info`."""
