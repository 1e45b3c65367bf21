include: _generative.yaml
doc_to_text: |-
  {{problem}}

  {{options}}

  Think step by step. Then end with a line of its own in the form "Answer: X", where X is A, B, C or D.
doc_to_target: letter
process_results: !function turnahead.evaluation.scoring.letter
