"""`cloister evidence` and `cloister collateral`, on evidence from real machines."""

import base64
import http.server
import json
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest
from product import attempt, cli, flipped, refused, shared

NAMES = [
    *("sgx/phala", "tdx/phala", "tdx/phala_td15ex", "snp/virtee", "snp/google_debug"),
    *("nitro/anjuna_debug", "nitro/yawn", "nitro/dstack"),
]
DECADE = 10 * 365 * 86400


def recording(name):
    folder = shared("attestation")
    [case] = [c for c in json.loads((folder / "expected.json").read_text()) if c["name"] == name]
    own, *others = (folder / file["file"] for file in case["files"].values())
    case["path"], case["collateral"] = own, others
    return case


def command(case, path=None, at=None, collateral=None):
    files = [part for file in collateral or case["collateral"] for part in ("--collateral", file)]
    at = ["--at", at or case["verify_at_unix"]]
    return ["evidence", path or case["path"], "--platform", case["platform"], *files, *at]


def trust(case, more=""):
    """What `init` writes for the recording's measurement, and then `more`."""
    Path("trust.toml").unlink(missing_ok=True)
    cli("init", "--keys", "127.0.0.1:1", "--measurement", cli(*command(case))["pin"])
    with Path("trust.toml").open("a") as file:
        file.write(more)
    return [*command(case), "--trust", "trust.toml"]


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_gives_its_claims(name):
    case = recording(name)
    found = cli(*command(case))
    for claim in "measurement", "report_data", "debug", "tcb_status":
        assert found[claim] == case[claim]
    registers = ".".join([case["measurement"], *case.get("rtmr", [])[:3]])
    launch_data = found.get("host_data") or found.get("mr_config_id")
    assert found["pin"].split("+") == [
        f"{case['platform']}:{registers}",
        *filter(None, [launch_data]),
    ]
    text = attempt(*command(case)).stdout
    assert len(found["checks"]) >= 4
    for check in found["checks"]:
        assert check["outcome"] != "failed"
        assert "{name}\n       expected {expected}\n       found    {found}".format(**check) in text


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_is_refused_when_changed_or_out_of_its_time(name):
    case = recording(name)
    data = case["path"].read_bytes()
    Path("changed").write_bytes(flipped(data, data.index(bytes.fromhex(case["measurement"]))))
    refused(3, ["FAIL", "signature"], *command(case, "changed"))
    for shift in -DECADE, DECADE:
        refused(3, "FAIL dates of", *command(case, at=case["verify_at_unix"] + shift))
    for length in 0, 1, 100, len(data) // 2:
        Path("changed").write_bytes(data[:length])
        refused(3, "damaged", *command(case, "changed"))
    other = "snp" if case["platform"] == "nitro" else "nitro"
    refused(3, "another platform", *command({**case, "platform": other}))


@pytest.mark.parametrize("name", ["snp/google_debug", "nitro/anjuna_debug"])
def test_a_default_trust_file_refuses_debugging(name):
    refused(3, ["debug enclave", "FAIL debugging"], *trust(recording(name)))


def test_a_trust_file_names_each_exception():
    sgx, snp = recording("sgx/phala"), recording("snp/virtee")
    rules = f'[intel]\nstatuses = ["{sgx["tcb_status"]}"]\n'
    refused(3, ["TCB status", sgx["tcb_status"]], *trust(sgx))
    refused(3, sgx["advisory_ids"], *trust(sgx, rules))
    rules += f"advisories = {json.dumps(sgx['advisory_ids'])}\n"
    cli(*trust(sgx, rules))
    refused(3, "evaluation is too old", *trust(sgx, rules + "min_evaluation = 99"))
    refused(3, "collateral is too old", *trust(sgx, "oldest_collateral = 2026-01-01\n" + rules))

    levels = "[snp]\nmin_tcb.milan = {{ bootloader = 3, tee = 0, snp = {}, microcode = 115 }}\n"
    refused(3, "no minimum is set", *trust(snp))
    refused(3, "revocation list is missing", *trust(snp, levels.format(8)))
    cli(*trust(snp, levels.format(8) + "allow_missing_crl = true"))
    refused(3, "too old", *trust(snp, levels.format(9) + "allow_missing_crl = true"))


