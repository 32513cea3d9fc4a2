# Two hosts behind a gateway with Prometheus and Grafana, used from the gateway's machine.
{
  config,
  lib,
  hostPkgs,
  ...
}:

let
  key = "e2b_${lib.strings.replicate 40 "1"}";
  previewUrl = "https://brood.test";
  hosts = lib.genAttrs [ "one" "two" ] (address: { inherit address; });

  certificates = hostPkgs.runCommand "fleet-certificates" { nativeBuildInputs = [ hostPkgs.openssl ]; } ''
    mkdir $out && cd $out
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 36500 "$@"; }
    new -subj /CN=fleet -keyout ca.key -out ca.crt
    for name in one two gateway brood.test; do
      new -subj /CN=$name -keyout $name.key -out $name.crt -CA ca.crt -CAkey ca.key \
        -addext subjectAltName=DNS:$name -addext basicConstraints=CA:FALSE
    done
  '';
  identity = name: {
    caFile = "/etc/secrets/ca.crt";
    certificateFile = "/etc/secrets/${name}.crt";
    keyFile = "/etc/secrets/${name}.key";
  };

  host =
    { config, pkgs, ... }:
    {
      imports = [ ../machine.nix ];
      virtualisation.memorySize = lib.mkForce 2048;

      services.brood = {
        inherit previewUrl;
        fleet = identity config.networking.hostName // {
          enable = true;
          inherit hosts;
          openFirewall = true;
          monitoring = {
            enable = true;
            openFirewall = true;
          };
        };
        keys.ci.sha256 = builtins.hashString "sha256" key;
        settings.drain_timeout = "1s";
        templates.idle = {
          packages = [ pkgs.coreutils ];
          hot = 2;
        };
      };

      specialisation.next.configuration = ../next.nix;
    };
in
{
  defaults.environment.etc.secrets.source = certificates;

  nodes = {
    one = host;
    two = host;
    gateway =
      { pkgs, ... }:
      {
        imports = [
          ../../../modules/gateway
          ../../../modules/monitoring
        ];
        virtualisation.memorySize = 2048;
        networking.hosts."127.0.0.1" = [ "brood.test" ];
        environment.systemPackages = [
          (pkgs.writeShellScriptBin "brood" ''
            export BROOD_HOST=${previewUrl} BROOD_API_KEY=${key} BROOD_CA_FILE=/etc/secrets/ca.crt
            exec ${lib.getExe (import ../../../pkgs pkgs).brood} "$@"
          '')
        ];

        # It takes what Alertmanager sends.
        systemd.services.pager = {
          wantedBy = [ "multi-user.target" ];
          script = "${pkgs.socat}/bin/socat -u TCP-LISTEN:9000,bind=127.0.0.1,fork OPEN:/run/pages,creat,append";
        };

        # Debian's Alertmanager, which stands in, does not start without these. A webhook uses neither.
        systemd.tmpfiles.rules = lib.optionals config.emulated [
          "f /usr/share/prometheus/alertmanager/default.tmpl"
          "f /usr/share/prometheus/alertmanager/email.tmpl"
        ];

        services = {
          prometheus.rules = [
            (builtins.toJSON {
              groups = [
                {
                  name = "test";
                  interval = "5s";
                  rules = [
                    {
                      alert = "HostIsUp";
                      expr = ''up{job="brood", host="one"} == 1'';
                    }
                  ];
                }
              ];
            })
          ];
          brood-gateway = identity "gateway" // {
            enable = true;
            inherit hosts previewUrl;
            tls = { inherit (identity "brood.test") certificateFile keyFile; };
            metrics.enable = true;
          };
          brood-monitoring = {
            enable = true;
            inherit hosts;
            gateways.gateway.address = "127.0.0.1";
            receiver.webhook_configs = [ { url = "http://127.0.0.1:9000/"; } ];
          };
          grafana = {
            # Debian has no Grafana to stand in for it.
            enable = !config.emulated;
            settings = {
              security.secret_key = "test";
              "auth.anonymous".enabled = true;
            };
          };
        };
      };
  };

  steps = ''
    boot(one, two, gateway)
    user = Host(gateway.succeed)
    hosts = {"one": one, "two": two}

    def wait_for_service(name):
        series = f'proxy="creates",server="{name}"'
        hosts[name].wait_until_succeeds("brood host --json | jq -e '.state == \"ready\"'")
        gateway.wait_until_succeeds(f"""curl -f localhost:8404/metrics | grep -F 'server_status{{{series},state="UP"}} 1'""")

    def has_its_file(sandbox):
        return user.sh(f"brood exec {sandbox} -- cat /dev/shm/file") == "kept"

    for name in hosts:
        wait_for_service(name)
    kept = {name: user.sh(f"brood --on {name} create idle") for name in hosts}
    for sandbox in kept.values():
        user.sh(f"brood exec {sandbox} -- sh -c 'echo kept >/dev/shm/file'")

    with subtest("a template of packages has the shell that the E2B SDKs ask for"):
        assert user.sh("brood run idle -- /bin/bash -l -c 'echo $0'") == "/bin/bash"

    with subtest("creates spread, and a listing has them all"):
        made = [user.sh("brood create idle") for _ in range(24)]
        assert {it[:6] for it in made} == {it[:6] for it in kept.values()}
        assert set(user.sh("brood ls -q").split()) == {*made, *kept.values()}
        user.sh(f"brood rm {' '.join(made)}")

    with subtest("Prometheus has every target, and Grafana the dashboard"):
        gateway.wait_until_succeeds("curl -f localhost:9090/api/v1/query -d 'query=sum(up)' | grep -F '\"5\"]'")
        if not EMULATED:
            gateway.wait_until_succeeds("curl -f localhost:3000/api/search?type=dash-db | grep -i brood")

    with subtest("an alert reaches its receiver, through an Alertmanager that only this machine can reach"):
        gateway.wait_until_succeeds("grep HostIsUp /run/pages")
        assert user.sh("ss -Hlntup | grep alertman | awk '{ print $5 }'") == "127.0.0.1:9093"

    with subtest("a switch of a host and a reload of the gateway disturb nothing"), user.undisturbed("idle"):
        Host(one.succeed).switch("next")
        gateway.succeed("systemctl reload haproxy")

    with subtest("a restart of the gateway loses no sandbox"):
        gateway.succeed("systemctl restart haproxy")
        assert all(map(has_its_file, kept.values()))

    with subtest("a reboot of each host loses no sandbox, and the other serves meanwhile"):
        for name, machine in hosts.items():
            machine.shutdown()
            assert user.sh("brood run idle -- echo served") == "served"
            boot(machine)
            wait_for_service(name)
            gateway.wait_until_succeeds(f"brood exec {kept[name]} -- true </dev/null")
        assert all(map(has_its_file, kept.values()))

    with subtest("when a host dies, only its own sandboxes fail"):
        two.crash()
        eventually(
            lambda: "cannot reach the host two" in gateway.fail(f"brood exec {kept['two']} -- true 2>&1 </dev/null"),
            "the gateway names the dead host",
        )
        assert has_its_file(kept["one"])
        for _ in range(8):
            assert user.sh("brood run idle -- echo served") == "served"
  '';
}
