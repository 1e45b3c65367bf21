# Zero-shot and generative, with the chat template and no stop string. The token limit is the profile's.
output_type: generate_until
test_split: test
num_fewshot: 0
generation_kwargs:
  until: []
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
