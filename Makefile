TARGET := $(or $(CARGO_TARGET_DIR),target)
NEAP ?= $(TARGET)/release/neap
LINTERS := $(TARGET)/tools/linters
PYTHON_SOURCES := $(shell find examples crates -name '*.py')
JAVA_SOURCES := $(shell find crates -name '*.java')
# Spark's compiler, which builds the helpers, needs casts that javac finds redundant.
JAVAC := javac -Xlint:all,-cast,-path,-classfile -Werror -proc:none -d $(LINTERS)/classes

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

# The slow suites, which `make test` leaves out. `ONLY=yarn` runs those whose names have that word.
test-cluster:
	@scripts/setup cluster
	cargo test --workspace --locked -- --ignored $(ONLY)

lint: $(LINTERS)/ready
	@scripts/setup lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	! grep -E '^name = "(aws-lc-sys|openssl-sys)"' Cargo.lock
	$(JAVAC) -cp '$(LINTERS)/spark/pyspark/jars/*:$(LINTERS)/yarn/*' $(JAVA_SOURCES)
	shellcheck scripts/* .ci/run
	$(LINTERS)/bin/ruff check --no-cache $(PYTHON_SOURCES)
	$(LINTERS)/bin/ruff format --no-cache --check $(PYTHON_SOURCES)
	$(LINTERS)/bin/mypy --strict --explicit-package-bases --ignore-missing-imports --cache-dir $(LINTERS)/cache $(PYTHON_SOURCES)

$(LINTERS)/ready: Makefile
	@scripts/setup lint
	python3 -m venv $(LINTERS)
	$(LINTERS)/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0
	$(LINTERS)/bin/pip install --quiet --no-deps --no-compile --upgrade --target $(LINTERS)/spark 'pyspark==4.1.*'
	mvn --quiet --batch-mode --file crates/cli/tests/programs dependency:copy-dependencies -DoutputDirectory=$(abspath $(LINTERS))/yarn
	touch $@

bench: $(NEAP)
	@scripts/setup bench
	cargo build --release --locked -p neap-bench
	$(TARGET)/release/neap-bench --neap $(NEAP) --tools $(TARGET)/tools $(BENCH)
