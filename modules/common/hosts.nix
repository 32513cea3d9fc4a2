# The fleet's list of hosts. Hosts, gateways and Prometheus take the same one, so one file can feed them all.
lib:

let
  inherit (lib) mkOption types;
  inherit (import ./options.nix lib) port;

  host =
    { name, ... }:
    {
      options = {
        inherit address;
        port = port defaultPort "The host's port for gateways and peers.";
        id = mkOption {
          type = types.strMatching "[0-9a-f]{6}" // {
            description = "6 lower-case hex digits";
          };
          default = lib.substring 0 6 (builtins.hashString "sha256" name);
          defaultText = lib.literalMD "the start of the SHA-256 of its name";
          description = ''
            What the ids of the host's sandboxes start with. Gateways lose the way to those that it has when this
            changes, so set it to the old one when you rename a host.
          '';
        };
      };
    };

  # Metrics have 7071, and a gateway has 7072.
  defaultPort = 7073;

  address = mkOption {
    type = types.strMatching "[A-Za-z0-9][A-Za-z0-9.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*" // {
      description = "host name or IP address, with no port or brackets";
    };
    example = "10.0.0.1";
    description = "Where the other machines reach this one.";
  };

  endpoint =
    address: port: "${if lib.hasInfix ":" address then "[${address}]" else address}:${toString port}";
in
{
  inherit address defaultPort endpoint;

  option =
    description:
    mkOption {
      type = types.attrsOf (types.submodule host);
      default = { };
      inherit description;
    };

  # As the daemon and haproxy.nix take it.
  resolve = lib.mapAttrs (
    _: it: {
      inherit (it) id;
      address = endpoint it.address it.port;
    }
  );

  # The assertions on the list at `option`, below services.SERVICE.
  check =
    service: option: hosts:
    let
      inherit (import ./checks.nix lib service)
        checkDistinct
        each
        matches
        require
        ;
      count = lib.length (lib.attrNames hosts);
    in
    [
      (require option (count >= 1 && count <= 4096) "has ${toString count} hosts: list 1 to 4096")
      (each hosts (
        name: _:
        require (option ++ [ name ]) (matches "[a-z]([a-z0-9-]{0,61}[a-z0-9])?" name)
          "has a bad name: use 1 to 63 of a-z, 0-9 and '-', starting with a letter and not ending with '-'"
      ))
      (checkDistinct option hosts (it: it.id) (
        id: names: "has the id ${id} for ${names}: set another id for the newer host"
      ))
      (checkDistinct option hosts (it: endpoint it.address it.port) (
        at: names: "has the address ${at} for ${names}"
      ))
    ];
}
