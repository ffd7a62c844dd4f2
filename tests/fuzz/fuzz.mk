# `make fuzz` runs each parser under libFuzzer, ASan and UBSan; `make fuzz-NAME` runs only tests/fuzz/NAME.c.
# A failing input is saved in $(BUILD)/fuzz. Pass its path to the fuzzer to reproduce the failure.

FUZZ_SECONDS ?= 3
FUZZ_SEED ?= 1
FUZZ_CC ?= clang-22

FUZZERS := $(basename $(notdir $(wildcard tests/fuzz/*.c)))
FUZZ_FLAGS := -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
FUZZED_SOURCES := $(wildcard common/*.c) broker/config/entry.c broker/config/variables.c broker/mcp/mcp_headers.c \
	broker/base/endpoint_lock.c broker/base/log.c broker/base/loop.c broker/frontend/http/tokens.c \
	broker/key/display_name.c broker/teardown/journal_format.c broker/upstream/http/sse.c \
	client/cli/wrap/patch.c client/cli/wrap/rewrite.c

fuzz_seeds = $(if $(filter config wrap,$(1)),tests/fixtures/hosts,tests/fuzz/seeds/$(patsubst message,json,$(1)))

$(BUILD)/obj/fuzz/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) -std=gnu23 $(WARNINGS) $(FUZZ_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/obj/fuzz/parsers.a: $(patsubst %.c,$(BUILD)/obj/fuzz/%.o,$(FUZZED_SOURCES))
	$(RM) $@
	$(AR) qcs $@ $^

$(addprefix $(BUILD)/fuzz/,$(FUZZERS)): $(BUILD)/fuzz/%: $(BUILD)/obj/fuzz/tests/fuzz/%.o $(BUILD)/obj/fuzz/parsers.a
	@mkdir -p $(@D)
	$(FUZZ_CC) $(FUZZ_FLAGS) $^ $(call libs,$(MSGPACK) json-c libsodium libevent_core) -o $@

.PHONY: fuzz $(addprefix fuzz-,$(FUZZERS))
fuzz: $(addprefix fuzz-,$(FUZZERS))

$(addprefix fuzz-,$(FUZZERS)): fuzz-%: $(BUILD)/fuzz/%
	@mkdir -p $<.corpus
	@$< -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -timeout=30 -dict=tests/fuzz/words.dict \
		-artifact_prefix=$<- $<.corpus $(call fuzz_seeds,$*) 2> $<.log || { tail -n 60 $<.log; exit 1; }
	@echo "$*: $$(tail -n 1 $<.log)"
