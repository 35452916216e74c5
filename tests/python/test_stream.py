"""Net.stream, and Net.predict on the same pipeline."""

import gc
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command import COPY, MEAN_COLOR, color_model, write_model
from PIL import Image

import cinfer


def frame(index, side=5):
    """Its class is index % 3."""
    return np.full((side, side, 3), np.eye(3)[index % 3] * 255, np.uint8)


def wait_for_threads(count):
    for _ in range(500):
        if len(os.listdir("/proc/self/task")) <= count:
            return True
        time.sleep(0.01)
    return False


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def net(request, tmp_path):
    return cinfer.load(color_model(tmp_path), request.param, threads=2)


def test_results_come_in_order_and_a_bad_input_fails_alone(net, tmp_path):
    Image.fromarray(frame(1)).save(path := tmp_path / "green.png")
    good = [frame(0), path, path.read_bytes(), Image.fromarray(frame(2))]
    bad = {
        "absent.png: No such file": "absent.png",
        "not a JPEG": b"junk",
        "uint8": np.zeros((2, 2)),
        "no pixels": frame(0, 0),
    }
    inputs = [source for pair in zip(good, bad.values(), strict=True) for source in pair] * 40
    results = list(net.stream(iter(inputs), top=1, batch_size=3))
    assert all(result.input is source for result, source in zip(results, inputs, strict=True))
    assert [[f.index for f in result.findings] for result in results[::2]] == [[0], [1], [1], [2]] * 40
    assert [result.outputs[0].tolist() for result in results[:4:2]] == [[1, 0, 0], [0, 1, 0]]
    assert not any(result.error for result in results[::2])
    for result, words in zip(results[1::2], itertools.cycle(bad), strict=False):
        assert words in result.error and (result.findings, result.outputs, result.fatal) == (None, None, False)


def test_a_model_without_a_task_gives_rows_of_any_shape(tmp_path):
    net = cinfer.load(write_model(tmp_path, COPY, image={}), "cpu")
    results = list(net.stream([frame(0, 2), frame(1, 2), frame(2, 3)]))
    assert [(r.findings, r.outputs[0].shape) for r in results] == [(None, (3, side, side)) for side in (2, 2, 3)]
    assert next(net.stream([frame(0)], outputs=False)).outputs is None
    with pytest.raises(cinfer.Error, match='no "task"'):
        net.predict([frame(0)])


def test_a_fault_of_the_model_is_marked(tmp_path):
    [result] = cinfer.load(write_model(tmp_path, MEAN_COLOR, task="classify"), "cpu").stream([frame(0)])
    assert result.fatal and 'no "image" recipe' in result.error


def test_an_input_may_wait_for_the_answer_before_it(net):
    requests = queue.Queue()
    results = net.stream(map(frame, iter(requests.get, None)))
    for index in range(6):
        requests.put(index)
        assert next(results).findings[0].index == index % 3
        assert net.predict([frame(index + 1)])[0][0].index == (index + 1) % 3
    requests.put(None)
    assert list(results) == []


def test_a_camera_may_reuse_its_buffer(net):
    def camera(buffer):
        for index in range(99):
            buffer[:] = frame(index)
            yield buffer

    assert [result.findings[0].index for result in net.stream(camera(frame(0)))] == [0, 1, 2] * 33
    assert [findings[0].index for findings in net.predict(camera(frame(0)))] == [0, 1, 2] * 33


def test_an_endless_source_is_read_no_further_than_needed_and_can_be_left(net):
    counter = itertools.count()
    net.predict([frame(0)] * 200)
    gc.collect()
    threads = len(os.listdir("/proc/self/task"))
    for result in itertools.islice(net.stream(map(frame, counter), batch_size=4), 100):
        assert not result.error
        time.sleep(0.001)
    assert wait_for_threads(threads)
    assert 100 <= next(counter) < 140


def test_the_names_of_a_list_go_in_far_ahead_and_on_the_callers_thread(net, tmp_path):
    for index in range(3):
        Image.fromarray(frame(index)).save(tmp_path / f"{index}.png")
    readers = []

    class Name(int):
        def __fspath__(self):
            readers.append(threading.current_thread())
            return str(tmp_path / f"{self % 3}.png")

    results = net.stream([Name(number) for number in range(9000)], top=1)
    first = next(results)
    assert len(readers) == 8192
    assert [result.findings[0].index for result in [first, *results]] == [0, 1, 2] * 3000
    assert set(readers) == {threading.current_thread()}
    assert list(net.stream([])) == []
    assert len(list(net.stream([tmp_path / "0.png"] * 9500, batch_size=9000))) == 9500


