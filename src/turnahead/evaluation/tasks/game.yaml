# A game's own items: a history, a query, and the words that a right answer holds.
include: _generative.yaml
task: game
dataset_path: json
doc_to_text: query
doc_to_target: answer
process_results: !function turnahead.evaluation.scoring.holds_answer
