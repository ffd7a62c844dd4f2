# `make` builds the programs and the library into $(BUILD). The targets for tests, benchmarks and
# packaging are in the *.mk files of their directories.

VERSION := 0.1.0
SOVERSION := 0
BUILD ?= build

# glibc 2.36 added pidfd_open(). libcurl 7.87.0 added CURLOPT_QUICK_EXIT and CURLOPT_CA_CACHE_TIMEOUT.
MIN_GCC := 16
MIN_GLIBC := 2.36
MIN_LIBCURL := 7.87.0

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wundef -Wvla -Wwrite-strings -Wpointer-arith \
	-Wstrict-prototypes -Wmissing-prototypes $(if $(WERROR),-Werror)

# SANITIZE=address,undefined or SANITIZE=thread. Sanitizers need dynamic linking.
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-omit-frame-pointer)
STATIC := $(if $(SANITIZE),,-static-pie)

# _FORTIFY_SOURCE requires optimization, and hides library calls from the sanitizers. The caller's level wins.
is_optimized = $(filter-out -O0,$(lastword $(filter -O%,$(CFLAGS))))
FORTIFY_FLAGS = $(if $(SANITIZE)$(findstring _FORTIFY_SOURCE,$(CPPFLAGS) $(CFLAGS)),, \
	$(if $(is_optimized),-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=3))

MSGPACK = $(shell pkg-config --exists msgpack-c 2>/dev/null && echo msgpack-c || echo msgpack)
BROKER_PACKAGES = ck $(MSGPACK) libevent_core libmicrohttpd libcurl libsodium
CLI_PACKAGES = $(MSGPACK) ncursesw

PROJECT_CPPFLAGS = -D_GNU_SOURCE -DMCPOOL_VERSION='"$(VERSION)"' -I. -Iclient/include
PROJECT_CFLAGS = -std=gnu23 -pthread -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections \
	-fstack-protector-strong -fstrict-flex-arrays=3 $(FORTIFY_FLAGS) $(WARNINGS) $(SANITIZER_FLAGS)
LINK = $(CC) $(CFLAGS) -pthread $(SANITIZER_FLAGS) -Wl,--gc-sections,--as-needed,-z,relro,-z,now $(LDFLAGS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
libs = $(shell pkg-config --libs $(1))

INSTALL_HINT := See "Install" in docs/operations.md

# $(call require_version,NAME,MINIMUM,ACTUAL[,HINT]) stops make unless ACTUAL is at least MINIMUM.
require_version = $(if $(shell printf '%s\n' '$(2)' '$(3)' | sort -C -V || echo older), \
	$(error mcpool requires $(1) $(2) or later, but found $(or $(3),none). $(4)$(INSTALL_HINT)))
expand_macros = $(shell echo '$(1)' | $(CC) $(CPPFLAGS) $(CFLAGS) $(2) -E -P -xc - 2>/dev/null | tail -n 1 | tr -cd 0-9.)
gcc_version = $(if $(call expand_macros,__clang__),,$(call expand_macros,__GNUC__))
glibc_version = $(call expand_macros,__GLIBC__ . __GLIBC_MINOR__,-include features.h)
libcurl_version = $(shell pkg-config --modversion libcurl 2>/dev/null)

# The specs file of conda-forge's GCC adds an rpath, with which a static PIE crashes at startup.
implicit_rpath = $(shell $(CC) -\#\#\# $(STATIC) -xc /dev/null 2>&1 | sed -n 's/.* -rpath \([^ ]*\).*/\1/p')
reject_implicit_rpath = $(if $(and $(STATIC),$(implicit_rpath)),$(error "$(CC)" adds the rpath $(implicit_rpath), \
	with which static programs crash. Delete $(shell $(CC) -print-file-name=specs). $(INSTALL_HINT)))

# Runs once, before the first compilation. Targets that compile nothing work with any toolchain.
check_toolchain = $(eval check_toolchain :=) \
	$(call require_version,GCC,$(MIN_GCC),$(gcc_version),CC is "$(CC)"; select another with `make CC=PATH`. ) \
	$(call require_version,glibc,$(MIN_GLIBC),$(glibc_version)) \
	$(call require_version,libcurl,$(MIN_LIBCURL),$(libcurl_version)) \
	$(reject_implicit_rpath)

KEEPER_SOURCES := $(wildcard broker/process/keeper/*.c)
COMMON_OBJECTS := $(call objects,$(wildcard common/*.c))
BROKER_OBJECTS := $(call objects,$(filter-out $(KEEPER_SOURCES),$(wildcard broker/*/*.c broker/*/*/*.c)))
LIBRARY_OBJECTS := $(call objects,$(wildcard client/lib/*.c))
CLI_OBJECTS := $(call objects,$(wildcard client/cli/*.c client/cli/*/*.c))

PROGRAMS := $(BUILD)/mcpoold $(BUILD)/mcpool $(BUILD)/mcpool-keeper

.PHONY: all clean
all: $(PROGRAMS)

$(BUILD)/obj/%.o: %.c
	$(check_toolchain)
	@mkdir -p $(@D)
	$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/obj/common.a: $(COMMON_OBJECTS)
$(BUILD)/obj/broker.a: $(BROKER_OBJECTS)
$(BUILD)/obj/common.a $(BUILD)/obj/broker.a:
	$(RM) $@
	$(AR) qcs $@ $^

$(BUILD)/mcpoold: $(call objects,$(wildcard broker/*.c)) $(BUILD)/obj/broker.a $(BUILD)/obj/common.a
	$(LINK) $^ $(call libs,$(BROKER_PACKAGES)) -o $@

# One keeper runs per server and one shim per host. Static linking reduces their startup time and memory use.
$(BUILD)/mcpool-keeper: $(call objects,$(KEEPER_SOURCES)) $(BUILD)/obj/common.a
	$(LINK) $(STATIC) $^ -o $@

$(BUILD)/mcpool: $(CLI_OBJECTS) $(LIBRARY_OBJECTS) $(BUILD)/obj/common.a
	$(LINK) $(STATIC) $^ $(call libs,--static $(CLI_PACKAGES)) -o $@

clean:
	$(RM) -r $(BUILD)

include $(wildcard client/*.mk tests/*.mk tests/*/*.mk bench/*.mk)
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
