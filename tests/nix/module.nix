# Takes the flake's outputs, and fails unless the modules shape a host as they should.
flake:

let
  inherit (flake.nixosConfigurations.example) lib;
  inherit (flake.nixosConfigurations) appliance builder example;
  extended = host: module: (host.extendModules { modules = [ module ]; }).config;
  exampleWith = brood: extended example { services = { inherit brood; }; };

  unit = config: name: config.systemd.units.${name}.text;
  daemon = unit example.config "brood.service";
  net = unit example.config "brood-net.service";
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

  apiSocket =
    config:
    (lib.findSingle (it: it.description == "brood API socket on TCP") null null (
      lib.attrValues config.systemd.sockets
    )).socketConfig;
  local = extended appliance { services.brood.api.enable = true; };
  # On a private network, and with a firewall that filters what it forwards.
  routed = extended appliance {
    services.brood.api = {
      enable = true;
      address = "[::]";
      allowPlainHttp = true;
    };
    networking = {
      hostName = "One";
      domain = "example.com";
      firewall.filterForward = true;
    };
  };

  withDomain =
    brood:
    extended appliance {
      services.brood = lib.recursiveUpdate { e2b.domain = "sandboxes.example.com"; } brood;
    };
  e2b = withDomain {
    e2b.publicTraffic = false;
    api.tls = {
      certificateFile = "/var/lib/secrets/brood.crt";
      keyFile = "/var/lib/secrets/brood.key";
    };
  };
  complaints = config: map (it: it.message) (lib.filter (it: !it.assertion) config.assertions);

  pulling = extended appliance {
    services.brood = {
      kernels.mine = fullKernel.kernel;
      dockerConfigFile = "/var/lib/secrets/docker.json";
      settings.pull_timeout = "1m";
      registries = import ./lab-registries.nix lib // {
        "registry.test:5000" = {
          caFile = "/etc/registry.crt";
          forAllKeys = true;
        };
        "mirror.test".insecure = true;
      };
      templates.base = {
        pull = "registry.test:5000/app:1";
        kernel = "mine";
        startup = {
          command = [ "serve" ];
          timeout = "1h";
        };
      };
    };
  };
  proxied = extended example {
    networking.proxy = {
      default = "http://ann:a%40b@proxy.test:3128";
      noProxy = "near.test";
    };
  };
  noKernels = exampleWith { kernels = { }; };

  templatesOf = config: (toml config).templates;
  stock = templatesOf appliance.config;
  stockWith = brood: templatesOf (extended appliance { services = { inherit brood; }; });
  ordinaryHost = templatesOf (exampleWith {
    base.enable = true;
    codeInterpreter.enable = true;
  });
  ownImages = stockWith {
    templates = {
      base.packages = [ example.pkgs.coreutils ];
      code-interpreter-v1.pull = "registry.test:5000/cells:1";
    };
  };
  ownSettings = stockWith {
    templates = {
      base.memoryMiB = 2048;
      code-interpreter-v1.startup.timeout = "9m";
    };
  };
  # The names of the stock templates that get another image.
  imagesChangedBy =
    brood:
    lib.attrNames (lib.filterAttrs (name: it: it.image != stock.${name}.image) (stockWith brood));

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
    "the three sockets listen from boot" =
      lib.all (name: example.config.systemd.sockets.${name}.wantedBy == [ "sockets.target" ])
        [
          "brood"
          "brood-net"
          "brood-zygote"
        ];
    "the daemon finds mkfs.erofs and mkfs.ext4" =
      lib.hasInfix "erofs-utils" daemon && lib.hasInfix "e2fsprogs" daemon;
    "the daemon can wait for its first request" =
      (exampleWith { startAtBoot = false; }).systemd.services.brood.wantedBy == [ ];
    "disabled, it adds no unit" =
      !(exampleWith { enable = lib.mkForce false; }).systemd.services ? brood;

    "brood-net finds ip and nft" = lib.all (tool: lib.hasInfix tool net) [
      "-iproute2-"
      "-nftables-"
    ];
    "its rules are in the filtered source" =
      lib.pathExists "${example.config.services.brood.package.src}/nftables";
    "no manager takes brood0" =
      lib.elem "brood0" example.config.networking.dhcpcd.denyInterfaces
      && lib.elem "interface-name:brood0" example.config.networking.networkmanager.unmanaged
      && lib.hasInfix "Unmanaged=true" appliance.config.systemd.network.units."10-brood.network".text;
    "a filter on forwarding lets sandboxes out" =
      lib.hasInfix ''iifname "brood0" accept'' routed.networking.nftables.tables.nixos-fw.content;
    "a template's network keeps its booleans and lists" =
      (toml (exampleWith {
        templates.python.network.enable = false;
      })).templates.python.network == {
        enabled = false;
        allow = [
          "example.com"
          "*.example.com"
        ];
        deny = [ ];
        mbit_per_second = 100;
      };

    "TCP is off unless asked for" =
      !lib.any (lib.hasPrefix "brood-api-") (lib.attrNames appliance.config.systemd.sockets);
    "TCP is plain on the loopback, with no open port" =
      (apiSocket local).ListenStream == "127.0.0.1:7070"
      && !apiSocket local ? FileDescriptorName
      && local.networking.firewall.allowedTCPPorts == [ 22 ];
    "plain TCP can be allowed elsewhere" = lib.all (it: it.assertion) routed.assertions;
    "TLS takes its files as credentials" =
      (apiSocket example.config).FileDescriptorName == "tls"
      && lib.hasInfix "LoadCredential=${(toml example.config).tls_certificate}:/var/lib/secrets/brood.crt\n" daemon
      && lib.hasInfix "LoadCredential=${(toml example.config).tls_key}:/var/lib/secrets/brood.key\n" daemon;
    "the API's port can be opened" = example.config.networking.firewall.allowedTCPPorts == [ 7443 ];
    "a domain for E2B sets up TLS on port 443, and previews below it" =
      complaints e2b == [ ]
      && (apiSocket e2b).ListenStream == "[::]:443"
      && (apiSocket e2b).FileDescriptorName == "tls"
      && lib.elem 443 e2b.networking.firewall.allowedTCPPorts
      && (toml e2b).preview_url == "https://sandboxes.example.com"
      && !(toml e2b).e2b_public_traffic;
    "a domain for E2B needs TLS, and previews of its own" =
      lib.count (lib.hasPrefix "services.brood.e2b.domain ") (
        complaints (withDomain {
          previewUrl = "https://other.example.com";
        })
      ) == 2;
    "previews follow the listener" =
      map (config: (toml config).preview_url) [
        local
        routed
      ] == [
        "http://localhost:7070"
        "http://one.example.com:7070"
      ];

    "a switch restarts brood-net, and keeps its socket" =
      lib.hasInfix "X-StopIfChanged=false" net && !lib.hasInfix "X-RestartIfChanged=false" net;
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
    "a new network policy is a reload" =
      switchTo { templates.tiny.network.enable = false; } == "reload";
    "a new secret is a restart" = switchTo { templates.tiny.secretEnv.A = "/a"; } == "restart";
    "a changed listener is a restart" = switchTo { listeners.ci.mode = "0600"; } == "restart";
    "a new guest kernel is another GC root" =
      (toml (exampleWith fullKernel)).gc_root != (toml example.config).gc_root;
    "a new template is the same GC root" =
      (toml (exampleWith {
        templates.more.packages = [ ];
      })).gc_root == (toml example.config).gc_root;

    "the full kernel is there by name" =
      (toml example.config).kernels == {
        full = "${fullKernel.kernel}/vmlinux";
      };
    "named kernels can be replaced, or left out" =
      lib.attrNames (toml pulling).kernels == [ "mine" ] && (toml noKernels).kernels == { };
    "named kernels are in the GC root" = (toml noKernels).gc_root != (toml example.config).gc_root;
    "a change of named kernels is a reload" = switchTo { kernels = { }; } == "reload";

    "a pulled image can replace the packages of base" =
      (toml pulling).templates.base.image == "registry.test:5000/app:1"
      && lib.all (it: it.assertion) pulling.assertions;
    "a template has its kernel and its start-up" =
      (toml pulling).templates.base.kernel == "mine"
      &&
        (toml pulling).templates.base.startup == {
          command = [ "serve" ];
          ready = [ ];
          timeout = "1h";
        };
    "registries have the daemon's keys" =
      (toml pulling).registries == (lib.importTOML ../harness/lab/guest/config.toml).registries
      // {
        "registry.test:5000" = {
          ca_file = "/etc/registry.crt";
          for_all_keys = true;
        };
        "mirror.test".insecure = true;
      };
    "the daemon gets the host's proxy, with no specifier for systemd to expand" =
      lib.all (variable: lib.hasInfix variable (unit proxied "brood.service"))
        [
          "http_proxy=http://ann:a%%40b@proxy.test:3128"
          "https_proxy=http://ann:a%%40b@proxy.test:3128"
          "no_proxy=near.test"
        ];
    "a pull's timeout is a setting" = (toml pulling).pull_timeout == "1m";
    "the host's logins are a credential" =
      lib.hasInfix "LoadCredential=${(toml pulling).docker_config}:/var/lib/secrets/docker.json\n" (
        unit pulling "brood.service"
      );
    "the appliance has CA certificates where the daemon looks" =
      appliance.config.environment.etc."ssl/certs/ca-certificates.crt".enable;

    "any text survives as TOML" =
      (toml (exampleWith {
        templates.tiny.env.A = awkward;
      })).templates.tiny.env.A == awkward;
    "a finished archive is taken as it is, and a stream is run" =
      let
        contents = {
          name = "empty";
        };
        archiveOf = image: import ../../modules/brood/archive.nix example.pkgs "it" {
          inherit image;
          registry = null;
          packages = null;
        };
        finished = example.pkgs.dockerTools.buildLayeredImage contents;
        stream = example.pkgs.dockerTools.streamLayeredImage contents;
      in
      archiveOf finished == finished && archiveOf stream != stream;
    "a registry's image is fetched by digest, without its tag" =
      pulled.sourceURL == "docker://registry.test:5000/team/app@${digest}";

    "the appliance has warm pools" = stock.base.hot == 4 && stock.code-interpreter-v1.hot == 1;
    "base has 1 GiB" = stock.base.memory_mib == 1024;
    "the code interpreter starts before its snapshot, within the time of the appliance's check" =
      stock.code-interpreter-v1.vcpus == 2
      && stock.code-interpreter-v1.memory_mib == 1024
      && toString stock.code-interpreter-v1.startup.command == "python3 -m brood_interpreter serve"
      && toString stock.code-interpreter-v1.startup.ready == "python3 -m brood_interpreter ready"
      && toString stock.code-interpreter-v1.rehearse == "python3 -m brood_interpreter rehearse"
      && stock.code-interpreter-v1.startup.timeout == "5m"
      && appliance.config.services.brood.appliance.healthSeconds > 5 * 60;
    "an ordinary host has the stock templates only if it asks" =
      lib.attrNames (templatesOf example.config) == [
        "python"
        "tiny"
      ]
      && ordinaryHost.base == removeAttrs stock.base [ "hot" ]
      && ordinaryHost.code-interpreter-v1 == stock.code-interpreter-v1;
    "the flake has the image of base" =
      stock.base.image == "docker-archive:${flake.packages.x86_64-linux.base-image}";
    "a stock template with another image has none of our settings" =
      ownImages.base.image != stock.base.image
      && ownImages.base.hot == 4
      && !ownImages.base ? memory_mib
      && !ownImages.code-interpreter-v1 ? startup;
    "a stock template keeps the settings that are not changed" =
      ownSettings.base == stock.base // { memory_mib = 2048; }
      &&
        ownSettings.code-interpreter-v1.startup == stock.code-interpreter-v1.startup // { timeout = "9m"; };
    "the packages of base reach the code interpreter, and not the other way" =
      imagesChangedBy { base.extraPackages = [ example.pkgs.hello ]; } == lib.attrNames stock
      &&
        imagesChangedBy { codeInterpreter.extraPythonPackages = python: [ python.redis ]; }
        == [ "code-interpreter-v1" ];
    "without base, the appliance's check needs no template" =
      (extended appliance { services.brood.base.enable = false; }).services.brood.appliance.healthTemplate
      == null;
    "the appliance can be switched" =
      appliance.config.nix.enable && appliance.config.system.switch.enable;
    "the appliance boots from the usual controllers" =
      lib.subtractLists appliance.config.boot.initrd.availableKernelModules [
        "aacraid"
        "hv_storvsc"
        "mpi3mr"
        "vmw_pvscsi"
      ] == [ ];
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
    "the data is mounted by the release's name, so that a switch leaves it mounted" =
      appliance.config.fileSystems."/var/lib/brood".device == "/dev/disk/by-partlabel/brood-data";
    "a flake takes over from the settings only what it declares" =
      let
        declared = config: (builtins.fromJSON config.environment.etc."brood/appliance.json".text).declared;
      in
      declared appliance.config == [ ]
      && declared local == [ "api" ]
      && !local.systemd.sockets ? brood-https
      &&
        declared (extended builder { networking.timeServers = [ "ntp.test" ]; }) == [
          "hostname"
          "time_server"
        ];
    "an account with a password gets its login back" =
      !appliance.config.systemd.services."serial-getty@ttyS0".enable
      && !(extended appliance { users.users.root.hashedPasswordFile = "/root/hash"; }).systemd.services
        ? "serial-getty@ttyS0";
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
in
import ./expect.nix lib expectations
