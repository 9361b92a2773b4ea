"""Serve one GGUF file with llama.cpp's library: `python worker.py LIBRARY FILE THREADS`.

It is a process of its own, because that library ends the process on a fault, and brings another
OpenMP than torch's. It imports nothing of ours. A request is a line of JSON. A reply is one too,
followed by the logits as float32.
"""

import ctypes
import json
import os
import sys
import time
from ctypes import POINTER, c_int8, c_int32, c_void_p
from pathlib import Path
from typing import Any

_LEAST_CONTEXT = 1024


# llama.cpp passes its settings by value, and adds to them from release to release. Only their
# first fields are declared. The rest get their defaults from the library, and have room to spare.
class _ModelSettings(ctypes.Structure):
    _fields_ = (("devices", POINTER(c_void_p)), ("rest", ctypes.c_uint64 * 128))


class _ContextSettings(ctypes.Structure):
    _fields_ = (("n_ctx", c_int32), ("n_batch", c_int32), ("rest", ctypes.c_uint64 * 128))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *((name, c_void_p) for name in ("embd", "pos", "n_seq_id", "seq_id")),
        ("logits", POINTER(c_int8)),
    )


# What each function returns, and then what it takes.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_model_default_params": (_ModelSettings,),
    "llama_model_load_from_file": (c_void_p, ctypes.c_char_p, _ModelSettings),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_context_default_params": (_ContextSettings,),
    "llama_init_from_model": (c_void_p, c_void_p, _ContextSettings),
    "llama_free": (None, c_void_p),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_rm": (ctypes.c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (c_void_p, c_void_p),
    "llama_print_system_info": (ctypes.c_char_p,),
}


class _Model:
    def __init__(self, library: str, file: str, threads: int) -> None:
        self._llama = llama = ctypes.CDLL(library)
        for name, (result, *arguments) in _FUNCTIONS.items():
            getattr(llama, name).restype = result
            getattr(llama, name).argtypes = arguments
        llama.ggml_backend_load_all_from_path(os.fsencode(Path(library).parent))
        llama.ggml_backend_load_all()
        llama.llama_backend_init()

        settings = llama.llama_model_default_params()
        self._no_devices = (c_void_p * 1)()  # Every runtime in a race is on the CPU.
        settings.devices = self._no_devices
        self._model = llama.llama_model_load_from_file(os.fsencode(file), settings)
        if not self._model:
            sys.exit(1)
        self.vocabulary: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self.features: str = llama.llama_print_system_info().decode()
        self._threads = threads
        self._context = None
        self._room = 0
        self._tokens: list[int] = []

    def decode(self, tokens: list[int], position: int, every: bool) -> Any:
        """Return the logits after the last of the tokens, or after `every` one."""
        llama = self._llama
        self._tokens[position:] = tokens
        count = len(tokens) if every else 1
        if len(self._tokens) > self._room:
            self._make_room()
            position = 0
        fed = self._tokens[position:]
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, position, -1)
        wanted = [0] * (len(fed) - count) + [1] * count
        batch = _Batch(len(fed), (c_int32 * len(fed))(*fed), logits=(c_int8 * len(fed))(*wanted))
        if llama.llama_decode(self._context, batch):
            sys.exit(1)
        logits = ctypes.c_float * (count * self.vocabulary)
        return logits.from_address(llama.llama_get_logits(self._context))

    def _make_room(self) -> None:
        llama = self._llama
        if self._context:
            llama.llama_free(self._context)
        self._room = max(_LEAST_CONTEXT, 2 * len(self._tokens))
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = self._room
        self._context = llama.llama_init_from_model(self._model, settings)
        if not self._context:
            sys.exit(1)
        llama.llama_set_n_threads(self._context, self._threads, self._threads)


def main(library: str, file: str, threads: str) -> None:
    # The library may print, so the replies get an output of their own.
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)

        def reply(data: Any, **fields: Any) -> None:
            replies.write(json.dumps({"bytes": memoryview(data).nbytes, **fields}).encode() + b"\n")
            replies.write(data)
            replies.flush()

        model = _Model(library, file, int(threads))
        reply(b"", vocabulary=model.vocabulary, features=model.features)
        for line in sys.stdin:
            wall = time.perf_counter()
            cpu = time.process_time()
            logits = model.decode(**json.loads(line))
            reply(logits, wall=time.perf_counter() - wall, cpu=time.process_time() - cpu)


if __name__ == "__main__":
    main(*sys.argv[1:])
