# For cases that boot the appliance's image, byte for byte and with no test backdoor. They can use what is in flashed.py.
{
  config,
  flake,
  hostPkgs,
  lib,
  ...
}:

let
  stock = flake.nixosConfigurations.appliance.extendModules {
    modules = lib.optional config.smallTemplates ./small.nix;
  };
  hosts = lib.mapAttrs (_: module: (stock.extendModules { modules = [ module ]; }).config) config.generations;
  systems = lib.mapAttrs (_: host: host.system.build.toplevel) hosts;

  facts = {
    inherit systems;
    stock = stock.config.system.build.toplevel;
    image = "${stock.config.system.build.applianceImage}/brood.img";
    installer = lib.optionalString config.withInstaller "${stock.config.system.build.applianceInstaller}";
    qemu = toString [
      "${config.qemu.package}/bin/qemu-system-x86_64 -m 6G -cpu max"
      (if config.emulated then "-machine q35,accel=tcg" else "-machine q35,accel=kvm -smp 2")
      "-drive if=pflash,format=raw,unit=0,readonly=on,file=${hostPkgs.OVMF.firmware}"
      # Firmware that cannot write its variables saves them on the first FAT file system that it finds.
      "-drive if=pflash,format=raw,unit=1,snapshot=on,file=${hostPkgs.OVMF.variables}"
      config.emulatorFlags
    ];
    kernelParams = config.emulatorKernelParams;
    path = lib.makeBinPath config.tools;
  };
in
{
  options = {
    smallTemplates = lib.mkOption {
      type = lib.types.bool;
      default = true;
      description = "Whether small.nix applies. Without it, the image is the very one that is shipped.";
    };
    withInstaller = lib.mkOption {
      type = lib.types.bool;
      default = false;
      description = "Whether to build that image's installer too.";
    };
    tools = lib.mkOption {
      type = lib.types.listOf lib.types.package;
      description = "What the test script has on its path.";
    };
    generations = lib.mkOption {
      type = lib.types.attrsOf lib.types.deferredModule;
      default = { };
      description = "Changes to the flashed system. The operator's machine has each result in its store.";
    };
  };

  config = {
    _module.args = { inherit hosts; };

    tools = [
      hostPkgs.dosfstools
      hostPkgs.mtools
      hostPkgs.openssh
    ];

    nodes.operator =
      { pkgs, ... }:
      {
        virtualisation.additionalPaths = lib.attrValues systems;
        environment.systemPackages = [ pkgs.nixos-rebuild-ng ];
        networking.useNetworkd = true;
        programs.ssh = {
          # The appliance's SSH port is forwarded to the builder, which this machine sees at 10.0.2.2.
          extraConfig = ''
            Host appliance
              HostName 10.0.2.2
              Port 2222
              StrictHostKeyChecking accept-new
          '';
          # Debian's ssh refuses to include a file from a test's store, which is not root's.
          systemd-ssh-proxy.enable = false;
        };
      };

    steps = lib.mkBefore ''
      FACTS = json.loads(${builtins.toJSON (builtins.toJSON facts)})
      ${builtins.readFile ./flashed.py}
    '';
  };
}
