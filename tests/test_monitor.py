"""The node monitor, on files laid out as each driver writes them, and on an emulated EPC."""

import json
import subprocess
import urllib.request
from pathlib import Path

from product import BINARY, eventually, gauges, require_emulated_epc, running

POD = "0c9f1d2e-7a4b-4c3d-9e8f-123456789abc"


def lay(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path("new").write_text(text)
        Path("new").replace(name)


def monitor(*flags):
    return running("fleet", "monitor", "--listen=127.0.0.1:0", "--proc=proc", "--sys=sys", *flags)


def sample(started):
    with urllib.request.urlopen(f"{started['url']}/sample") as answer:
        return json.load(answer)


def test_fortanixs_driver():
    cgroup = (
        f"0::/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice/cri-containerd-1.scope\n"
    )
    lay({"proc/7/comm": 'a"b\\\n', "proc/7/cgroup": cgroup, "proc/9/comm": "aesm_service\n"})
    lay({"proc/sgx_enclaves": "7 1 268435456 3000 2000\n9 2 1048576 100 90\n"})
    lay({"proc/sgx_stats": "3 1 400 4000 1910 23936 12 21834\n"})
    with monitor() as started:
        found = sample(started)
        assert (found["epc_bytes"], found["paged_in"], found["missing"]) == (23936 * 4096, 500, [])
        assert [(it["pod"], it["resident_pages"]) for it in found["enclaves"]] == [
            (POD, 2000),
            (None, 90),
        ]
        assert gauges(started["url"], name="a_b_")["node_enclave_resident_pages"] == 2000
        lay({"proc/sgx_stats": "3 1 400 9000 6910 23936 12 21834\n"})
        assert 0 < eventually(lambda: sample(started)["paging_rate"]) <= 5000
        lay({"proc/sgx_stats": "something else\n"})
        eventually(lambda: "Fortanix" in "".join(sample(started)["missing"]))
        assert dict(gauges(started["url"])) == {"node_known": 0}


def test_the_mainline_driver_has_a_size_and_no_paging():
    lay({f"sys/devices/system/node/node{n}/x86/sgx_total_bytes": "1048576\n" for n in (0, 1)})
    lay({"proc/7/maps": "7f00-7f10 rw-s 00000000 00:05 90        /dev/sgx_enclave\n"})
    lay({"proc/7/comm": "loader\n", "proc/7/stat": "7 (loader) S 1 7 7 0 -1 4194560 1000 0 3 0\n"})
    lay({"proc/8/maps": "", "proc/8/stat": "8 (a) S (loader) S 1 7 7 0 -1 4194560 1000 0 3 0\n"})
    with monitor() as plain, monitor("--faults-of=loader") as estimating:
        assert dict(gauges(plain["url"])) == {
            "node_known": 2,
            "node_epc_bytes": 2 << 20,
            "node_enclaves": 1,
        }
        assert gauges(plain["url"], what="paging") == {"node_known": 0}
        assert "--faults-of" in "".join(sample(plain)["missing"])
        assert sample(estimating)["paged_in"] == 0
        lay({"proc/7/stat": "7 (loader) S 1 7 7 0 -1 4194560 1700 0 3 0\n"})
        assert eventually(lambda: sample(estimating)["paged_in"]) == 700


def test_an_emulated_epc_and_none_at_all():
    require_emulated_epc()
    with monitor("--node=node") as started, monitor() as without:
        for it, cause in (started, "cannot read"), (without, "no SGX driver"):
            assert cause in sample(it)["missing"][0] and sample(it)["paging_rate"] is None
        line = [BINARY, "fleet", "stress", "--epc=32MiB", "--node=node", "--memory=32MiB", "--json"]
        with subprocess.Popen([*line, "--pace=2000"], stdout=subprocess.PIPE) as stress:
            eventually(lambda: sample(started)["paging_rate"])
            found = gauges(started["url"], name="stress", pid=str(stress.pid))
            stress.terminate()
            faults = json.load(stress.stdout)["emulated_faults"]
        assert 0.9 < found["node_enclave_resident_pages"] / 8192 < 1.1
        eventually(lambda: sample(started)["enclaves"] == [])
        assert gauges(started["url"])["node_paged_in_total"] == faults > 0
