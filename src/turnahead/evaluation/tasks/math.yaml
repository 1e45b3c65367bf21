include: _generative.yaml
task: math
dataset_path: json
doc_to_text: |-
  {{problem}}

  Think step by step. Then give the final answer inside \boxed{}.
doc_to_target: answer
process_results: !function turnahead.evaluation.scoring.boxed
