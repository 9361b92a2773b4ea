"""Time how fast each backend reads a prompt and generates, against the fastest float one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs

from runner.compression.runtime import speedup, timing
from runner.compression.tensor.calls import OpenDecoder
from runner.pipeline.stages.backends import Backend, Backends
from runner.runs.result import Note, TokenRate, TokenSpeed
from runner.workload.generation import Prompt

Runs = dict[str, Callable[[], object]]


@attrs.frozen(kw_only=True)
class TokenRace:
    """`speeds` go by the backend's name. A model that writes no text has none."""

    of_float: TokenSpeed | None = None
    speeds: dict[str, TokenSpeed] = attrs.field(factory=dict)
    notes: list[Note] = attrs.field(factory=list)


def race_tokens(
    floats: Sequence[Backend], contestants: Sequence[Backend], backends: Backends, seconds: float
) -> TokenRace:
    """The prompt is the first timed sample. Generating is one step after it, from the cache."""
    generation = backends.workload.layout.generation
    if generation is None:
        return TokenRace()
    prompt = generation.prompts(backends.example())[0]
    threads = backends.benchmark.threads
    named = {f"float {backend.name}": backend for backend in floats}
    named |= {backend.name: backend for backend in contestants}

    # A backend's calls may share one cache, so each race gets its own start.
    steps: Runs = {}
    notes = []
    for name, backend in named.items():
        assert backend.open_decoder is not None
        try:
            with timing.inference(threads):
                steps[name] = _one_step(backend.open_decoder, prompt)
                steps[name]()
        except Exception as error:
            cause = " ".join(str(error).split())[:200].rstrip(".")
            notes.append(Note(f"Generating was not timed in {name}: {cause}."))
    references = [name for name in steps if name.startswith("float ")]
    if not references:
        return TokenRace(notes=notes)
    generating = speedup.compare(steps, references, threads, seconds)
    reads: Runs = {name: partial(_read, named[name], prompt) for name in steps}
    reading = speedup.compare(reads, references, threads, seconds)

    def token_speed(read_by: str, generated_by: str) -> TokenSpeed:
        return TokenSpeed(
            prompt_tokens=prompt.length,
            prompt=_rate(read_by, reading.speeds, prompt.length),
            generating=_rate(generated_by, generating.speeds, 1),
        )

    return TokenRace(
        of_float=token_speed(reading.reference, generating.reference),
        speeds={name: token_speed(name, name) for name in steps if name not in references},
        notes=notes,
    )


def _read(backend: Backend, prompt: Prompt) -> None:
    assert backend.open_decoder is not None
    backend.open_decoder(prompt.context)(prompt.tokens, 0)


def _one_step(open_decoder: OpenDecoder, prompt: Prompt) -> Callable[[], object]:
    # The last token is the step, since the prompt may be as long as the model allows.
    cached = prompt.tokens[:-1] or prompt.tokens
    decode = open_decoder(prompt.context)
    decode(cached, 0)
    return partial(decode, prompt.tokens[-1:], len(cached))


def _rate(name: str, speeds: Mapping[str, speedup.Speed], tokens: int) -> TokenRate:
    speed = speeds[name]
    return TokenRate(
        backend=name.removeprefix("float "),
        per_second=1000 * tokens / speed.latency.p50,
        speedup=speed.speedup,
        speedup_interval=speed.interval,
        unsteady=speed.unsteady,
    )
