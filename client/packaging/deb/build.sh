#!/bin/sh
# Packs the files that `make deb` has installed in DIRECTORY/debian/mcpool into a .deb next to DIRECTORY.
# Usage, from the root of the source tree: build.sh DIRECTORY VERSION SOVERSION MIN_LIBCURL
set -eu
umask 022

version=$2
soversion=$3
min_libcurl=$4
sources=$PWD
maintainer="${DEBFULLNAME:-mcpool maintainers} <${DEBEMAIL:-mcpool@example.org}>"
architecture=$(dpkg --print-architecture)
root=debian/mcpool
cd "$1"

add_documents() {
        doc=$root/usr/share/doc/mcpool
        install -m 644 "$sources/LICENSE" $doc/copyright
        install -m 644 "$sources/README.md" $doc
        install -D -m 644 -t $doc/docs "$sources"/docs/*.md
        gzip -9n <"$sources/CHANGELOG.md" >$doc/changelog.gz

        find $root/usr/share/man -type f -exec gzip -9n {} +
        find $root/usr/share/man -type l | while read -r link; do
                ln -s "$(readlink "$link").gz" "$link.gz"
                rm "$link"
        done
}

strip_binaries() {
        strip --strip-unneeded --remove-section=.comment $root/usr/bin/* $root/usr/lib/*/libmcpool.so."$version"
        strip --strip-debug --enable-deterministic-archives $root/usr/lib/*/libmcpool.a
}

# dpkg-shlibdeps requires the debian/control file of a source package.
list_shared_dependencies() {
        # Options of libcurl are not symbols, so only Build-Depends tells dpkg-shlibdeps their minimum version.
        printf 'Source: mcpool\nBuild-Depends: libcurl4-openssl-dev (>= %s)\n' "$min_libcurl" >debian/control
        dpkg-shlibdeps -O $root/usr/bin/mcpoold $root/usr/lib/*/libmcpool.so."$version" >debian/substvars
        sed -n 's/^shlibs:Depends=//p' debian/substvars
}

# Lists the source packages of the libraries that are linked statically into mcpool and mcpool-keeper.
list_static_dependencies() {
        # shellcheck disable=SC2016 # dpkg-query expands these
        dpkg-query -W -f '${source:Package} (= ${source:Version})\n' \
                libc6-dev libmsgpack-dev libncurses-dev | sort -u | paste -sd , | sed 's/,/, /g'
}

add_control_files() {
        mkdir $root/DEBIAN
        depends=$(list_shared_dependencies)
        sed -e "s#@VERSION@#$version#" -e "s#@ARCHITECTURE@#$architecture#" -e "s#@MAINTAINER@#$maintainer#" \
                -e "s#@SIZE@#$(du -sk $root/usr | cut -f 1)#" -e "s#@DEPENDS@#$depends#" \
                -e "s#@BUILT_USING@#$(list_static_dependencies)#" \
                "$sources/client/packaging/deb/control.in" >$root/DEBIAN/control
        echo "libmcpool $soversion mcpool (>= $version)" >$root/DEBIAN/shlibs
        echo 'activate-noawait ldconfig' >$root/DEBIAN/triggers
        (cd $root && find usr -type f | sort | xargs md5sum) >$root/DEBIAN/md5sums
}

add_documents
strip_binaries
add_control_files
dpkg-deb --root-owner-group --build $root "../mcpool_${version}_$architecture.deb"
