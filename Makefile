# Each target sets up what it needs, under CLOISTER_CACHE and never in the checkout.
CLOISTER_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cloister
CARGO_TARGET_DIR ?= $(CLOISTER_CACHE)/target
PYTHON ?= python3
MEMORY ?= 32MiB

export CLOISTER_CACHE CARGO_TARGET_DIR
export CLOISTER_BIN := $(CARGO_TARGET_DIR)/release/cloister
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

# Paths reach the shell as variables, so any character in them stays text.
export MODEL INPUT LABELS PREPROCESS MEMORY
VENV := "$$CLOISTER_CACHE/venv/bin"
needs-clients: VENV := "$$CLOISTER_CACHE/clients/bin"

.PHONY: run test test-slow test-cluster image examples lint bench binary package
.NOTPARALLEL:

## Seals a model, serves it attested on loopback, and calls it. MODEL, INPUT, LABELS, PREPROCESS
## and MEMORY choose yours; with MODEL alone, it keeps serving.
run: binary $(if $(MODEL),,needs-demo)
	@if [ -z "$$MODEL" ]; then \
	    demo="$$CLOISTER_CACHE/models"; \
	    $(VENV)/python examples/resnet.py "$$demo" || exit; \
	    MODEL="$$demo/resnet50.onnx"; \
	    : "$${INPUT:=$$demo/cat.png}" "$${LABELS:=$$demo/labels.json}"; \
	    : "$${PREPROCESS:=$$demo/resnet50-preprocess.json}"; \
	fi; \
	home() { case "$$1" in "~/"*) printf %s "$$HOME/$${1#"~/"}" ;; *) printf %s "$$1" ;; esac; }; \
	exec "$$CLOISTER_BIN" dev --memory "$$MEMORY" $${INPUT:+--input="$$(home "$$INPUT")"} \
	    $${LABELS:+--labels="$$(home "$$LABELS")"} \
	    $${PREPROCESS:+--preprocess="$$(home "$$PREPROCESS")"} -- "$$(home "$$MODEL")"

test: binary package
	cargo test --locked --workspace --release --config .cargo/tests.toml
	$(VENV)/pytest -m "not slow"

## TESTS takes pytest's arguments.
test-slow: binary package needs-slow needs-clients
	PATH=$(VENV):"$$CLOISTER_CACHE/tools/bin:$$PATH" $(VENV)/pytest -m slow $(TESTS)

## On a Kubernetes node of its own, in a user namespace. It needs root, and `.ci/tools`.
test-cluster: image package
	PATH=$(VENV):"$$CLOISTER_CACHE/tools/bin:$$PATH" $(VENV)/pytest tests/cluster

## The chart's `images.tools`, as an OCI archive.
image: binary
	$(PYTHON) deploy/container.py tools "$$CLOISTER_BIN" -o "$$CLOISTER_CACHE/image.tar"

## The three examples of jobs. VIDEO takes the third one's flags.
examples: package needs-examples
	$(VENV)/python examples/jobs/joint.py
	$(VENV)/python examples/jobs/federated.py
	PATH="$$CLOISTER_CACHE/tools/bin:$$PATH" $(VENV)/python examples/jobs/video.py $(VIDEO)

lint: needs-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --release --all-targets -- -D warnings
	cargo clippy --locked --workspace --release --all-targets --features cloister-enclave/simulated -- -D warnings
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy

bench: binary package needs-slow needs-clients
	PATH="$$CLOISTER_CACHE/tools/bin:$$PATH" PYTHONPATH=examples:examples/jobs \
	    $(VENV)/python bench/run.py $(BENCH)

# Naming the bindings too gives both builds the same features, so that they share their crates.
binary:
	cargo build --locked --release -p cloister-cli -p cloister-python --bin cloister

package: needs-test
	PATH=$(VENV):"$$PATH" $(VENV)/pip install --quiet --no-build-isolation --no-deps --force-reinstall .

# The copy of the lists in the environment says what it was last filled from.
needs-%:
	@test -x $(VENV)/pip || $(PYTHON) -m venv "$$(dirname $(VENV))"
	@cat requirements/*.txt | cmp -s - $(VENV)/../$*.installed || { \
	    echo "installing requirements/$*.txt" >&2; \
	    $(VENV)/pip install --quiet -r requirements/$*.txt && \
	    cat requirements/*.txt > $(VENV)/../$*.installed; }
