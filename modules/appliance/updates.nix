# Generations: how many are kept, and how a host leaves one that does not work.
{
  config,
  lib,
  pkgs,
  utils,
  ...
}:

let
  inherit (lib) mkDefault;
  inherit (config.services) brood;
  inherit (brood.appliance) generations healthSeconds healthTemplate;
  inherit (config.boot) loader;
  inherit (loader.systemd-boot) bootCounting;
  script = import ./script.nix pkgs;

  bootMenu = toString [
    (script ./boot-menu.sh [
      pkgs.gawk
      pkgs.gnugrep
      pkgs.gnused
    ])
    loader.efi.efiSysMountPoint
    "/nix/var/nix/profiles"
  ];

  bootedSystem = ''"$(${pkgs.coreutils}/bin/realpath /run/booted-system)"'';

  pulledTemplates = lib.filterAttrs (_: it: it.enable && it.pull != null) brood.templates;
  health = [
    (script ./health.sh [
      brood.package
      config.systemd.package
      pkgs.jq
    ])
    healthSeconds
    "/var/lib/brood"
    (lib.defaultTo "" healthTemplate)
  ]
  ++ lib.attrNames pulledTemplates;
in
{
  assertions = [
    {
      assertion = healthTemplate == null || brood.templates.${healthTemplate}.enable or false;
      message = "services.brood.appliance.healthTemplate is ${toString healthTemplate}, which is not in services.brood.templates.";
    }
  ];

  boot.loader = {
    # Long enough to pick a generation over a serial line.
    timeout = mkDefault 3;
    # The firmware finds the loader at the standard path, on whichever machine the disk is in.
    efi.canTouchEfiVariables = mkDefault false;
    systemd-boot = {
      enable = true;
      # Editing the kernel's command line gives root to anyone at the console.
      editor = mkDefault false;
      configurationLimit = generations;
      bootCounting = {
        enable = mkDefault true;
        # One mishap should not condemn a generation, and a server takes minutes over each try.
        tries = mkDefault 2;
      };
      extraInstallCommands = lib.mkIf bootCounting.enable ''
        ${bootMenu} installed "$1" "$(${pkgs.coreutils}/bin/realpath -m /run/current-system)" ${toString bootCounting.tries}
      '';
    };
  };

  nix = {
    # Systems are built elsewhere, from a flake.
    channel.enable = mkDefault false;
    # Only root has reason to put anything into the store.
    settings.allowed-users = mkDefault [ "root" ];
    gc = {
      automatic = mkDefault true;
      dates = mkDefault "daily";
      # So that a fleet does not collect all at once.
      randomizedDelaySec = mkDefault "1h";
    };
  };
  # Otherwise each generation carries the source of nixpkgs.
  nixpkgs.flake = {
    setFlakeRegistry = mkDefault false;
    setNixPath = mkDefault false;
  };

  systemd.services = {
    # By count, as the boot menu does. Deleting by age would leave it entries with no system behind them.
    nix-gc.serviceConfig.ExecStartPre = "${config.nix.package}/bin/nix-env --profile /nix/var/nix/profiles/system --delete-generations +${toString generations}";

    # systemd wants the target only while the boot entry is on trial, and blesses the entry once it is
    # reached.
    brood-health = {
      description = "Check that this generation runs sandboxes";
      requiredBy = [ "boot-complete.target" ];
      before = [ "boot-complete.target" ];
      wants = [ "network-online.target" ];
      after = [
        "brood.service"
        "network-online.target"
      ];
      onFailure = [ "brood-fall-back.service" ];
      unitConfig.WantsMountsFor = loader.efi.efiSysMountPoint;
      # It judges a boot, not a switch.
      restartIfChanged = false;
      serviceConfig = {
        Type = "oneshot";
        RemainAfterExit = true;
        # It keeps its own deadline.
        ExecStart = utils.escapeSystemdExecArgs health;
        ExecStopPost = pkgs.writeShellScript "brood-give-back-tries" ''
          if [[ -e /run/brood-health-postponed ]]; then
            ${bootMenu} postponed ${bootedSystem} ${toString bootCounting.tries}
          fi
        '';
      };
    };

    # systemd's own program goes by the entry's name, which a switch can change.
    systemd-bless-boot = {
      restartIfChanged = false;
      serviceConfig.ExecStart = [
        ""
        (pkgs.writeShellScript "brood-bless-boot" ''
          # After a switch, the check was not of the system that was booted.
          if [[ /run/current-system -ef /run/booted-system ]]; then
            ${bootMenu} passed ${bootedSystem}
          fi
        '')
      ];
    };

    brood-fall-back = {
      description = "Reboot out of a generation that failed its trial";
      unitConfig.RequiresMountsFor = loader.efi.efiSysMountPoint;
      serviceConfig = {
        Type = "oneshot";
        ExecCondition = toString [
          (script ./can-fall-back.sh [ pkgs.gnused ])
          "/sys/firmware/efi/efivars"
          loader.efi.efiSysMountPoint
          bootCounting.tries
        ];
        ExecStart = "${config.systemd.package}/bin/systemctl --no-block reboot";
      };
    };
  };
}
