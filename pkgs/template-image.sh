# shellcheck shell=bash
# Runs under fakeroot, in the top layer of an image made of Nix packages.

mkdir -p bin etc home/user root tmp var/tmp
chmod 1777 tmp var/tmp
chmod 700 root
chown 1000:1000 home/user

# A package may have put links into the store here.
rm -f etc/passwd etc/group etc/shadow etc/nsswitch.conf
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
cat >etc/shadow <<END
root:*:1::::::
user:*:1::::::
nobody:*:1::::::
END
chmod 600 etc/shadow
echo 'hosts: files dns' >etc/nsswitch.conf

# The E2B SDKs run each command in /bin/bash, and /bin/sh is bash under another name.
[[ -L bin/bash || -e bin/bash ]] || ln -s sh bin/bash
