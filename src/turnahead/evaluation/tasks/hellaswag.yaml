include: _lettered.yaml
task: hellaswag
dataset_path: parquet
process_docs: !function turnahead.evaluation.scoring.hellaswag
description: "Which ending is the most plausible way for this passage to go on?\n\n"
