# Takes the flake's outputs, and fails unless each bad configuration is refused, with the right message.
flake:

let
  inherit (flake.nixosConfigurations.example) lib;
  hostWith =
    module: (flake.nixosConfigurations.appliance.extendModules { modules = [ module ]; }).config;
  broodWith = brood: hostWith { services = { inherit brood; }; };
  evaluates = value: (builtins.tryEval (builtins.deepSeq value true)).success;
  messages = config: map (it: it.message) (lib.filter (it: !it.assertion) config.assertions);

  template = name: options: {
    templates.${name} = {
      packages = [ ];
    }
    // options;
  };
  longPath = "/${lib.strings.replicate 107 "x"}";

  # By how the message goes on after "services.brood.".
  asserted = {
    "templates.Upper has a bad name" = template "Upper" { };
    "templates.none needs exactly one of image, packages, registry and pull, but has none" = {
      templates.none = { };
    };
    "templates.both needs exactly one of image, packages, registry and pull, but has image and packages" =
      template "both"
        { image = "/srv/image.tar"; };
    "templates.twice needs exactly one of image, packages, registry and pull, but has packages and pull" =
      template "twice"
        { pull = "registry.test/app"; };
    "templates.i.kernel is absent, which is not in services.brood.kernels" = template "i" {
      kernel = "absent";
    };
    "templates.j.startup needs command, ready or both" = template "j" { startup = { }; };
    "templates.many.rehearse has 9 commands: the most is 8" = template "many" {
      rehearse = builtins.genList (_: [ "true" ]) 9;
    };
    "templates.k.startup.timeout is 61m: the most is 1h" = template "k" {
      startup = {
        ready = [ "true" ];
        timeout = "61m";
      };
    };
    "kernels.Upper has a bad name" = {
      kernels.Upper = flake.packages.x86_64-linux.guest-kernel-full;
    };
    "registries.\"a.test\" has mirrorsOnly, but no mirrors" = {
      registries."a.test".mirrorsOnly = true;
    };
    "registries.\"b.test\".mirrors has https://mirror.test: give HOST[:PORT][/PREFIX]" = {
      registries."b.test".mirrors = [
        "[::1]:5000/hub"
        "https://mirror.test"
      ];
    };
    "registries.\"https://c.test\" has a bad name" = {
      registries."https://c.test" = { };
    };
    "dockerConfigFile is in the Nix store" = {
      dockerConfigFile = builtins.toFile "config.json" "";
    };
    "templates.huge has 1025 hot and parked members" = template "huge" {
      hot = 1000;
      parked = 25;
    };
    "templates.shrunk.maxHot is below hot" = template "shrunk" {
      hot = 2;
      maxHot = 1;
    };
    "templates.named.socket listens on localhost:80: give a path" = template "named" {
      socket = {
        listen = "localhost:80";
        command = [ "cat" ];
      };
    };
    "templates.greedy.socket has the path /run/brood/zygote.sock, which brood itself uses" =
      template "greedy"
        {
          socket = {
            listen = "/run/brood/zygote.sock";
            command = [ "cat" ];
          };
        };
    "templates.tagged.registry has the reference docker.io/python:3: pin it by digest" = {
      templates.tagged.registry = {
        reference = "docker.io/python:3";
        hash = lib.fakeHash;
      };
    };
    "templates.a.env.\"A=B\" has a bad name" = template "a" { env."A=B" = ""; };
    "templates.b.secretEnv.\"1A\" has a bad name" = template "b" { secretEnv."1A" = "/a"; };
    "templates.c.secretEnv.A must be the absolute path of a file" = template "c" {
      secretEnv.A = "hunter2";
    };
    "templates.f.secretEnv.A has a space or a backslash" = template "f" { secretEnv.A = "/a b"; };
    "templates.d.secretEnv.A is in the Nix store" = template "d" {
      secretEnv.A = builtins.toFile "a" "";
    };
    "templates.e.secretEnv.A is also in env" = template "e" {
      env.A = "";
      secretEnv.A = "/a";
    };
    "templates.g.network.allow has https://example.com: give an IPv4 address" = template "g" {
      network.allow = [
        "example.com"
        "https://example.com"
      ];
    };
    "templates.h.network.deny has 2001:db8::/32: give an IPv4 address" = template "h" {
      network.deny = [
        "203.0.113.0/24"
        "2001:db8::/32"
      ];
    };
    "api.address is localhost: give an IPv4 address" = {
      api = {
        enable = true;
        address = "localhost";
      };
    };
    "api would take keys in the clear on localhost" = {
      api.openFirewall = true;
    };
    "api.port is 7071, as is metrics.port" = {
      api.port = 7071;
    };
    "api.tls needs both certificateFile and keyFile" = {
      api.tls.certificateFile = null;
    };
    "api.tls.keyFile is in the Nix store" = {
      api.tls.keyFile = builtins.toFile "key" "";
    };
    "listeners.net has the path /run/brood/net.sock, which brood itself uses" = {
      listeners.net.path = "/run/brood/net.sock";
    };
    "listeners.Upper has a bad name" = {
      listeners.Upper.path = "/run/upper.sock";
    };
    "listeners.relative has the path a.sock: it must be absolute" = {
      listeners.relative.path = "a.sock";
    };
    "listeners.long has the path ${longPath}: it must be" = {
      listeners.long.path = longPath;
    };
    "listeners.taken has the path /run/brood/api.sock, which brood itself uses" = {
      listeners.taken.path = "/run/brood/api.sock";
    };
    "listeners.one shares the path /run/same.sock with two" = {
      listeners.one.path = "/run/same.sock";
    };
    "listeners.two shares the path /run/same.sock with one" = {
      listeners.two.path = "/run/same.sock";
    };
    "listeners.lonely has the group absent, which is not in users.groups" = {
      listeners.lonely = {
        path = "/run/lonely.sock";
        group = "absent";
      };
    };
    "settings.ready_timeout is 25h: the most is 24h" = {
      settings.ready_timeout = "25h";
    };
    "appliance.healthTemplate is absent, which is not in" = {
      appliance.healthTemplate = "absent";
    };
  };
  # One host makes them all, since a host takes seconds to evaluate.
  said = messages (broodWith (lib.mkMerge (lib.attrValues asserted)));
  starts = start: lib.hasPrefix "services.brood.${start}";

  mistyped = {
    "settings.ready_timeout" = "soon";
    "settings.max_sandboxes" = 0;
    "templates.base.vcpus" = 33;
    "templates.base.memoryMiB" = 63;
    "templates.base.hot" = -1;
    # A Nix path would be copied into the store.
    "templates.base.secretEnv.A" = ./mistakes.nix;
    "api.tls.keyFile" = ./mistakes.nix;
    "dockerConfigFile" = ./mistakes.nix;
    "templates.base.network.connections" = 4097;
    "previewUrl" = "https://192.0.2.1";
    "listeners.a.mode" = "rw";
    "appliance.generations" = 1;
  };
  isAccepted =
    option: value:
    let
      path = lib.splitString "." option;
    in
    evaluates (lib.getAttrFromPath path (broodWith (lib.setAttrByPath path value)).services.brood);

  problems =
    map (start: "not said: ${start}") (
      lib.filter (start: !lib.any (starts start) said) (lib.attrNames asserted)
    )
    ++ map (message: "also said: ${message}") (
      lib.filter (message: !lib.any (start: starts start message) (lib.attrNames asserted)) said
    )
    ++ lib.optional (lib.any (lib.hasInfix "hunter2") said) "a message shows a secret"
    ++ map (option: "accepted: ${option}") (lib.attrNames (lib.filterAttrs isAccepted mistyped))
    ++ lib.optional (
      !lib.elem "services.brood runs on x86_64-linux, not on aarch64-linux." (
        messages (hostWith {
          nixpkgs.hostPlatform = "aarch64-linux";
        })
      )
    ) "accepted: aarch64-linux";
in
assert lib.assertMsg (problems == [ ]) (lib.concatLines problems);
"${toString (lib.length (lib.attrNames (asserted // mistyped)) + 1)} passed, 0 failed\n"
