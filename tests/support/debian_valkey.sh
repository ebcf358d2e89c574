#!/bin/sh
# Unpacks Debian's Valkey 8 into the folder $1, for machines whose conda-forge has none. It installs nothing.
# Debian 12 has it in its backports, and Debian 13 in its main archive.
set -eu

mkdir -p "$1/bin" "$1/apt/lists/partial"
cd "$1/apt"
. /etc/os-release
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' |
    sed -n "s/ $VERSION_CODENAME\$//p" | head -n 1)
for suite in "$VERSION_CODENAME" "$VERSION_CODENAME-backports"; do
    echo "deb $mirror $suite main"
done >sources.list

apt() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update
apt download valkey-server valkey-tools libatomic1 libjemalloc2 liblzf1
for package in *.deb; do
    dpkg-deb --extract "$package" ..
done
cd ..
rm -r apt

libraries=$(dirname "$PWD"/usr/lib/*/liblzf.so.1)
LD_LIBRARY_PATH=$libraries usr/bin/valkey-server --version | grep ' v=8\.'
printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$PWD/usr/bin/valkey-server" >bin/valkey-server
chmod +x bin/valkey-server
