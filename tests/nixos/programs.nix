# The images python, redis and podman, as OCI layouts. The lab makes its own with tests/fixtures/debian.sh.
{
  lib,
  busybox,
  dockerTools,
  podman,
  python3,
  redis,
  runCommand,
  skopeo,
}:

let
  image =
    name:
    {
      package,
      config,
      setup ? "",
    }:
    dockerTools.buildLayeredImage {
      inherit name config;
      contents = [
        busybox
        package
      ];
      fakeRootCommands = ''
        source ${../../pkgs/template-image.sh}
        mkdir -p run var/lib
        ${setup}
      '';
    };

  archives = lib.mapAttrs image {
    python = {
      package = python3.withPackages (python: [ python.redis ]);
      config = {
        Cmd = [ "python3" ];
        Env = [ "LANG=C.UTF-8" ];
      };
    };
    redis = {
      package = redis;
      setup = ''
        echo redis:x:999:999::/data:/bin/sh >>etc/passwd
        echo redis:x:999: >>etc/group
        mkdir data
        chown 999:999 data
      '';
      config = {
        Cmd = [
          "redis-server"
          "--protected-mode"
          "no"
        ];
        ExposedPorts."6379/tcp" = { };
        User = "redis";
        WorkingDir = "/data";
      };
    };
    podman = {
      package = podman;
      setup = "install -D -m 644 ${skopeo.policy}/default-policy.json etc/containers/policy.json";
      config.Cmd = [ "sh" ];
    };
  };
in
runCommand "brood-test-programs" { nativeBuildInputs = [ skopeo ]; } ''
  mkdir $out
  ${lib.concatMapAttrsStringSep "\n" (
    name: archive:
    "HOME=$TMPDIR skopeo --insecure-policy --tmpdir $TMPDIR copy docker-archive:${archive} oci:$out/${name}:latest"
  ) archives}
''
