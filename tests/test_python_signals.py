"""The Python package under Ctrl-C and `fork`. Each program has a process, in case it hangs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import models
import numpy as np
import pytest
from models import node, noise
from parties import instance, probe, program, write
from product import HOSTING, running

import cloister

START = """
import asyncio, gc, multiprocessing, os, signal, socket, threading, time
import numpy as np
import cloister

signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupted(work, once=lambda: True):
    def press():
        while not once():
            time.sleep(0.001)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    try:
        work()
    except KeyboardInterrupt:
        return
    raise AssertionError("it ran to its end")

def forked(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException as error:
            os.write(2, repr(error).encode())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def python(text):
    line = [sys.executable, "-c", START + dedent(text)]
    with subprocess.Popen(
        line, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            errors = process.communicate(timeout=90)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, errors


@pytest.fixture
def served(small, site):
    site.deploy("m.sealed")
    np.save("y.npy", small["y"])
    with running("serve", *HOSTING, *site.flags()) as server:
        yield server


@pytest.fixture
def endless():
    """endless.sealed takes many minutes for 16,384 rows, and gives its input back."""
    layers = [node("MatMul", [f"x{n}", "w"], [f"x{n + 1}"]) for n in range(1000)]
    weights = {"w": np.eye(1024, dtype=np.float32)}
    models.save("endless.onnx", layers, {"x0": ["n", 1024]}, weights, outputs=["x1000"])
    cloister.seal("endless.onnx", dims={"n": 16384})


def test_ctrl_c_ends_a_run_and_the_model_works_afterwards(endless):
    python("""
        model, x = cloister.Model("endless.sealed"), np.ones((16384, 1024), np.float32)
        interrupted(lambda: model.run({"x0": x}))
        assert (model.run({"x0": x[:1]})["x1000"] == 1).all()
    """)


def test_ctrl_c_ends_each_wait_for_a_server(served):
    try:
        python(f"""
            url, inputs = "{served["url"]}", {{"x": np.load("x.npy")}}
            service = cloister.connect(url)
            service.infer("m", inputs)
            os.kill({served["pid"]}, signal.SIGSTOP)
            interrupted(lambda: service.infer("m", inputs))
            interrupted(lambda: service.metadata("m"))
            interrupted(lambda: cloister.connect([url] * 20))
            interrupted(lambda: asyncio.run(cloister.aio.connect([url] * 20)))
            os.kill({served["pid"]}, signal.SIGCONT)
            assert np.allclose(service.infer("m", inputs)["y"], np.load("y.npy"), atol=1e-4)
        """)
    finally:
        os.kill(served["pid"], signal.SIGCONT)


@pytest.mark.parametrize("call", ["seal_data('big.npy', 'y.npy')", "jobs.seal('big.npy')"])
def test_ctrl_c_ends_sealing_and_leaves_no_file(call):
    # It is sparse, and takes no room.
    np.lib.format.open_memmap("big.npy", "w+", np.uint8, (1 << 16, 1 << 16)).flush()
    np.save("y.npy", np.arange(1 << 16) % 2)
    python(f"""
        tasks = lambda: len(os.listdir("/proc/self/task"))
        before = tasks()
        interrupted(lambda: cloister.{call}, lambda: os.path.exists("big.key"))
        while tasks() > before:
            time.sleep(0.01)
    """)
    assert sorted(os.listdir()) == ["big.key", "big.npy", "y.npy"]


def test_ctrl_c_ends_training_and_the_same_call_resumes():
    weights = {"w": noise(4, 2)}
    models.save("m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"x": [1, 4]}, weights)
    np.savez("d.npz", x=noise(64, 4), y=np.arange(64) % 2)
    python("""
        data, seen = cloister.seal_data("d.npz"), []
        def train(on_step):
            places = {"state": "state", "output": "out.sealed"}
            cloister.train("m.onnx", data, steps=10**9, on_step=on_step, **places)
        def note(step):
            assert threading.current_thread() is threading.main_thread()
            seen.append(step.step)
        interrupted(lambda: train(note), lambda: len(seen) > 3)
        interrupted(lambda: train(None))
        seen.clear()
        interrupted(lambda: train(note), lambda: seen)
        assert seen[0] > 1 and not os.path.exists("out.sealed")
    """)


def test_ctrl_c_ends_a_job_on_plain_files():
    write(
        limits={"cpu": "1h"},
        parties={"me": {"write": ["/programs/", "/script"], "run": ["probe"]}},
        programs={"probe": program(probe(), stdin="/script", read=["/script"])},
    )
    Path("job/programs").mkdir(parents=True)
    Path("job/programs/probe.wasm").write_bytes(probe().read_bytes())
    Path("job/script").write_text("spin\n")
    python("""
        def names():
            tasks = os.listdir("/proc/self/task")
            try:
                return [open(f"/proc/self/task/{task}/comm").read().strip() for task in tasks]
            except OSError:
                return names()
        interrupted(lambda: cloister.jobs.run_local("job"), lambda: "deadline" in names())
        while {"run", "cloister"} & {*names()}:
            time.sleep(0.01)
    """)
    assert not Path("job/run").exists()


def test_what_was_made_before_a_fork_works_on_both_sides(served):
    write(parties={"me": {"write": ["/programs/"], "run": ["p"]}}, programs={"p": program(probe())})
    with instance() as job:
        python(f"""
            url, inputs, y = "{served["url"]}", {{"x": np.load("x.npy")}}, np.load("y.npy")
            service, awaited = cloister.connect(url), asyncio.run(cloister.aio.connect(url))
            one, two = cloister.Model("m.sealed"), cloister.Model("m.sealed", threads=2)
            party = cloister.jobs.connect("{job["url"]}", identity="me.identity")
            def use(_=None):
                found = [service.infer("m", inputs), asyncio.run(awaited.infer("m", inputs))]
                found += [one.run(inputs), two.run(inputs)]
                assert all(np.allclose(each["y"], y, atol=1e-4) for each in found)
                assert party.status().party == "me"
            use()
            os.chdir("/")
            with multiprocessing.get_context("fork").Pool(3) as pool:
                work = pool.map_async(use, range(12), 1)
                use()
                work.get()
            forked(lambda: (use(), forked(use), use()))
            use()
            # A worker that only drops its copy must not close the parent's connections.
            forked(lambda: (service.close(), gc.collect()))
            use()
        """)


def test_a_fork_in_the_middle_of_a_run(endless):
    python("""
        model, x = cloister.Model("endless.sealed"), np.ones((16384, 1024), np.float32)
        start = time.process_time()
        threading.Thread(target=model.run, args=[{"x0": x}], daemon=True).start()
        while time.process_time() < start + 1:
            time.sleep(0.01)
        def use():
            assert (model.run({"x0": x[:1]})["x1000"] == 1).all()
        forked(use)
        os._exit(0)
    """)
