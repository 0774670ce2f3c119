# Each target installs what it needs, under CLOISTER_CACHE and never in the checkout.
CLOISTER_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cloister
CARGO_TARGET_DIR ?= $(CLOISTER_CACHE)/target
PYTHON ?= python3
MEMORY ?= $(if $(filter chat,$(MAKECMDGOALS)),128MiB,32MiB)

# Cargo.toml describes the profiles. Tests use `dev`, and whatever is measured or shipped `release`.
PROFILE = $(if $(filter test% quick,$(MAKECMDGOALS)),dev,release)
BUILD = $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
DEMO_BIN = $(CARGO_TARGET_DIR)/demo/cloister

export CLOISTER_CACHE CARGO_TARGET_DIR BUILD DEMO_BIN
export CLOISTER_BIN := $(BUILD)/cloister
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

# Paths reach the shell as variables, so any character in them stays text.
export MODEL PROMPT INPUT LABELS PREPROCESS MEMORY
VENV := "$$CLOISTER_CACHE/venv/bin"
needs-clients: VENV := "$$CLOISTER_CACHE/clients/bin"

WITH_TOOLS := PATH=$(VENV):"$$CLOISTER_CACHE/tools/bin:$$PATH"

.PHONY: run chat quick test test-slow test-enclave test-clouds test-install test-cluster test-language
.PHONY: test-arm test-mac image examples lint bench trusted-code demo-binary binary package
.NOTPARALLEL:

## Seals a model, serves it attested on loopback, and calls it. MODEL, INPUT, LABELS, PREPROCESS
## and MEMORY choose yours; with MODEL alone, it keeps serving.
run: demo-binary $(if $(MODEL),,needs-demo)
	@if [ -z "$$MODEL" ]; then \
	    demo="$$CLOISTER_CACHE/models"; \
	    $(VENV)/python examples/resnet.py "$$demo" || exit; \
	    MODEL="$$demo/resnet50.onnx"; \
	    : "$${INPUT:=$$demo/cat.png}" "$${LABELS:=$$demo/labels.json}"; \
	    : "$${PREPROCESS:=$$demo/resnet50-preprocess.json}"; \
	fi; \
	home() { case "$$1" in "~/"*) printf %s "$$HOME/$${1#"~/"}" ;; *) printf %s "$$1" ;; esac; }; \
	exec "$$DEMO_BIN" dev --memory "$$MEMORY" $${INPUT:+--input="$$(home "$$INPUT")"} \
	    $${LABELS:+--labels="$$(home "$$LABELS")"} \
	    $${PREPROCESS:+--preprocess="$$(home "$$PREPROCESS")"} -- "$$(home "$$MODEL")"

## Serves a language model attested on loopback, and talks to it. MODEL and MEMORY choose yours;
## with PROMPT, it answers that and exits.
chat: demo-binary $(if $(MODEL),,needs-demo)
	@if [ -z "$$MODEL" ]; then \
	    MODEL="$$CLOISTER_CACHE/models/SmolLM2-135M-Instruct"; \
	    $(VENV)/python examples/smollm.py "$$MODEL" || exit; \
	    set -- --quantize q8_0; \
	fi; \
	case "$$MODEL" in "~/"*) MODEL="$$HOME/$${MODEL#"~/"}" ;; esac; \
	if [ -n "$$PROMPT" ]; then set -- "$$@" --prompt="$$PROMPT"; else set -- "$$@" --chat; fi; \
	exec "$$DEMO_BIN" dev --memory "$$MEMORY" "$$@" -- "$$MODEL"

## Tests one change: CRATE=serve runs that crate's Rust tests, and TESTS takes pytest's arguments.
quick: $(if $(TESTS),package)
	$(if $(CRATE)$(TESTS),,$(error say what to test, as in CRATE=serve or TESTS=tests/test_proxy.py))
	$(if $(CRATE),cargo test --locked -p cloister-$(CRATE))
	$(if $(TESTS),$(WITH_TOOLS) pytest -m "not slow" $(TESTS))

test: package
	cargo test --locked --workspace
	cargo test --locked --profile checked -p cloister-kernels
	$(VENV)/pytest -m "not slow"

## Beside PyTorch, TensorFlow, stock clients and real servers. TESTS takes pytest's arguments.
test-slow: package needs-slow needs-clients tools-servers
	$(WITH_TOOLS) pytest -m slow $(addprefix --ignore=tests/test_,arm.py clouds.py enclave.py installing.py) $(TESTS)

