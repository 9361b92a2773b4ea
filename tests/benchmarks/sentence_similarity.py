"""Spearman's correlation on the STS Benchmark, for all-MiniLM-L6-v2 and for a run's ONNX file.

python -m tests.benchmarks.sentence_similarity RUN/model.onnx test.csv

The table has the columns first, second and score. The float side uses transformers alone.
"""

import csv
import sys
from pathlib import Path

import torch
from scipy.stats import spearmanr
from torch.nn import functional as F

from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.models.hub import from_pretrained

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 16


def correlation(embed, tokenizer, rows):
    cosines = []
    for start in range(0, len(rows), BATCH):
        sides = []
        for column in ("first", "second"):
            texts = [row[column] for row in rows[start : start + BATCH]]
            sides.append(embed(dict(tokenizer(texts, padding=True, return_tensors="pt"))))
        cosines += F.cosine_similarity(*sides).tolist()
    return 100 * spearmanr(cosines, [float(row["score"]) for row in rows]).statistic


@torch.no_grad()
def main():
    file, table = map(Path, sys.argv[1:])
    with table.open(encoding="utf-8", newline="") as lines:
        rows = sorted(csv.DictReader(lines), key=lambda row: len(row["first"]))
    tokenizer = from_pretrained("AutoTokenizer", NAME, "model.name")
    model = from_pretrained("AutoModel", NAME, "model.name").eval()
    session = OnnxExporter().open(file, 1)

    def in_float(tokens):
        return (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)

    print(f"float: {correlation(in_float, tokenizer, rows):.2f}")
    print(f"{file.name}: {correlation(lambda tokens: session(tokens)[0], tokenizer, rows):.2f}")


if __name__ == "__main__":
    main()
