# Takes the flake's outputs, and fails unless the modules shape a host as they should.
flake:

let
  inherit (flake.nixosConfigurations.example) lib;
  inherit (flake.nixosConfigurations) appliance builder example;
  extended = host: module: (host.extendModules { modules = [ module ]; }).config;
  exampleWith = brood: extended example { services = { inherit brood; }; };

  unit = config: name: config.systemd.units.${name}.text;
  daemon = unit example.config "brood.service";
  toml =
    config:
    fromTOML (builtins.unsafeDiscardStringContext config.environment.etc."brood/config.toml".text);

  # What switch-to-configuration does to the daemon, going by the same lines of its unit.
  switchTo =
    brood:
    let
      lines = lib.splitString "\n";
      next = lines (unit (exampleWith brood) "brood.service");
      changed = lib.subtractLists next (lines daemon) ++ lib.subtractLists (lines daemon) next;
    in
    if changed == [ ] then
      "nothing"
    else if lib.all (lib.hasPrefix "X-Reload-Triggers=") changed then
      "reload"
    else
      "restart";

  fullKernel.kernel = flake.packages.x86_64-linux.guest-kernel-full;
  awkward = "\"quoted\" \\ \${x} ü\t\n" + builtins.fromJSON ''"\u0001\u007f"'';
  digest = "sha256:${lib.strings.replicate 64 "a"}";
  pulled = import ../../modules/brood/archive.nix example.pkgs "pulled" {
    registry = {
      reference = "registry.test:5000/team/app:1.2@${digest}";
      hash = lib.fakeHash;
    };
  };

  expectations = {
    "both sockets listen from boot" =
      lib.all (name: example.config.systemd.sockets.${name}.wantedBy == [ "sockets.target" ])
        [
          "brood"
          "brood-zygote"
        ];
    "the daemon finds mkfs.erofs and mkfs.ext4" =
      lib.hasInfix "erofs-utils" daemon && lib.hasInfix "e2fsprogs" daemon;
    "the daemon can wait for its first request" =
      (exampleWith { startAtBoot = false; }).systemd.services.brood.wantedBy == [ ];
    "disabled, it adds no unit" =
      !(exampleWith { enable = lib.mkForce false; }).systemd.services ? brood;

    "a switch keeps the sockets" = lib.hasInfix "X-StopIfChanged=false" daemon;
    "a changed zygote restarts through the daemon" =
      lib.hasInfix "X-RestartIfChanged=false" (unit example.config "brood-zygote.service")
      &&
        unit (extended example { systemd.services.brood-zygote.serviceConfig.Nice = 1; }) "brood.service"
        != daemon;
    "a switch keeps the workers" = lib.hasInfix "X-RestartIfChanged=false" (
      unit example.config "brood-workers.service"
    );
    "a new pool size is a reload" = switchTo { templates.tiny.hot = 1; } == "reload";
    "a new guest kernel is a reload" = switchTo fullKernel == "reload";
    "a pool socket's new command is a reload" =
      switchTo { templates.python.socket.command = [ "-I" ]; } == "reload";
    "a new secret is a restart" = switchTo { templates.tiny.secretEnv.A = "/a"; } == "restart";
    "a changed listener is a restart" = switchTo { listeners.ci.mode = "0600"; } == "restart";
    "a new guest kernel is another GC root" =
      (toml (exampleWith fullKernel)).gc_root != (toml example.config).gc_root;
    "a new template is the same GC root" =
      (toml (exampleWith {
        templates.more.packages = [ ];
      })).gc_root == (toml example.config).gc_root;

    "any text survives as TOML" =
      (toml (exampleWith {
        templates.tiny.env.A = awkward;
      })).templates.tiny.env.A == awkward;
    "a registry's image is fetched by digest, without its tag" =
      pulled.sourceURL == "docker://registry.test:5000/team/app@${digest}";

    "the appliance has a warm pool" = (toml appliance.config).templates.base.hot == 4;
    "the appliance can be switched" =
      appliance.config.nix.enable && appliance.config.system.switch.enable;
    "the appliance has no password" = lib.all (
      user:
      lib.all (kind: user.${kind} == null) [
        "password"
        "hashedPassword"
        "hashedPasswordFile"
        "initialPassword"
        "initialHashedPassword"
      ]
    ) (lib.attrValues appliance.config.users.users);
    "the appliance opens only SSH" = appliance.config.networking.firewall.allowedTCPPorts == [ 22 ];
    "a firewall reload spares other tables" = !appliance.config.networking.nftables.flushRuleset;
    "SMT is off unless asked for" =
      lib.elem "nosmt" appliance.config.boot.kernelParams
      && !lib.elem "nosmt" builder.config.boot.kernelParams;
    "an image can replace the packages of base" =
      (toml (extended appliance { services.brood.templates.base.image = "/srv/base.tar"; }))
      .templates.base.image == "docker-archive:/srv/base.tar";
    "no host warns" = lib.all (host: host.config.warnings == [ ]) (
      lib.attrValues flake.nixosConfigurations
    );
  };
  failed = lib.attrNames (lib.filterAttrs (_: holds: !holds) expectations);
in
assert lib.assertMsg (failed == [ ]) "untrue: ${lib.concatStringsSep "; " failed}";
"${toString (lib.length (lib.attrNames expectations))} passed, 0 failed\n"
