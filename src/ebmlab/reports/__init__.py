"""Make statistics, verdicts, tables and figures from records. Nothing here trains a model."""
