import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner import RuntimeMode, change_mode, pause_wrapping
from runner.compression.runtime.modes import current_mode

RAW, DEFAULT, CPU, GPU, AUTO = RuntimeMode.available_values()


def test_values_names_and_order():
    assert [RAW, DEFAULT, CPU, GPU, AUTO] == [0, 1, 2, 4, 8]
    assert RuntimeMode.list_of_names() == ["raw", "default", "cpu", "gpu", "inference_auto"]
    assert (str(AUTO), f"{CPU:>4}", str(CPU | GPU)) == ("inference_auto", " cpu", "cpu|gpu")
    assert DEFAULT < CPU < 3 < GPU
    assert {CPU: "found"}[2] == "found"


def test_adding_is_joining():
    assert CPU + 6 == 6 + CPU == CPU + GPU == CPU | GPU == 6
    assert sum([DEFAULT, CPU, CPU, GPU, AUTO]) == 15


@pytest.mark.parametrize("value", [*range(-1, 18), "cpu", 2.0, True])
def test_single_and_combined(value):
    whole = type(value) is int
    assert RuntimeMode.is_single_mode(value) == (whole and value in (0, 1, 2, 4, 8))
    assert RuntimeMode.is_combined_mode(value) == (whole and value in range(16))


@pytest.mark.parametrize(
    ("required", "provided", "fits"),
    [(CPU, 6, True), (CPU, GPU, False), (RAW, GPU, True), (GPU, RAW, True), (AUTO, 7, False)],
)
def test_compatibility(required, provided, fits):
    assert RuntimeMode.mode_compatible(required, provided) is fits
    assert required.is_supported_by(provided) is fits


def test_names_in_any_case_and_wrong_ones():
    assert RuntimeMode.from_string("Inference_AUTO") is AUTO
    with pytest.raises(ValueError, match=r'"tpu".*raw, default, cpu, gpu, inference_auto'):
        RuntimeMode.from_string("tpu")


def test_copies():
    assert copy.deepcopy(CPU) is CPU and pickle.loads(pickle.dumps(CPU | GPU)) == 6


def test_the_mode_seen_on_entry_comes_back_after_an_exception():
    made_outside = pause_wrapping()
    with change_mode("cpu"):
        with pytest.raises(KeyError), made_outside:
            assert current_mode() is RAW
            raise KeyError
        assert current_mode() is CPU
    assert current_mode() is DEFAULT


@pytest.mark.parametrize("mask", [CPU | GPU, 15, 16, None])
def test_masks_are_refused(mask):
    with pytest.raises(ValueError, match="not a single runtime mode"), change_mode(mask):
        pass


def test_threads_do_not_share_a_mode():
    with ThreadPoolExecutor(1) as pool:
        inside = change_mode(GPU)
        pool.submit(inside.__enter__).result()
        assert current_mode() is DEFAULT
        with change_mode(CPU):
            assert pool.submit(current_mode).result() is GPU
        pool.submit(inside.__exit__, None, None, None).result()
