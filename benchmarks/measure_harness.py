"""lm-evaluation-harness with transformers, on the rows that `stoker eval` reads.

    python benchmarks/measure_harness.py MODEL ROWS FOLDER TASK.jsonl.xz...

For each task it prints the harness's figures, and keeps every choice's log-probability in FOLDER. If FOLDER has the
`--records` of `stoker eval` as stoker.jsonl, it compares the two row by row.
"""

import json
import lzma
import sys
from pathlib import Path


def harness_rows(model, file, limit):
    """The harness's own prompts, tokens, model class and metrics. Only the rows come from here."""
    import datasets
    import lm_eval

    rows = [json.loads(line) for line in lzma.decompress(file.read_bytes()).split(b"\n")[:limit]]
    task = {
        "task": "local", "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "{{query}}",
        "doc_to_choice": "{{choices}}", "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }  # fmt: skip
    arguments = {"pretrained": model, "dtype": "float32"}
    found = lm_eval.simple_evaluate("hf", arguments, tasks=[task], batch_size=8, device="cpu")
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    return {
        "results": found["results"]["local"],
        "rows": [[float(logprob) for logprob, _ in sample["filtered_resps"]] for sample in samples],
    }


def main(model, limit, folder, *files):
    ours = Path(folder) / "stoker.jsonl"
    for file in map(Path, files):
        name = file.name.partition(".")[0]
        if not (kept := Path(folder) / f"harness-{name}.json").exists():
            kept.write_text(json.dumps(harness_rows(model, file, int(limit))))
        theirs = json.loads(kept.read_text())
        print(name, {key: value for key, value in theirs["results"].items() if key.startswith("acc")}, flush=True)
        if ours.exists():
            records = map(json.loads, ours.read_text().splitlines())
            pairs = list(zip([r["logprobs"] for r in records if r["task"] == name], theirs["rows"], strict=True))
            same = sum(a.index(max(a)) == b.index(max(b)) for a, b in pairs)
            gap = max(abs(x - y) for a, b in pairs for x, y in zip(a, b, strict=True))
            print(f"  the same choice in {same} of {len(pairs)} rows; log-probabilities within {gap:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
