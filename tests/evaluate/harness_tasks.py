"""Tasks of lm-eval on local files, in a test's project."""

SUMS = """
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: bench/sums.jsonl, train: bench/shots.jsonl}}
test_split: test
fewshot_split: train
output_type: generate_until
doc_to_text: !function prompts.asked
doc_to_target: "{{answer}}"
target_delimiter: ""
generation_kwargs: {until: ["\\n"], max_gen_toks: 4, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
filter_list:
  - {name: whole, filter: [{function: take_first}]}
  - name: first-digit
    filter: [{function: regex, regex_pattern: "([0-9])"}, {function: take_first}]
"""
CHOICE = """
task: choice
dataset_path: json
dataset_kwargs: {data_files: {test: bench/choice.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: options
doc_to_target: label
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
"""
TEXT = """
task: text
dataset_path: json
dataset_kwargs: {data_files: {test: bench/shots.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}}{{answer}}"
metric_list:
  - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}
"""
PROMPTS = """
def asked(doc):
    return doc["question"]
"""


def write_tasks(project):
    pairs = [(a, b) for a in (1, 2, 3) for b in range(4)]
    sums = [{"question": f"{a}+{b}=", "answer": str(a + b)} for a, b in pairs]
    choices = [
        {"question": f"{a}+{b}=", "options": [str(a + b + gap) for gap in (-1, 0, 1)], "label": 1}
        for a, b in pairs[:9]
    ]
    project.write_rows("bench/sums.jsonl", sums)
    project.write_rows("bench/shots.jsonl", sums[::3])
    project.write_rows("bench/choice.jsonl", choices)
    project.write("bench/prompts.py", PROMPTS)
    for name, text in {"sums": SUMS, "choice": CHOICE, "text": TEXT}.items():
        project.write(f"bench/{name}.yaml", text)


def given(*names):
    """The overrides that add these tasks as benchmarks."""
    return [f"eval.benchmarks.{name}=lm_eval:bench/{name}.yaml" for name in names]
