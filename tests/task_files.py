"""Local tasks for lm-evaluation-harness, one of each kind that scores likelihoods."""

import json

import yaml

FACTS = [
    ("The capital of France is", "Paris", "a banana"),
    ("One, two, three,", "four", "the seventeenth of March"),
    ("def f(x):\n    return ", "x", "import"),
    ("Naïve café <|endoftext|> The United States of", "America", "cheese"),
    ("word " * 70 + "and a last", "word", "thing"),
]
KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    | {"num_fewshot": 1, "fewshot_split": "test", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": "{{' ' + choices[0]}}"}
    | {"metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"}
    | {"metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}]},
}


def write(folder, kinds=KINDS):
    folder.mkdir(parents=True, exist_ok=True)
    rows = ({"question": question, "choices": choices, "label": 0} for question, *choices in FACTS)
    (folder / "facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "facts.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    for name, fields in kinds.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | fields))
    return [str(folder / f"{name}.yaml") for name in kinds]
