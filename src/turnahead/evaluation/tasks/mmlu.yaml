include: _lettered.yaml
task: mmlu
dataset_path: parquet
process_docs: !function turnahead.evaluation.scoring.mmlu
