# Gives a host what the lab has: `brood-with-base CMD…` runs CMD among the tests, with the template `base`.
# Unless the host declares one, that is a small one, which keeps the tests quick.
{ lib, pkgs, ... }:

let
  ours = import ../../pkgs pkgs;

  tests = lib.fileset.toSource {
    root = ../..;
    fileset = lib.fileset.unions [
      ../../README.md
      ../../pkgs/brood/openapi.json
      ../scenarios
      ./declared_base.py
    ];
  };

  # The scenarios tell two builds apart by size, and bytes at the end of a program are ignored.
  next = pkgs.runCommand "brood-test-next" { } ''
    install -D -t $out/bin ${ours.brood}/bin/brood-{daemon,net,zygote}
    echo next | tee -a $out/bin/*
    ln -s ${ours.guest-kernel-full}/vmlinux $out
  '';

  base = pkgs.callPackage ../../pkgs/template-image.nix {
    packages = [
      pkgs.bashInteractive
      pkgs.coreutils
      pkgs.curl
      pkgs.getent
      pkgs.gnugrep
      pkgs.perl
      pkgs.hostname
      (pkgs.python3.withPackages (python: [ python.pip ]))
      pkgs.util-linux
      # The file that a scenario deletes from the image.
      (pkgs.writeTextDir "etc/debian_version" "none\n")
    ];
  };
in
{
  environment.systemPackages = [
    pkgs.jq
    (pkgs.writeShellApplication {
      name = "brood-with-base";
      runtimeInputs = [
        pkgs.conntrack-tools
        pkgs.curl
        pkgs.distribution
        pkgs.dnsmasq
        pkgs.iproute2
        pkgs.jq
        pkgs.nftables
        pkgs.openssl
        pkgs.procps
        pkgs.strace
        (pkgs.python3.withPackages (python: [
          python.pytest
          python.websockets
        ]))
      ];
      runtimeEnv = {
        BROOD_TEST_BASE = "docker-archive:${base}";
        BROOD_TEST_FULL_KERNEL = "${ours.guest-kernel-full}/vmlinux";
        BROOD_TEST_IMAGES = "${pkgs.callPackage ./fixtures.nix { }}";
        BROOD_TEST_NEXT = "${next}";
        BROOD_TESTS = "${tests}/tests";
      };
      text = builtins.readFile ./with-base.sh;
    })
  ];

  services.brood = {
    # At 127.0.0.1:7070, as in the lab.
    api.enable = true;
    registries = import ../nix/lab-registries.nix lib;
    # A burst of nested guests shares two cores with whatever else the builder runs.
    settings = {
      ready_timeout = "2m";
      probe_timeout = "1m";
      # Its guests use little of their memory.
      memory_overcommit = 8;
    };
  };
}
