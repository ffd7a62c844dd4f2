# Stress tests, model checking and sanitizer builds. docs/reliability.md describes each target.

STRESS_DEATHS ?= 1000

$(BUILD)/tests/stress/grants: $(BUILD)/obj/tests/stress/grants.o $(BUILD)/obj/broker.a $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $^ $(call libs,$(BROKER_PACKAGES)) -o $@

.PHONY: stress model asan tsan
test: stress
stress: $(BUILD)/tests/stress/grants
	$< $(STRESS_DEATHS)

run_spin = cd $(BUILD)/model && spin $(1) -search -O1 reclaim.pml

model:
	@mkdir -p $(BUILD)/model && cp tests/stress/reclaim.pml $(BUILD)/model
	$(call run_spin) > safe.txt && grep 'errors: 0$$' safe.txt && ! grep 'too small\|not completed' safe.txt
	@echo 'Without the grace period:'
	$(call run_spin,-DNO_GRACE) | grep 'assertion violated 0'

# The runner stays uninstrumented for ThreadSanitizer, under which Criterion does not start.
ASAN_MAKE = $(MAKE) BUILD=$(BUILD)/asan SANITIZE=address,undefined CFLAGS='-O1 -g'
TSAN_MAKE = $(MAKE) BUILD=$(BUILD)/tsan SANITIZE=thread CFLAGS='-O1 -g'

ifeq ($(SANITIZE),thread)
WARNINGS += -Wno-tsan
$(BUILD)/obj/broker/%.o $(BUILD)/obj/tests/%.o: PROJECT_CPPFLAGS += -include tests/stress/tsan.h
endif

asan: export ASAN_OPTIONS = abort_on_error=1
asan: export UBSAN_OPTIONS = halt_on_error=1:print_stacktrace=1
asan:
	+$(ASAN_MAKE) stress test-unit test-e2e

# By default ThreadSanitizer changes the broker's RLIMIT_CORE, which is part of the pool key of a named server.
tsan: export TSAN_OPTIONS = halt_on_error=1:disable_coredump=0
tsan: all
	+$(TSAN_MAKE) stress $(BUILD)/tsan/mcpoold
	cp -d --remove-destination $(BUILD)/mcpool $(BUILD)/mcpool-keeper $(BUILD)/libmcpool.* $(BUILD)/tsan
	MCPOOL_TEST_PROGRAMS=$(abspath $(BUILD)/tsan) $(MAKE) test-e2e

# Runs a command in a new directory, which is kept if it fails.
run_in_temporary_directory = directory=$$(mktemp -d) && cd "$$directory" && { $(1) && rm -r "$$directory" || { echo "See $$directory"; exit 1; }; }

CLIENT_KILLS ?= 3000
SERVER_KILLS ?= 60
BROKER_KILLS ?= 10
SEED ?= 1

$(BUILD)/tests/stress/chaos: $(call objects,$(wildcard tests/stress/chaos/*.c)) $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $(STATIC) $^ -o $@

.PHONY: chaos faults
chaos: $(BUILD)/tests/stress/chaos all
	$(call run_in_temporary_directory,$(abspath $< $(BUILD)/mcpool) $(CLIENT_KILLS) $(SERVER_KILLS) $(BROKER_KILLS) $(SEED))

# A broker finds mcpool-keeper in its own directory, so this one is built directly in $(BUILD).
FAULTY_CALLS = $(shell awk -F', ' '/^WRAP/ { print $$2 }' tests/stress/faults/inject.c)
$(BUILD)/mcpoold-faulty: $(call objects,$(wildcard broker/*.c) tests/stress/faults/inject.c) $(BUILD)/obj/broker.a $(BUILD)/obj/common.a
	$(LINK) $(FAULTY_CALLS:%=-Wl,--wrap=%) $^ $(call libs,$(BROKER_PACKAGES)) -o $@

faults: export PATH := $(abspath $(BUILD)):$(abspath $(BUILD)/tests/fixtures):$(PATH)
faults: $(BUILD)/mcpoold-faulty $(addprefix $(BUILD)/tests/fixtures/,mock_server library_client) all
	$(call run_in_temporary_directory,$(abspath tests/stress/faults/run.sh $<) $(FAULT_RUNS))
