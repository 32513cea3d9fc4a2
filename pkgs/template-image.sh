# shellcheck shell=bash
# Runs under fakeroot, in the top layer of an image made of Nix packages.

mkdir -p etc home/user root tmp var/tmp
chmod 1777 tmp var/tmp
chmod 700 root
chown 1000:1000 home/user

# A package may have put links into the store here.
rm -f etc/passwd etc/group etc/nsswitch.conf
cat >etc/passwd <<END
root:x:0:0::/root:/bin/sh
user:x:1000:1000::/home/user:/bin/sh
nobody:x:65534:65534::/var/empty:/bin/sh
END
cat >etc/group <<END
root:x:0:
user:x:1000:
nogroup:x:65534:
END
echo 'hosts: files dns' >etc/nsswitch.conf
