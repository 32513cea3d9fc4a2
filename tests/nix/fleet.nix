# Takes the flake's outputs, and fails unless the fleet's modules shape hosts and gateways as they should.
flake:

let
  inherit (flake.nixosConfigurations.example) lib;
  inherit (import ../../templates/fleet/fleet.nix) hosts;

  hostWith =
    brood:
    (flake.nixosConfigurations.appliance.extendModules {
      modules = [
        ../../templates/fleet/common.nix
        {
          networking.hostName = "brood-1";
          services = { inherit brood; };
        }
      ];
    }).config;
  gatewayWith =
    brood-gateway:
    (lib.nixosSystem {
      modules = [
        flake.nixosModules.gateway
        flake.nixosModules.monitoring
        ../../templates/fleet/gateway.nix
        { services = { inherit brood-gateway; }; }
      ];
    }).config;

  host = hostWith { };
  gateway = gatewayWith { };
  joining.hosts.brood-3.address = "2001:db8::3";
  grownHost = hostWith { fleet = joining; };
  grownGateway = gatewayWith joining;

  toml =
    config:
    fromTOML (builtins.unsafeDiscardStringContext config.environment.etc."brood/config.toml".text);
  unit = config: name: config.systemd.units.${name}.text;
  # Whether switch-to-configuration would only reload the unit.
  isReload =
    name: old: new:
    let
      rest = config: lib.filter (line: !lib.hasPrefix "X-Reload-Triggers=" line) (lib.splitString "\n" (unit config name));
    in
    unit old name != unit new name && rest old == rest new;
  saysOnly =
    config: starts:
    let
      said = map (it: it.message) (lib.filter (it: !it.assertion) config.assertions);
    in
    lib.length said == lib.length starts
    && lib.all (start: lib.any (lib.hasPrefix "services.${start}") said) starts;

  inventory = import ../../pkgs/brood-roll-out/brood_roll_out/inventory.nix;

  expectations = {
    "a host knows itself and its peers" =
      (toml host).fleet.name == "brood-1" && lib.attrNames (toml host).fleet.hosts == lib.attrNames hosts;
    "hosts and gateways agree on an address" =
      (toml grownHost).fleet.hosts.brood-3.address == "[2001:db8::3]:7073"
      && lib.hasInfix "server brood-3 [2001:db8::3]:7073 verifyhost brood-3" grownGateway.services.haproxy.config;
    "hosts and gateways agree on an id" =
      lib.hasInfix "agent-send ${(toml host).fleet.hosts.brood-2.id}" gateway.services.haproxy.config;
    "a host's key is a credential" =
      lib.hasInfix "LoadCredential=${(toml host).fleet.key}:/var/lib/secrets/fleet.key\n" (
        unit host "brood.service"
      );
    "a host opens only SSH and the fleet's port to all" =
      host.networking.firewall.allowedTCPPorts == [
        22
        7073
      ];
    "a declared key has its quotas" = (toml host).keys.ci.quotas == { sandboxes = 50; };
    "a new key is a reload" = isReload "brood.service" host (hostWith {
      keys.more.sha256 = lib.strings.replicate 64 "a";
    });
    "a new host is a reload of the others" = isReload "brood.service" host grownHost;
    "a new host is a reload of the gateway" = isReload "haproxy.service" gateway grownGateway;
    "a switch does not drain" = lib.hasInfix "X-RestartIfChanged=false" (unit host "brood-drain.service");
    "Prometheus has every machine" =
      lib.concatMap (
        job: lib.concatMap (it: it.targets) job.static_configs
      ) gateway.services.prometheus.scrapeConfigs == [
        "10.0.0.1:7071"
        "10.0.0.2:7071"
        "10.0.0.1:9100"
        "10.0.0.2:9100"
        "127.0.0.1:8404"
      ];
    "nothing warns" = host.warnings ++ gateway.warnings == [ ];

    "the roll-out finds a host" =
      (inventory host).address == "10.0.0.1" && lib.head (inventory host).templates == "base";
    "the roll-out finds a gateway" =
      removeAttrs (inventory gateway) [ "derivation" ] == {
        isHost = false;
        isGateway = true;
        address = "10.0.0.100";
        templates = [ ];
      }
      && lib.hasSuffix ".drv" (inventory gateway).derivation;

    "Grafana's key is a credential, so only root need be able to read it" =
      lib.hasInfix "LoadCredential=key:/var/lib/secrets/grafana.key\n" (unit gateway "grafana.service");

    "a host's mistakes are named" =
      saysOnly
        (hostWith {
          fleet = {
            name = "absent";
            port = 7071;
            keyFile = lib.mkForce (builtins.toFile "fleet.key" "");
            hosts = {
              Upper.address = "10.0.0.3";
              twin = {
                address = "10.0.0.1";
                inherit ((toml host).fleet.hosts.brood-2) id;
              };
            };
          };
          keys.copy = { inherit ((toml host).keys.ci) sha256; };
        })
        [
          ''brood.fleet.name is "absent"''
          "brood.fleet.port is 7071, as is metrics.port"
          "brood.fleet.keyFile is in the Nix store"
          "brood.fleet.hosts.Upper has a bad name"
          "brood.fleet.hosts has the id"
          "brood.fleet.hosts has the address 10.0.0.1:7073 for brood-1 and twin"
          "brood.keys has the same sha256 for ci and copy"
        ];
    "a gateway's mistakes are named" =
      saysOnly
        (gatewayWith {
          hosts = lib.mkForce { };
          tls.certificateFile = lib.mkForce null;
          statusPort = 443;
        })
        [
          "brood-gateway.hosts has 0 hosts"
          "brood-gateway would take keys in the clear"
          "brood-gateway.tls needs both"
          "brood-gateway has 443 for port and statusPort"
        ];
  };
in
import ./expect.nix lib expectations
