include: _lettered.yaml
task: gpqa
dataset_path: csv
process_docs: !function turnahead.evaluation.scoring.gpqa
