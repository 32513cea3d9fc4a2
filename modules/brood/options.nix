{ lib, pkgs, ... }:

let
  inherit (lib) mkOption types;
  ours = import ../../pkgs pkgs;

  package =
    name: description:
    mkOption {
      type = types.package;
      default = ours.${name};
      defaultText = lib.literalMD "this flake's `${name}`";
      inherit description;
    };

  # The daemon holds the defaults, so that they stand in one place.
  setting =
    type: description:
    mkOption {
      type = types.nullOr type;
      default = null;
      description = "${description} Null leaves the daemon's default.";
    };

  duration = types.strMatching "[1-9][0-9]*(ms|s|m|h)" // {
    description = "duration such as 500ms, 30s, 5m or 1h";
  };
in
{
  options.services.brood = {
    enable = lib.mkEnableOption "brood, which runs commands in fresh microVMs";

    package = package "brood" "The CLI, daemon, zygote and units.";
    agent = package "brood-agent" "The guests' PID 1, linked statically.";
    kernel = package "guest-kernel-minimal" "The guests' kernel: a package with an uncompressed `vmlinux`.";

    startAtBoot = mkOption {
      type = types.bool;
      default = true;
      description = "Whether to fill the pools at boot. Otherwise the first request starts the daemon.";
    };

    settings = {
      max_sandboxes = setting types.ints.positive "The most sandboxes at once.";
      blank_workers = setting types.ints.u8 "How many jailed workers wait for each size of VM.";
      spawn_budget = setting types.ints.positive "The most pool members that start at once on the host.";
      spawns_per_pool = setting types.ints.positive "The most members that start at once in one pool.";
      ready_timeout = setting duration "How long a worker or guest gets to become ready.";
      probe_interval = setting duration "How often each pool member is probed.";
      probe_timeout = setting duration "How long a member gets to answer its probe.";
    };
  };
}
