"""Several workers share an attested run: the same bits, whatever the host does to them."""

import json
import os
import re
import shutil
import signal
import ssl
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import buckets
import pytest
import training
from product import OTHER_CODE, cli, refused, self_signed
from workers import Run, await_checkpoints, connect, finish, proxy

LONG = "--steps=600"
CONSTANT = "--schedule=constant"
WRONG_KEY = "it does not have the expected key"
REPLAYED = "a record was modified or replayed"


@pytest.fixture
def run(site):
    training.prepare()
    with Run(site.keys) as run:
        yield run


@cache
def alone(*flags):
    """The digest of the weights that one uninterrupted process ends with."""
    return training.train("--mirror-every=0", "--threads=1", *flags)[-1]["weights_sha256"]


def test_one_two_and_three_workers_give_the_same_bits(run):
    flags = ["--validation=v.sealed", "--optimizer=adamw", "--batch=23", "--augment=crop,flip"]
    hosts = [[], ["--memory=2MiB", "--threads=2"], ["--mirror-every=7"]]
    reports = []
    for count in 1, 2, 3:
        run.deploy(count, *flags)
        finish([run.start(rank, *hosts[rank], state=f"by{count}") for rank in range(count)])
        reports.append(cli("runs", "report", f"by{count}/report.sealed", "--key=job.key"))
    assert reports[0] == reports[1] == reports[2]
    for folder in "by3", "by3/worker-1", "by3/worker-2":
        assert run.collect(folder)["weights_sha256"] == alone(*flags)


def test_killed_workers_come_back_with_or_without_their_folders(run):
    workers = run.deploy(3, LONG).start_all()
    for rank, loses_folder in (1, False), (2, True), (0, True):
        await_checkpoints("run/worker-1")
        workers[rank].kill()
        if loses_folder:
            Path("run/worker-2/state" if rank else "run/state").unlink()
        workers[rank] = run.start(rank)
        workers[rank].await_log("training from step")
        assert "taking a newer checkpoint" in workers[rank].log or not loses_folder
    finish(workers)
    starts = workers[1].starts()
    assert len(starts) >= 3 and 0 < starts[0] < starts[-2] < starts[-1]
    collected = run.collect()
    assert collected["weights_sha256"] == alone(LONG)
    assert collected["restarts"] == run.collect("run/worker-2")["restarts"] >= 3


def test_a_run_resumes_with_another_number_of_workers(run):
    starts = []
    for count in 2, 1, 3:
        workers = run.deploy(count, LONG).start_all()
        workers[-1].await_log("training from step")
        starts.append(workers[-1].starts()[0])
        if count < 3:
            await_checkpoints("run")
            run.close()
    finish(workers)
    assert 0 == starts[0] < starts[1] < starts[2]
    assert run.collect()["weights_sha256"] == alone(LONG)


def test_a_silent_worker_is_named_and_waited_for(run):
    first, second = run.deploy(2, LONG).start_all("--peer-timeout=2s")
    await_checkpoints("run")
    second.process.send_signal(signal.SIGSTOP)
    first.await_log("worker 1 was silent for")
    second.process.send_signal(signal.SIGCONT)
    finish([first, second])
    assert run.collect()["weights_sha256"] == alone(LONG)


def test_a_worker_that_is_lost_at_the_very_end_still_finishes(run):
    finish(run.deploy(3, CONSTANT, "--steps=29").start_all())
    shutil.copytree("run", "late")
    finish(run.deploy(3, CONSTANT, "--steps=30").start_all())
    expected = alone(CONSTANT, "--steps=30")

    # The others have left, before or after its last checkpoint.
    for state, message in ("late", "the last steps alone"), ("run", "stops waiting"):
        finish([worker := run.start(0, "--peer-timeout=1s", state=state)])
        assert message in worker.log
        assert run.collect(state)["weights_sha256"] == expected

    # They are still there, and it has lost its folder.
    shutil.rmtree("run/worker-2")
    finish(workers := run.start_all())
    assert workers[2].starts() == [30] and "stops waiting" not in workers[0].log
    assert run.collect("run/worker-2")["weights_sha256"] == expected


def test_workers_without_disks_share_a_bucket(run):
    run.deploy(2, LONG)
    with buckets.of_gs() as bucket:
        settings = {"keys": run.keys, "service": run.service, "models": ".", "memory": "8MiB"}
        settings |= {"state": "gs://keys/state", "peers": run.peers}
        settings |= {"gcs.endpoint": f"http://127.0.0.1:{bucket.port}"}
        settings |= {"gcs.token": bucket.state.token}

        def start(rank, scratch, **more):
            values = (settings | more | {"scratch": scratch}).items()
            path = Path(f"{scratch}.toml")
            path.write_text("".join(f"{name} = {json.dumps(it)}\n" for name, it in values))
            variables = os.environ | {"JOB_COMPLETION_INDEX": str(rank)}
            return run.spawn("simulate", "train", path, env=variables)

        first, second = start(0, "a"), start(1, "b")
        await_checkpoints("a/state")
        first.kill()
        finish([start(0, "c"), second])
        assert bucket.names() == {"state/state", "state/report.sealed", "state/trained.sealed"}
        # One that is lost after the others have left finds their last checkpoint.
        finish([start(1, "d", peer_timeout=1)])
        Path("back").mkdir()
        for name in "report.sealed", "trained.sealed":
            Path("back", name).write_bytes(bucket.get(f"state/{name}"))
    assert run.collect("back")["weights_sha256"] == alone(LONG)


