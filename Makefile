TARGET := $(or $(CARGO_TARGET_DIR),target)
NEAP ?= $(TARGET)/release/neap
LINTERS := $(TARGET)/tools/linters
PYTHON_SOURCES := $(shell find examples crates -name '*.py')

.PHONY: build demo test test-cluster lint bench

build: $(NEAP)

# Cargo knows best whether it is up to date.
.PHONY: $(TARGET)/release/neap
$(TARGET)/release/neap:
	@scripts/setup demo
	cargo build --release --locked

demo: $(NEAP)
	@scripts/setup demo
	$(NEAP) run examples/retail/retail.yaml
	@echo "Try: $(NEAP) get runs; $(NEAP) logs monthly-sales report; $(NEAP) server stop" >&2

test:
	@scripts/setup test
	cargo test --workspace --locked

# The slow suites, which `make test` leaves out.
test-cluster:
	@scripts/setup test
	cargo test --workspace --locked -- --ignored

lint: $(LINTERS)/ready
	@scripts/setup lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	! grep -E '^name = "(aws-lc-sys|openssl-sys)"' Cargo.lock
	shellcheck scripts/* .ci/run
	$(LINTERS)/bin/ruff check --no-cache $(PYTHON_SOURCES)
	$(LINTERS)/bin/ruff format --no-cache --check $(PYTHON_SOURCES)
	$(LINTERS)/bin/mypy --strict --ignore-missing-imports --cache-dir $(LINTERS)/cache $(PYTHON_SOURCES)

$(LINTERS)/ready:
	@scripts/setup lint
	python3 -m venv $(LINTERS)
	$(LINTERS)/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0
	touch $@

bench: $(NEAP)
	@scripts/setup bench
	cargo build --release --locked -p neap-bench
	$(TARGET)/release/neap-bench --neap $(NEAP) --tools $(TARGET)/tools $(BENCH)
