# `make install`, `make uninstall` and `make deb`. They accept PREFIX, DESTDIR and the directories below.

PREFIX ?= /usr/local
# Not every shell expands the tilde in PREFIX=~/.local.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man
UNITDIR ?= $(DATADIR)/systemd/user
TMPFILESDIR ?= $(PREFIX)/lib/tmpfiles.d
ZSHDIR ?= $(DATADIR)/zsh/site-functions

PACKAGING := client/packaging
SONAME_LINK := libmcpool.so.$(SOVERSION)
SHARED_FILE := libmcpool.so.$(VERSION)

# The dynamic loader does not search a non-standard prefix, so for one the pkg-config file adds an rpath.
comma := ,
RUNPATH = $(if $(filter /usr /usr/local,$(PREFIX)),,-Wl$(comma)-rpath$(comma)$${libdir} )

# pkg-config splits its values as a shell does, so a space in a path needs a backslash.
space := $() $()
escape_for_sed = $(subst |,\|,$(subst &,\&,$(1)))
escape_for_pkg_config = $(subst $(space),\\$(space),$(call escape_for_sed,$(1)))
EXPAND_TEMPLATE = sed -e 's|@VERSION@|$(VERSION)|g' -e 's|@MSGPACK_LIBS@|$(call libs,$(MSGPACK))|g' \
	-e 's|^Libs: |&$(RUNPATH)|' \
	-e 's|@BINDIR@|$(call escape_for_sed,$(BINDIR))|g' -e 's|@PREFIX@|$(call escape_for_pkg_config,$(PREFIX))|g' \
	-e 's|@LIBDIR@|$(call escape_for_pkg_config,$(LIBDIR))|g' -e 's|@INCLUDEDIR@|$(call escape_for_pkg_config,$(INCLUDEDIR))|g'

# Calls $(1) with the type, source and destination of each file, for both `install` and `uninstall`.
define for_each_installed_file
$(call $(1),program,$(BUILD)/mcpool,$(BINDIR)/mcpool)
$(call $(1),program,$(BUILD)/mcpoold,$(BINDIR)/mcpoold)
$(call $(1),program,$(BUILD)/mcpool-keeper,$(BINDIR)/mcpool-keeper)
$(call $(1),data,$(BUILD)/$(SHARED_FILE),$(LIBDIR)/$(SHARED_FILE))
$(call $(1),link,$(SHARED_FILE),$(LIBDIR)/$(SONAME_LINK))
$(call $(1),link,$(SONAME_LINK),$(LIBDIR)/libmcpool.so)
$(call $(1),data,$(BUILD)/libmcpool.a,$(LIBDIR)/libmcpool.a)
$(call $(1),data,client/include/mcpool.h,$(INCLUDEDIR)/mcpool.h)
$(call $(1),template,client/mcpool.pc.in,$(LIBDIR)/pkgconfig/mcpool.pc)
$(call $(1),template,$(PACKAGING)/systemd/mcpool.service.in,$(UNITDIR)/mcpool.service)
$(call $(1),data,$(PACKAGING)/systemd/mcpool.socket,$(UNITDIR)/mcpool.socket)
$(call $(1),data,$(PACKAGING)/systemd/tmpfiles.conf,$(TMPFILESDIR)/mcpool.conf)
$(call $(1),template,docs/man/mcpool.1,$(MANDIR)/man1/mcpool.1)
$(call $(1),template,docs/man/mcpoold.1,$(MANDIR)/man1/mcpoold.1)
$(call $(1),link,mcpoold.1,$(MANDIR)/man1/mcpool-keeper.1)
$(call $(1),template,docs/man/libmcpool.3,$(MANDIR)/man3/libmcpool.3)
$(call $(1),data,$(PACKAGING)/completion/mcpool.bash,$(DATADIR)/bash-completion/completions/mcpool)
$(call $(1),link,mcpool,$(DATADIR)/bash-completion/completions/mcpoold)
$(call $(1),data,$(PACKAGING)/completion/mcpool.zsh,$(ZSHDIR)/_mcpool)
$(call $(1),data,$(PACKAGING)/completion/mcpool.fish,$(DATADIR)/fish/vendor_completions.d/mcpool.fish)
$(call $(1),data,$(PACKAGING)/completion/mcpoold.fish,$(DATADIR)/fish/vendor_completions.d/mcpoold.fish)
$(call $(1),data,client/examples/call_tool.c,$(DATADIR)/doc/mcpool/examples/call_tool.c)
endef

install_program = install -D -m 755 $(1) $(2)
install_data = install -D -m 644 $(1) $(2)
install_link = ln -sf $(1) $(2)
install_template = $(EXPAND_TEMPLATE) $(1) | install -D -m 644 /dev/stdin $(2)
install_file = @echo 'install $(DESTDIR)$(3)'; $(call install_$(1),$(2),'$(DESTDIR)$(3)')
remove_file = $(RM) '$(DESTDIR)$(3)'

check_prefix = $(if $(filter /%,$(firstword $(PREFIX))),,$(error PREFIX must be an absolute path, not "$(PREFIX)"))
update_loader_cache = $(if $(DESTDIR)$(RUNPATH),,if [ "$$(id -u)" = 0 ]; then /sbin/ldconfig; fi)

.PHONY: install uninstall deb
install: all
	$(check_prefix)
	$(call for_each_installed_file,install_file)
	@$(update_loader_cache)

uninstall:
	$(check_prefix)
	$(call for_each_installed_file,remove_file)
	$(RM) -r '$(DESTDIR)$(DATADIR)/doc/mcpool'
	@$(update_loader_cache)

deb: all
	$(RM) -r $(BUILD)/deb
	$(MAKE) -s install DESTDIR='$(abspath $(BUILD))/deb/debian/mcpool' PREFIX=/usr \
		LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH) UNITDIR=/usr/lib/systemd/user \
		ZSHDIR=/usr/share/zsh/vendor-completions >/dev/null
	$(PACKAGING)/deb/build.sh $(BUILD)/deb $(VERSION) $(SOVERSION) $(MIN_LIBCURL)
