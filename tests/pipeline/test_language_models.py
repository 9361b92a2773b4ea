"""Language and speech models through the command."""

import csv
import json
import math

import pytest
import torch

import runner
from runner.compression.tensor.on_demand import OnDemand
from runner.errors import UserError
from runner.system import resources
from runner.training.transcript_scorer import word_errors
from runner_plugins.exporters.gguf.runtime import find_library
from tests.command import run
from tests.plugins.models import language_models as tiny
from tests.plugins.models import tiny_models

pytest.importorskip("gguf")
DATA = ("data=text", "data.path=text.txt", "data.length=32", "calibration.batches=4")
LLAMA = ("model=hf", "model.name=./llama", *DATA)
ON_DISK = (*LLAMA, "optimization=llm_q4", "exporters=[gguf,hf]", "runtime.weights=disk")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    tiny.save(folder / "llama", tie_word_embeddings=True)
    (folder / "text.txt").write_text(tiny.text(), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def ended(project):
    return run(project, *ON_DISK)


@pytest.fixture
def job(project, monkeypatch, tmp_path):
    monkeypatch.chdir(project)
    return lambda *words: runner.Runner(runner.compose([*words, f"output_root={tmp_path}"]))


def test_one_command_writes_both_files_and_sizes_them_against_bfloat16(ended, project):
    exports = ended.result["exports"]
    assert exports["gguf"]["bytes"] == (ended.directory / "model.gguf").stat().st_size
    assert "hf/config.json" in exports["hf"]["parts"]
    shards = sum(file.stat().st_size for file in project.glob("llama/*.safetensors"))
    assert ended.result["baseline"]["bytes"] == pytest.approx(shards, rel=0.01)
    assert "stayed on disk" in ended.output and not (ended.directory / ".blocks").exists()


@pytest.mark.skipif(not find_library(), reason="llama.cpp is not installed")
def test_the_gguf_file_is_scored_and_timed_in_llama_cpp(ended):
    file, packed = ended.result["exports"]["gguf"], ended.result["packed"]
    assert file["backend"] == "llama.cpp" and file["rejected"] is None
    assert file["score"] != packed["score"] == pytest.approx(file["score"], rel=0.01)
    assert file["tokens"]["prompt_tokens"] == 32 and file["tokens"]["generating"]["per_second"] > 0
    assert "Tokens a second" in ended.output


def test_weights_in_memory_give_the_same_bytes_as_weights_on_disk(ended, job):
    for weights in ("memory", "disk"):
        one = job(*ON_DISK, f"runtime.weights={weights}", f"name={weights}", "fresh=true")
        model = one.optimize()
        assert isinstance(model.lm_head.weight, OnDemand) == (weights == "disk")
        assert (one.directory / "model.safetensors").read_bytes() == ended.packed


KILLER = """
import os
from runner.compression.format.block_files import BlockFiles

keep = BlockFiles.keep

def keep_or_die(self, chain, position, outputs):
    if position == 2 and os.environ.get("DIE"):
        os.kill(os.getpid(), 9)
    keep(self, chain, position, outputs)

BlockFiles.keep = keep_or_die
"""


def test_a_kill_costs_one_block_and_changes_nothing(ended, project):
    (project / "killer.py").write_text(KILLER)
    words = (*ON_DISK, "exporters=[hf]", "plugins=[killer]", "output_root=killed")
    run(project, *words, code=-9, environment={"DIE": "1"})
    again = run(project, *words)
    assert "Going on after model.layers.1" in again.output and again.packed == ended.packed


def test_the_score_is_that_of_the_loaded_file(ended, project):
    ids = tiny.hf.AutoTokenizer.from_pretrained(project / "llama").encode(tiny.text())
    windows = torch.tensor(ids[-(len(ids) // 10) :]).unfold(0, 33, 32)
    with torch.no_grad():
        logits = runner.load(ended.directory)(windows[:, :-1])["logits"]
    loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:])
    assert ended.result["packed"]["score"] == pytest.approx(math.exp(loss), rel=1e-4)


def continued(ended, prompt, count):
    tokenizer = tiny.hf.AutoTokenizer.from_pretrained(ended.directory / "model_files")
    model = runner.load(ended.directory)
    model.config.use_cache = True
    new = tiny.greedy(model, tokenizer(prompt, return_tensors="pt").input_ids, count)
    return tokenizer.decode(new, skip_special_tokens=True)


def test_generate_writes_what_transformers_does_with_the_packed_model(ended, project):
    words = (f"run={ended.directory}", "task=generate", "generate.max_tokens=6")
    (project / "prompts.txt").write_text("Paris is\n\nthe old river\n")
    run(project, *words, "predict.input=prompts.txt")
    with (ended.directory / "generated.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["input"] for row in rows] == ["Paris is", "the old river"]
    assert rows[1]["text"].removeprefix("'") == continued(ended, "the old river", 6)

    file = "model.gguf" if find_library() else "model.safetensors"
    printed = run(project, *words, 'generate.prompt="Paris is"', f"generate.file={file}")
    assert f"{file} wrote 6 tokens" in printed.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give either a text"),
        (("generate.prompt=a", "generate.file=hf"), "no runtime"),
        (("generate.prompt=a", "generate.file=model.onnx"), "none of this run's files"),
        ((f"generate.prompt={'a-' * 64}",), "generate.prompt: it has 128 tokens"),
        (("predict.input=text.txt",), "text.txt, line 1: it has"),
    ],
)
def test_generate_refuses(words, message, ended, project):
    refused = run(project, f"run={ended.directory}", "task=generate", *words, code=2)
    assert message in " ".join(refused.output.split())


def test_auto_chooses_among_ggufs_types_within_the_size_of_its_file(ended, project):
    most = int(1.1 * ended.result["exports"]["gguf"]["bytes"])
    words = ("optimization=auto", f"optimization.max_bytes={most}", "exporters=[gguf]")
    found = run(project, *LLAMA, *words, "runtime.mode=default")
    assert 0.95 * most < (found.directory / "model.gguf").stat().st_size <= most
    assert found.result["search"]["met"]
    modules = json.loads((found.directory / "optimization/search.json").read_text())["modules"]
    rules = [module["candidates"][module["chosen"]]["rule"]["quantize"] for module in modules]
    assert all(rule["grid"] for rule in rules) and len({rule["bits"] for rule in rules}) > 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("optimization=palette4", "exporter=gguf"), r"gguf can't hold .*palette.* can: .*onnx"),
        (("optimization=slim", "exporter=hf"), "hf can't hold .*removed channels"),
        (("optimization=llm_q4", "runtime.weights=disk"), "the exporter onnx takes it whole"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_in_the_plan(words, message, job):
    with pytest.raises(UserError, match=message):
        _ = job(*LLAMA, *words)._context.plan


def test_another_architecture_or_tokenizer_is_refused_with_the_exporters_that_can(job, tmp_path):
    with pytest.raises(UserError, match=r"no Hugging Face model|not a causal.* can: .*onnx"):
        _ = job("exporter=gguf")._context.plan
    words = (f"model.name={tiny_models.causal(tmp_path / 'gpt2')}", "optimization=none")
    with pytest.raises(UserError, match=r"no byte-pair encoding. These can: .*hf, onnx"):
        _ = job(*LLAMA, *words, "data.length=8", "exporter=gguf")._context.plan


def test_a_model_too_large_for_the_memory_stays_on_disk_or_is_refused(job, monkeypatch):
    monkeypatch.setattr(resources, "memory_bytes", lambda: 400_000)
    context = job(*LLAMA, "optimization=llm_q4", "exporter=gguf")._context
    assert context.plan and isinstance(context.probe_model.lm_head.weight, OnDemand)
    with pytest.raises(UserError, match=r"need at least .* of memory.* onnx takes it whole"):
        _ = job(*LLAMA, "optimization=llm_q4")._context.plan


def test_a_run_too_large_for_the_disk_is_refused(job, monkeypatch):
    monkeypatch.setattr(resources, "free_disk_bytes", lambda folder: 100_000)
    with pytest.raises(UserError, match=r"needs at least .* room for 100\.0 kB"):
        _ = job(*ON_DISK)._context.plan


@pytest.mark.parametrize(
    ("text", "transcript", "expected"),
    [
        ("The cat, it\N{RIGHT SINGLE QUOTATION MARK}s here.", "the CAT it's here", (0, 4)),
        ("a x c d e", "a b c d", (2, 4)),
        ("", "a b", (2, 2)),
        ("मेरा कुतुब", "मेरी किताब", (2, 2)),
        ("我们好", "你们好。", (1, 3)),
        ("a b", "...", (2, 0)),
    ],
)
def test_word_errors_ignore_case_and_punctuation(text, transcript, expected):
    assert word_errors(text, transcript) == expected


def test_speech_with_transcripts_is_scored_by_its_word_error_rate(tmp_path):
    tiny_models.whisper(tmp_path / "whisper")
    tiny_models.clips(tmp_path / "clips/train/anna", 4)
    tiny_models.clips(tmp_path / "clips/test/anna", 3)
    said = "The film, good!"
    for clip in tmp_path.glob("clips/*/*/*.wav"):
        clip.with_suffix(".txt").write_text(said, encoding="utf-16")
    (tmp_path / "clips/test/anna/0.txt").rename(tmp_path / "clips/test/anna/0.TXT")
    words = ("model=hf", "model.name=./whisper", "data=audio_folder", "data.path=clips")
    ended = run(tmp_path, *words, "optimization=llm_q8", "runtime.mode=default")
    assert "Skipped" not in ended.output
    assert (ended.result["metric"], ended.result["mode"]) == ("wer", "min")

    written = ("task=generate", "predict.input=clips/test", "generate.file=onnx")
    run(tmp_path, f"run={ended.directory}", *written)
    with (ended.directory / "generated.csv").open(encoding="utf-8") as file:
        errors = [word_errors(row["text"], said)[0] for row in csv.DictReader(file)]
    assert ended.result["exports"]["onnx"]["score"] == pytest.approx(sum(errors) / 9)

    (tmp_path / "clips/test/anna/1.txt").unlink()
    refused = run(tmp_path, *words, code=2)
    assert "1.txt: is missing" in refused.output
