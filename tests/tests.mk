# `make test` runs the three Criterion programs. `make test-unit` builds and runs one, as do test-e2e and test-interop.
# FILTER='suite/name*' selects tests. See tests/README.md.

TEST_KINDS := unit e2e interop
TEST_PACKAGES = criterion json-c $(BROKER_PACKAGES)
TEST_SUPPORT := $(call objects,$(wildcard tests/support/*.c))
TEST_PROGRAMS := $(addprefix $(BUILD)/tests/,$(TEST_KINDS))
FIXTURES := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/fixtures/*.c))
TEST_CPPFLAGS := -DSOURCE_DIRECTORY='"$(CURDIR)"'

# Most tests spend their time blocked, so the job counts exceed the number of cores.
JOBS_unit ?= 4
JOBS_e2e ?= 10
JOBS_interop ?= 3

$(BUILD)/obj/tests/%.o: PROJECT_CPPFLAGS += $(TEST_CPPFLAGS)
$(addprefix $(BUILD)/obj/tests/,e2e/%.o interop/%.o): CFLAGS += -O0

# Criterion finds the tests in a section that no code references, so --gc-sections must be off.
$(foreach kind,$(TEST_KINDS),$(eval $(BUILD)/tests/$(kind): $(call objects,$(wildcard tests/$(kind)/*.c))))
$(TEST_PROGRAMS): $(TEST_SUPPORT) $(LIBRARY_OBJECTS) $(BUILD)/obj/broker.a $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) -Wl,--no-gc-sections $(filter %.o,$^) $(filter %.a,$^) $(call libs,$(TEST_PACKAGES)) -o $@

$(FIXTURES): $(BUILD)/%: $(BUILD)/obj/%.o $(BUILD)/obj/common.a
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(call libs,json-c $(BROKER_PACKAGES)) -o $@

$(BUILD)/tests/fixtures/mock_server: $(call objects,$(wildcard tests/fixtures/mock/*.c))
$(addprefix $(BUILD)/tests/fixtures/,probe_host probe_server): $(call objects,$(wildcard tests/fixtures/probe/*.c))
$(BUILD)/tests/e2e: $(call objects,$(wildcard tests/e2e/transparency/*.c) $(addprefix tests/fixtures/probe/,scenario.c traffic.c))
$(BUILD)/tests/fixtures/library_client: $(LIBRARY_OBJECTS)

run_tests = $(BUILD)/tests/$(1) --jobs $(JOBS_$(1)) $(if $(FILTER),--filter '$(FILTER)') $(TEST_FLAGS)

.PHONY: test test-programs $(addprefix test-,$(TEST_KINDS))
test-programs: all $(FIXTURES) $(TEST_PROGRAMS)

# A program exits with status 5 if it ran no test. That is a failure only if all of them did.
test: test-programs
	@statuses=; $(foreach kind,$(TEST_KINDS),echo "== $(kind)"; $(call run_tests,$(kind)); statuses="$$statuses$$?";) \
	case $$statuses in *[!05]*) exit 1 ;; *0*) ;; *) echo 'No test ran.' >&2; exit 1 ;; esac

test-e2e test-interop: all $(FIXTURES)
$(addprefix test-,$(TEST_KINDS)): test-%: $(BUILD)/tests/%
	$(call run_tests,$*)
