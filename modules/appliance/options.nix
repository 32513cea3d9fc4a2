{ config, lib, ... }:

let
  inherit (lib) mkOption types;

  hasPassword =
    user:
    lib.any (name: !(lib.elem user.${name} [ null "!" "*" ])) [
      "hashedPassword"
      "hashedPasswordFile"
      "initialHashedPassword"
      "initialPassword"
      "password"
    ];
  canLogIn =
    config.users.mutableUsers
    || config.services.getty.autologinUser != null
    || lib.any hasPassword (lib.attrValues config.users.users);
in
{
  options.services.brood.appliance = {
    settings = mkOption {
      type = types.lines;
      default = "";
      example = "encrypt = yes";
      description = ''
        Lines of [settings](settings.md) that win over those of every other source. This is how an image of your
        own chooses its data disks. They are in the Nix store, so they must hold no secret.
      '';
    };

    statusOnConsole = mkOption {
      type = types.bool;
      default = !canLogIn;
      defaultText = lib.literalMD "`true`, unless an account can log in there";
      description = "Whether the screen and the first serial port show the host's status, in place of a login.";
    };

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
