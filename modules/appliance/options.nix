{ config, lib, ... }:

let
  inherit (lib) mkOption types;
in
{
  options.services.brood.appliance = {
    smt = mkOption {
      type = types.bool;
      default = false;
      description = ''
        Whether to use simultaneous multithreading, from the next boot. It gives more throughput, but
        threads of one core share caches and buffers, through which one sandbox can spy on another.
      '';
    };

    generations = mkOption {
      type = types.ints.between 2 12;
      default = 8;
      description = ''
        How many generations stay in the boot menu and the store, besides the one to fall back to. The boot
        partition has room for no more.
      '';
    };

    healthTemplate = mkOption {
      type = types.nullOr types.str;
      default = if config.services.brood.templates.base.enable or false then "base" else null;
      defaultText = lib.literalMD "`\"base\"`, unless that is disabled";
      description = ''
        A declared template that must run `/bin/sh` before a new generation counts as good. With null,
        the check is that `brood doctor` boots a guest and that the daemon answers.
      '';
    };

    healthSeconds = mkOption {
      type = types.ints.between 10 86400;
      default = 600;
      description = ''
        How long a new generation has to pass its check, on each try. Its templates are built within that time.
      '';
    };
  };
}