def test_the_links_and_passing_a_checkpoint_take_little_memory(run):
    layer = "[connected]\noutput=2000\nactivation=relu\n"
    Path("net.cfg").write_text(training.CFG.replace("[connected]", f"{2 * layer}[connected]"))
    peaks = []
    for count, folder in (1, "run"), (2, "run/worker-1"):
        workers = run.deploy(count, "--steps=1000000").start_all("--memory=8MiB")
        workers[-1].await_log("training from step")
        await_checkpoints(folder)
        statuses = [Path(f"/proc/{it.process.pid}/status").read_text() for it in workers]
        peaks += [int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10 for status in statuses]
        run.close()
    assert "taking a newer checkpoint" in workers[1].log
    assert Path("run/worker-1/state").stat().st_size > 64 << 20
    assert max(peaks) <= peaks[0] + (2 << 20)


def test_only_this_orders_workers_are_let_in_and_only_at_their_ranks(run, site):
    earlier = run.deploy(2).start(1, state="earlier")
    earlier.await_log("waiting for worker 0")
    peers = run.peers
    run.deploy(3).deploy(2).peers = peers
    # It has the same run's keys, but from an order that the owner has replaced.
    first = run.start(0)
    for worker in first, earlier:
        worker.await_log(WRONG_KEY)
    earlier.kill()

    with Run(site.keys, "other") as other:
        other.deploy(2).peers = peers
        (foreign := other.start(1, state="other")).await_log(WRONG_KEY)
    twin = run.start(0, peers=peers[::-1], state="twin")
    twin.await_log(WRONG_KEY)
    twin.kill()
    place = ["--rank=1", f"--peers={','.join(peers)}"]
    refused(3, "failed attestation", *run.command(*place, platform=OTHER_CODE))
    assert not any(worker.starts() for worker in (first, earlier, foreign, twin))

    finish([first, run.start(1)])
    assert run.collect()["weights_sha256"] == alone()


def test_the_ring_cannot_be_reordered(run):
    a, b, c = run.deploy(3).peers
    # Each is sent to the worker before it.
    lists = [a, c, b], [c, b, a], [b, a, c]
    for worker in [run.start(rank, peers=peers) for rank, peers in enumerate(lists)]:
        worker.await_log(WRONG_KEY)
        assert not worker.starts()


def test_strangers_neither_enter_nor_stall_the_ring(run):
    first = run.deploy(2).start(0)
    first.await_log("waiting for worker 1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(self_signed("stranger.pem"))
    with connect(run.peers[0]) as plain, pytest.raises(ssl.SSLError):
        context.wrap_socket(plain)
    with ExitStack() as held:
        for sent in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x3f\xff", os.urandom(999)] * 40:
            held.enter_context(connect(run.peers[0])).sendall(sent)
        finish([first, run.start(1)])
    assert 1 <= first.log.count("refused a connection") <= 3
    assert run.collect()["weights_sha256"] == alone()


def test_replayed_gradients_are_refused(run):
    by_size, replays = {}, []

    def replay_once(record):
        """Sends the sums of an earlier step, in place of those of the same size in this one."""
        earlier = by_size.setdefault(len(record), [])
        earlier.append(record)
        if len(record) > 2000 and len(earlier) == 10 and not replays:
            replays.append(earlier[0])
            return earlier[0]
        return record

    with proxy(run.deploy(2).peers[1], replay_once) as (address, connections):
        workers = [run.start(0, peers=[run.peers[0], address]), run.start(1)]
        finish(workers)
    assert replays and f"lost the link with worker 0: {REPLAYED}" in workers[1].log
    assert run.collect()["weights_sha256"] == alone()

    # A whole recorded connection, to the same worker of the same order.
    second = run.start(1, state="again")
    second.await_log("waiting for worker 0")
    with connect(run.peers[1]) as replaying, suppress(ConnectionError):
        replaying.sendall(b"".join(connections[-1]))
        second.await_log("refused a connection")
    second.await_log(f"refused a connection: {REPLAYED}")
    assert not second.starts()


def test_the_traffic_does_not_depend_on_values(run):
    sizes = []
    for seed in 0, 1:
        training.seal(*training.stripes(seed=seed), "d", "--labels", "names.txt")
        with proxy(run.deploy(2, f"--seed={seed}").peers[1]) as (address, connections):
            peers, state = [run.peers[0], address], f"run{seed}"
            finish([run.start(0, peers=peers, state=state), run.start(1, state=state)])
        # Each record has a header of 5 bytes, and a content type and a tag of 17.
        sizes.append(sum(len(record) - 22 for record in connections[-1]))
    assert sizes[0] == sizes[1] > 100_000


def test_an_indexed_job_needs_no_flag_of_its_own_for_each_worker(run):
    port = run.deploy(2).peers[0].split(":")[1]
    variables = os.environ | {"CLOISTER_PEERS": f"127.0.0.1{{rank}}:{port}"}
    indexes = [{"JOB_COMPLETION_INDEX": index} for index in "01"]
    finish([run.spawn(*run.command(), env=variables | index) for index in indexes])
    assert run.collect()["weights_sha256"] == alone()


def test_a_mistaken_number_rank_or_address_is_named(run):
    deploy = ["runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed"]
    refused(2, "from 1 to 256", *deploy, "--workers=0")
    refused(2, "25 workers cannot share a batch of 24", *deploy, "--workers=25")
    both = f"--peers={','.join(run.deploy(2).peers)}"
    for flags, cause in [
        ([], "deployed with --workers 2; give each"),
        ([both], "needs its rank"),
        (["--rank=0"], "needs the addresses"),
        ([both, "--rank=2"], "has no rank 2"),
        ([f"{both},127.0.0.1:1", "--rank=0"], "lists 3"),
        (["--peers=a b,c", "--rank=0"], "is not like host:port"),
    ]:
        refused(2, cause, *run.command(*flags))
    run.start(0).await_log("waiting for worker 1")
    refused(1, "cannot listen", *run.command(both, "--rank=0"))