def test_a_stream_that_is_left_stops_even_if_its_source_hangs(net):
    requests = queue.Queue()
    net.predict([frame(0)])
    gc.collect()
    threads = len(os.listdir("/proc/self/task"))
    results = net.stream(iter(requests.get, None))
    requests.put(b"P5 1 1 255\n0")
    assert not next(results).error
    results.close()
    assert wait_for_threads(threads + 1)
    requests.put(b"too late")
    assert wait_for_threads(threads)


def test_the_sources_own_error_follows_its_results(net):
    def source():
        yield from map(frame, range(3))
        raise KeyError("unplugged")

    results = net.stream(source(), deadline=None)
    assert [next(results).findings[0].index for _ in range(3)] == [0, 1, 2]
    with pytest.raises(KeyError, match="unplugged"):
        next(results)


def test_threads_that_share_a_net_get_their_own_findings_and_errors(net):
    def work(first):
        for count in (1, 40, 3, 150):
            found = net.predict(frame(first + i) for i in range(count))
            assert [findings[0].index for findings in found] == [(first + i) % 3 for i in range(count)]
            with pytest.raises(cinfer.Error, match=f"absent-{first}"):
                net.predict([frame(0), f"absent-{first}", *[frame(1)] * count])

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))


def test_arrays_may_be_in_opencvs_order(net):
    red, with_alpha = frame(0), np.dstack([frame(0), np.full((5, 5), 9, np.uint8)])
    images = [red, with_alpha, Image.fromarray(red)]
    assert [findings[0].index for findings in net.predict(images, bgr=True)] == [2, 2, 0]
    assert [result.findings[0].index for result in net.stream(images, bgr=True)] == [2, 2, 0]
    assert net(images, bgr=True).argmax(1).tolist() == [2, 2, 0]
    assert [net(image).tolist() for image in images] == [[[1, 0, 0]]] * 3


def test_what_is_no_array_fails_alone(net):
    bad, good = net.stream([[[1, 2], [3]], frame(1)])
    assert "must be an array" in bad.error and good.findings[0].index == 1


def test_a_program_may_end_in_mid_stream(net, tmp_path):
    script = f"""
import cinfer, itertools, numpy
results = cinfer.load("model.json", {net.device!r}).stream(itertools.repeat(numpy.zeros((200, 200, 3), "uint8")))
print(len(list(itertools.islice(results, 300))))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "300\n", "")


# ---------------------------------------------------------------- forks

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def holds_in_a_child(check):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(not check())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@forks
@pytest.mark.parametrize("use", ["call", "predict", "stream"])
def test_a_fork_while_another_thread_runs_the_net(net, use):
    green = np.zeros((1, 3, 500, 500), np.float32)
    green[:, 1] = 1
    uses = {
        "call": lambda: net(green).argmax(),
        "predict": lambda: net.predict([frame(1, 300)] * 3)[2][0].index,
        "stream": lambda: [*net.stream([frame(1, 300)] * 3)][2].findings[0].index,
        "clone": lambda: net.clone()(green).argmax(),
    }

    def is_served(work):
        try:
            return work() == 1 and net.device == "cpu"
        except cinfer.Error as error:
            return "fork" in str(error) and net.device != "cpu"

    def keep_running():
        while not over.is_set():
            assert uses[use]() == 1
            started.set()

    started, over = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        runner = pool.submit(keep_running)
        try:
            assert started.wait(60)
            for _ in range(8):
                assert holds_in_a_child(lambda: all(map(is_served, uses.values())))
        finally:
            over.set()
        runner.result()


@forks
def test_a_stream_stays_with_the_parent(net):
    def is_refused():
        with pytest.raises(cinfer.Error, match="parent process"):
            list(results)
        return True

    results = net.stream(map(frame, range(2000)))
    next(results)
    assert holds_in_a_child(is_refused)
    assert [result.findings[0].index for result in results] == [index % 3 for index in range(1, 2000)]
