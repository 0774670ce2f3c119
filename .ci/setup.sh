# shellcheck shell=bash
# Sourced by `run` and `full`: what `make` itself needs on a fresh Debian or Ubuntu machine with Rust.
export CI=true CARGO_INCREMENTAL=0

missing=()
for tool in cc make git curl strace python3; do
    command -v "$tool" >/dev/null || missing+=("${tool/#cc/build-essential}")
done
python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
if ((${#missing[@]})); then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install -y "${missing[@]}"
fi
cargo fmt --version && cargo clippy --version || rustup component add rustfmt clippy

step() {
    echo "== $* (at ${SECONDS}s)"
    "$@"
}

cache=${CLOISTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cloister}
export CLOISTER_CACHE=$cache CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
mkdir -p "$cache"
