_target_: ebmlab.runs.CsvLogger
