#!/usr/bin/env bash
# fetch-debian.sh OUT SUITE PATTERN: unpacks into OUT the package whose name matches PATTERN, or of several
# the last in version order. Runs in the tools root.
set -euo pipefail
cd /tmp
mirror=$(awk '$1 == "deb" { print $(NF - 2); exit }' /etc/apt/sources.list)
echo "deb $mirror $2 main" >sources.list
options=(-o Dir::Etc::SourceList=/tmp/sources.list -o Acquire::Languages=none)

apt-get "${options[@]}" update --error-on=any
package=$(apt-cache "${options[@]}" pkgnames | grep -E "$3" | sort --version-sort | tail -n 1)
apt-get "${options[@]}" download "$package"
dpkg-deb --extract ./*.deb "$1"
