"""Score a model of speech by its word error rate."""

import unicodedata

import torch
from torch import Tensor, nn
from torchmetrics.functional.text import word_error_rate

from runner.compression.tensor.calls import CPU, Inputs
from runner.console.progress import track
from runner.errors import UserError
from runner.training.scorer import Evaluation, Scorer, Split
from runner.training.scoring import Score
from runner.training.trainers import Trainers
from runner.workload.answers import Answers
from runner.workload.generation import decoder_of
from runner.workload.objective import IGNORED, ratio
from runner.workload.workload import Workload

WER = "wer"
_MOST_TOKENS = 256
# These scripts have no spaces, so each of their characters counts as a word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def words_of(text: str) -> list[str]:
    """Split a text into words, without case or punctuation. Numbers stay as they are written."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    words = (word.strip("'") for word in "".join(map(_spaced, plain)).split())
    return [word for word in words if word]


def _spaced(character: str) -> str:
    if character != "'" and unicodedata.category(character)[0] not in "LMN":
        return " "
    if unicodedata.name(character, "").startswith(_UNSPACED):
        return f" {character} "
    return character


def word_errors(text: str, transcript: str) -> tuple[int, int]:
    """Count the words to replace, insert or delete, and those of the transcript."""
    said = words_of(transcript)
    heard = words_of(text)
    if not said:
        return len(heard), 0
    rate = float(word_error_rate(" ".join(heard), " ".join(said)))
    return round(rate * len(said)), len(said)


class TranscriptScorer(Scorer):
    """Each model writes its own text, in its own runtime, and that is held to the transcript."""

    def __init__(self, workload: Workload, trainers: Trainers) -> None:
        super().__init__(workload, trainers)
        if workload.objective.score not in (None, WER):
            raise UserError(
                f'objective.score: "{workload.objective.score}" can\'t be computed from '
                f'transcripts. Choose "{WER}" or "agreement".'
            )
        task = workload.layout.task
        if task is None or not (task.generation or task.transcribes):
            raise UserError(
                "data: the clips have transcripts, but this model writes no text. Set "
                "objective.score=agreement, or use model=hf with a model such as Whisper."
            )
        self._task = task
        self._score = Score(WER, "min")

    def metrics(self, model: nn.Module, split: Split, *, on_cpu: bool = False) -> dict[str, float]:
        if self.batch_count(split) == 0:
            return {}
        rate = _rate(self._terms(model, split, CPU if on_cpu else self.device))
        return {f"{split}_{WER}": rate, "score": rate}

    def evaluate(self, model: nn.Module, *, on_cpu: bool = False) -> Evaluation:
        if self.batch_count("test") == 0:
            return Evaluation(None, Answers())
        device = CPU if on_cpu else self.device
        answers = self._collect_answers(model, "test", device)
        answers.terms = [self._terms(model, "test", device)]
        return Evaluation(_rate(answers.terms[0]), answers)

    def validate(self, model: nn.Module) -> Evaluation:
        terms = self._terms(model, "val", self.device)
        return Evaluation(_rate(terms), Answers(terms=[terms]))

    @torch.no_grad()
    def _terms(self, model: nn.Module, split: Split, device: torch.device) -> Tensor:
        """Return each clip's errors and words."""
        terms = []
        model.to(device).eval()
        for batch in track(self._scored_batches(split), "Transcribing", self.batch_count(split)):
            inputs, targets = self._workload.layout.split(
                self._workload.data.transfer(batch, device)
            )
            for text, row in zip(self._texts(model, inputs), targets, strict=True):
                transcript = bytes(row[row != IGNORED].tolist()).decode()
                terms.append(word_errors(text, transcript))
        model.cpu()
        return torch.tensor(terms, dtype=torch.float64)

    def _texts(self, model: nn.Module, inputs: Inputs) -> list[str]:
        generation = self._task.generation
        if generation is None:
            assert self._task.answers is not None
            return self._task.answers(model, inputs)["text"]
        open_decoder = decoder_of(model, generation)
        prompts = generation.prompts(inputs)
        return [generation.write(open_decoder, prompt, _MOST_TOKENS).text for prompt in prompts]


def _rate(terms: Tensor) -> float:
    return float(ratio(terms.sum(dim=0)))