## The enclave's builds and images, also under QEMU.
test-enclave: package needs-slow tools-servers tools-enclave
	$(WITH_TOOLS) pytest tests/test_enclave.py $(TESTS)

## The clouds' disk images, under QEMU with a software TPM.
test-clouds: package needs-clouds tools-servers tools-clouds
	$(WITH_TOOLS) pytest tests/test_clouds.py $(TESTS)

## The build for aarch64 under QEMU, beside this machine's own.
test-arm: ARM := --locked --target aarch64-unknown-linux-gnu --profile emulated
test-arm: package needs-examples tools-servers tools-arm
	.ci/cross cargo build $(ARM) -p cloister-cli -p cloister-python
	.ci/cross cargo test $(ARM) -p cloister-kernels
	.ci/cross $(VENV)/python bench/neoverse.py
	$(WITH_TOOLS) .ci/cross pytest tests/test_arm.py $(TESTS)

## Checks that the command and the Python package compile for a Mac.
test-mac: needs-test tools-arm
	.ci/cross cargo clippy --locked --target aarch64-apple-darwin -p cloister-cli -p cloister-python -- -D warnings
	cargo test --locked -p cloister-net -- --ignored macos

## `make run` and each way to install, with builds of their own.
test-install: package
	$(WITH_TOOLS) pytest tests/test_installing.py $(TESTS)

## On a Kubernetes node of its own, in a user namespace. It needs root.
test-cluster: image package needs-cluster tools-servers tools-cluster
	$(WITH_TOOLS) pytest tests/cluster $(TESTS)

## The chart's `images.tools`, as an OCI archive.
image: binary
	$(PYTHON) deploy/container.py tools "$$CLOISTER_BIN" -o "$$CLOISTER_CACHE/image.tar"

## The four examples of jobs. VIDEO takes the last one's flags.
examples: package needs-examples tools-video
	$(VENV)/python examples/jobs/joint.py
	$(VENV)/python examples/jobs/federated.py
	$(VENV)/python examples/jobs/sql.py
	$(WITH_TOOLS) python examples/jobs/video.py $(VIDEO)

lint: needs-test tools-lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --features cloister-enclave/simulated -- -D warnings
	$(WITH_TOOLS) cargo deny --locked check bans licenses sources
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy

## BENCH names suites. `--short` alone checks that all work, but for those that need llama.cpp.
bench: package needs-slow needs-clients tools-servers $(if $(filter --short,$(BENCH)),,needs-language)
	$(WITH_TOOLS) PYTHONPATH=examples:examples/jobs python bench/run.py $(BENCH)

## Checks the suites that need llama.cpp. Their limits on memory hold only for a release build.
test-language: needs-language
	$(MAKE) bench PROFILE=release BENCH="--short generation conversations language-memory perplexity"

## Rewrites each role's list of crates, and the table in docs/security.md.
trusted-code:
	$(PYTHON) deploy/trusted_code.py

# Without Wasmtime and Kubernetes, which `cloister dev` does not use.
demo-binary:
	cargo build --locked --profile demo -p cloister-cli --no-default-features

# With `--examples`, Cargo picks the features of `cargo test`, so the two share every crate.
binary:
	cargo build --locked --profile $(PROFILE) --lib --bin cloister \
	    $(if $(filter dev,$(PROFILE)),--workspace --examples,-p cloister-cli -p cloister-python)

# Links the Python package into the environment. `make test-install` tests pip's way.
package: binary needs-test
	@site=$$($(VENV)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))') && \
	rm -rf "$$site"/cloister "$$site"/cloister-*.dist-info && mkdir "$$site/cloister" && \
	ln -s "$$PWD"/python/cloister/*.py* "$$PWD/python/cloister/py.typed" "$$site/cloister" && \
	ln -s "$$BUILD/libcloister_native.so" "$$site/cloister/_native.abi3.so" && \
	ln -sf "$$CLOISTER_BIN" $(VENV)/cloister

# The copy of the lists in the environment says what it was last filled from.
needs-%:
	@test -x $(VENV)/pip || $(PYTHON) -m venv "$$(dirname $(VENV))"
	@cat requirements/*.txt | cmp -s - $(VENV)/../$*.installed || { \
	    echo "installing requirements/$*.txt" >&2; \
	    $(VENV)/pip install --quiet -r requirements/$*.txt $(if $(CI),-c requirements/ci-pins.txt) && \
	    cat requirements/*.txt > $(VENV)/../$*.installed; }

tools-%:
	@.ci/tools $*
