"""The manual's commands run, and its links lead somewhere.

Each page of docs/ is one test. Its blocks run in order, in one scratch folder and one `bash -e`,
so a variable or a `cd` lasts to the end of the page. A failure names the page's line.

| fence                  | what the test does with the block                                  |
|------------------------|--------------------------------------------------------------------|
| ```sh                  | runs it. Write a command that is meant to fail as `COMMAND || ...` |
| ```python              | runs it in a `python` of its own, so it needs its own imports      |
| ```toml file=NAME      | writes it to NAME. This works for any language                     |
| ```sh no-run           | nothing: it needs hardware, a cluster or a download, or is a       |
| ```python no-run       | synopsis. Blocks of other kinds, such as `console`, are left too   |

Files: the folder starts with the samples of manual/samples.py and a copy of examples/. For more,
add a function with the page's name (`key_service` for key-service.md) to a module called
manual/samples_AREA.py. It is called in the folder, and may return environment variables.

Servers: end the command's last line with `&`, and give it `--listen` or `--port`. The test waits
for such a command's first line of output, also in a file (`--json > server.json &`), and stops all
background commands at the end. Ports after `127.0.0.1:`, `localhost:`, `--listen :` and `-port`
are replaced with free ones. A block that runs may name no other host in a URL.
"""

import importlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from manual import markdown, samples
from product import BINARY, ROOT, require_emulated_epc

PAGES = sorted((ROOT / "docs").glob("*.md"))
PORT = re.compile(r"(127\.0\.0\.1:|localhost:|--listen :|-port )([1-9]\d{3,4})\b")
OTHER_HOST = re.compile(r"https?://(?!127\.0\.0\.1\b|localhost\b|\$)\S+")
BACKGROUND = re.compile(r"^((?:.*\\\n)*[^#\n]*?)(?: > *(\S+))? &(?: +#.*)?$", re.MULTILINE)

# One line, so that the script's lines have the numbers of the page's.
PRELUDE = (
    "set -Eeo pipefail; "
    """trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR; """
    "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT; "
    'ready() { until [ -s "$1" ]; do kill -0 $! || return; sleep 0.05; done; }; '
)


def is_run(block):
    return block.file or (block.language in ("sh", "python") and "no-run" not in block.options)


def wait_if_server(match):
    command, output = match.groups()
    if not re.search(r"--listen|--port|cloister (dev|simulate) ", command):
        return match[0]
    output = output or '"$HOME/first-line-$LINENO"'
    return f'_output={output}; rm -f "$_output"; {command} > "$_output" & ready "$_output"'


def as_shell(block):
    """It takes as many lines as the block does with its fences."""
    if block.file:
        return f"cat > {block.file} <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK\n"
    if block.language == "python":
        return f"python - <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK\n"
    return f"\n{BACKGROUND.sub(wait_if_server, block.text)}\n"


def with_free_ports(script):
    with ExitStack() as held:
        free = {
            port: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in {match[2] for match in PORT.finditer(script)}
        }
    script = PORT.sub(lambda match: f"{match[1]}{free[match[2]]}", script)
    return script.replace("--listen :", "--listen 127.0.0.1:")


def script_of(page):
    script = PRELUDE
    for block in filter(is_run, markdown.blocks(page)):
        assert not OTHER_HOST.search(block.text), f"line {block.line} must be `no-run`"
        script += "\n" * (block.line - 1 - script.count("\n")) + as_shell(block)
    return with_free_ports(script)


def write_samples(page):
    """Returns the variables that the page's own samples ask for."""
    samples.write()
    shutil.copytree(ROOT / "examples", "examples")
    variables = {}
    for path in sorted(Path(samples.__file__).parent.glob("samples_*.py")):
        module = importlib.import_module(f"manual.{path.stem}")
        if write := getattr(module, page.stem.replace("-", "_"), None):
            variables |= write() or {}
    return variables


def environment(home):
    """That of a new user, who has `cloister` and `python`, and no cloud account or proxy."""
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "cloister").symlink_to(BINARY)
    dropped = re.compile(r"AWS_.*|XDG_.*|KUBE.*|.*_PROXY", re.IGNORECASE)
    variables = {name: value for name, value in os.environ.items() if not dropped.fullmatch(name)}
    if folders := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(str(ROOT / f) for f in folders.split(os.pathsep))
    path = [str(home / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    return variables | {"HOME": str(home), "TMPDIR": str(home), "PATH": os.pathsep.join(path)}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(is_run, markdown.blocks(page)))],
    ids=lambda p: p.stem,
)
def test_a_pages_commands_run(page, tmp_path, monkeypatch):
    script, work = tmp_path / page.name, tmp_path / "work"
    script.write_text(text := script_of(page))
    if "--epc" in text:
        require_emulated_epc()
    work.mkdir()
    monkeypatch.chdir(work)
    variables = environment(tmp_path / "home") | write_samples(page)
    shell = subprocess.Popen(
        ["bash", script], env=variables, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        assert shell.wait(300) == 0, "the captured standard error names the line"
    finally:
        # The shell leads a process group of its own, which has whatever it has left behind.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda p: p.stem)
def test_a_pages_links_resolve(page):
    broken = []
    for link in markdown.relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in markdown.anchors(target)):
            broken.append(link)
    assert not broken
