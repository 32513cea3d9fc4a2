{
  lib,
  writeShellApplication,
  coreutils,
  cryptsetup,
  dosfstools,
  e2fsprogs,
  iproute2,
  kmod,
  mdadm,
  mtools,
  openssh,
  python3,
  smartmontools,
  util-linux,
  xfsprogs,
}:

let
  python = python3.withPackages (python: [
    python.cryptography
    python.pyyaml
  ]);
in
writeShellApplication {
  name = "brood-appliance";
  runtimeInputs = [
    coreutils
    cryptsetup
    dosfstools
    e2fsprogs
    iproute2
    kmod
    mdadm
    mtools
    openssh
    smartmontools
    util-linux
    xfsprogs
  ];
  text = ''
    # brood and systemd's tools must be those of the system that runs.
    PATH=$PATH:/run/current-system/sw/bin
    PYTHONPATH=${./brood-appliance} exec ${python.interpreter} -P -u -m brood_appliance "$@"
  '';

  meta = {
    description = "Looks after a brood appliance's settings, data disks and console, and installs it";
    platforms = lib.platforms.linux;
  };
}
