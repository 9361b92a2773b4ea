"""On how many inputs a run's ONNX file writes the very text that the float model does.

python -m tests.benchmarks.same_text RUN INPUTS

INPUTS is a file of lines for T5, or a folder of clips for Whisper. The float model's text comes
from transformers' own greedy `generate`, and the file's from `task=generate`.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
import yaml

from runner_plugins.data.audio.clips import Clips

MOST_TOKENS = 128


def float_texts(name, inputs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if inputs.is_dir():
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        files = sorted(map(str, inputs.glob("*.wav")))
        clips = Clips(files, [0] * len(files), 16_000, name)
        samples = ({"input_features": clip["input_features"][None]} for clip, _ in clips)
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        lines = inputs.read_text(encoding="utf-8").splitlines()
        samples = (tokenizer(line, return_tensors="pt") for line in lines)
    for sample in samples:
        (tokens,) = model.generate(**sample, max_new_tokens=MOST_TOKENS, num_beams=1)
        yield tokenizer.decode(tokens, skip_special_tokens=True).strip()


def main(run, inputs):
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "texts.csv")
        words = (f"run={run}", "task=generate", "generate.file=onnx", f"predict.input={inputs}")
        limit = f"generate.max_tokens={MOST_TOKENS}"
        command = [sys.executable, "-m", "runner", *words, limit, f"predict.output={output}"]
        subprocess.run(command, check=True)
        with output.open(encoding="utf-8", newline="") as file:
            ours = [row["text"] for row in csv.DictReader(file)]
    name = yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["name"]
    pairs = list(zip(ours, float_texts(name, Path(inputs)), strict=True))
    for text, expected in pairs:
        if text != expected:
            print(f"file:  {text}\nfloat: {expected}")
    print(f"The same text on {sum(text == expected for text, expected in pairs)} of {len(pairs)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
