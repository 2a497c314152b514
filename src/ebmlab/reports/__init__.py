"""Statistics, verdicts, tables and figures. They read records, and never train."""