def test_the_firmware_alone_does_not_identify_a_trust_domain():
    case = recording("tdx/phala")
    cli(*(line := trust(case)))
    text = Path("trust.toml").read_text()
    Path("trust.toml").write_text(text.replace(case["rtmr"][2], "0" * 96))
    refused(3, "differs in RTMR2", *line)


def test_evidence_as_people_save_it():
    case = recording("tdx/phala")
    data, expected = case["path"].read_bytes(), cli(*command(case))
    forms = [
        data.hex().encode(),
        f"0x{data.hex().upper()}\r\n".encode("utf-16"),
        base64.encodebytes(data),
    ]
    for form in forms:
        Path("saved").write_bytes(form)
        assert cli(*command(case, "saved")) == expected
    assert cli(*command(case, at="2025-06-25T00:00:00Z")) == expected


@contextmanager
def vendor(answers):
    """Serves `answers`, which maps the start of a path to a body and headers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = [answer for path, answer in answers.items() if self.path.startswith(path)]
            body, headers = found[0] if found else (b"", {})
            self.send_response(200 if found else 404)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, quote(str(value)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield ["--intel", url, "--amd", url]
        server.shutdown()


@pytest.mark.parametrize("name", NAMES[:3])
def test_intels_real_collateral_through_a_pccs(name):
    case = recording(name)
    real, tee = json.loads(case["collateral"][0].read_text()), case["platform"]

    def signed(field, key, header):
        body = f'{{"{field}":{real[key]},"signature":"{real[key + "_signature"]}"}}'
        return body.encode(), {header: real[key + "_issuer_chain"]}

    fmspc = json.loads(real["tcb_info"])["fmspc"].upper()
    answers = {
        f"/{tee}/certification/v4/tcb?fmspc={fmspc}": signed(
            "tcbInfo", "tcb_info", "TCB-Info-Issuer-Chain"
        ),
        f"/{tee}/certification/v4/qe/identity": signed(
            "enclaveIdentity", "qe_identity", "SGX-Enclave-Identity-Issuer-Chain"
        ),
        "/sgx/certification/v4/pckcrl": (
            bytes.fromhex(real["pck_crl"]),
            {"SGX-PCK-CRL-Issuer-Chain": real["pck_crl_issuer_chain"]},
        ),
        "/sgx/certification/v4/rootcacrl": (real["root_ca_crl"].encode(), {}),
    }
    fetch = ["collateral", case["path"], "--platform", tee, "-o", "fetched"]
    with vendor({}) as urls:
        refused(1, "check the URL", *fetch, *urls)
    with vendor(answers) as urls:
        files = cli(*fetch, *urls)["files"]
    assert cli(*command(case, collateral=files)) == cli(*command(case))
    marks = ["&update=early", "?update=early", "", ""]
    with vendor(
        {path + mark: it for (path, it), mark in zip(answers.items(), marks, strict=True)}
    ) as urls:
        refused(1, "check the URL", *fetch, *urls)
        assert cli(*fetch, *urls, "--update=early")["files"] == files


def test_doctor_and_the_roles_agree_on_what_is_here():
    found = cli("doctor")
    names = ["sgx", "tdx", "snp", "nitro", "cca"]
    assert [each["platform"] for each in found["platforms"]] == names
    assert "portable" in found["kernels"]
    for absent in (each["platform"] for each in found["platforms"] if not each["inside"]):
        role = ["keys", "--platform", absent, "--store", "store", "--listen", "127.0.0.1:0"]
        refused(1, [f"not an enclave of {absent}", "cloister doctor"], *role)
