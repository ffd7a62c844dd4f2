# `make bench` runs all scenarios; docs/performance.md describes the method. ONLY=calls,idle selects scenarios,
# QUICK=1 shortens them, and PEERS=1 adds supergateway. `make bench-docs` writes the results of a full run to docs/.

BENCH_WIRE := $(call objects,$(wildcard bench/wire/*.c))
BENCH_PROGRAMS := $(addprefix $(BUILD)/bench/,bench echo teardown)

$(BUILD)/bench/bench: $(call objects,bench/main.c $(wildcard bench/load/*.c bench/scenarios/*.c)) \
		$(BENCH_WIRE) $(LIBRARY_OBJECTS) $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,$(MSGPACK)) -o $@

# Static like the shim, so that starting or killing either takes about the same time.
$(BUILD)/bench/echo: $(call objects,$(wildcard bench/echo/*.c)) $(BENCH_WIRE) $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $(STATIC) $^ -o $@

$(BUILD)/bench/teardown: $(call objects,bench/teardown.c) $(BUILD)/obj/broker.a $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,$(BROKER_PACKAGES)) -o $@

.PHONY: bench bench-build bench-docs
bench-build: all $(BENCH_PROGRAMS)

bench: bench-build
	@PATH="$(CURDIR)/.tools/bin:$$PATH" $(BUILD)/bench/bench $(if $(QUICK),--quick) $(if $(PEERS),--peers) \
		$$(echo '$(ONLY)' | tr , ' ')

bench-docs:
	python3 bench/render.py $(BUILD)/bench.tsv docs
