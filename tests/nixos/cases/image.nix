# The stock image, byte for byte and with no test backdoor: flashed, reached over SSH, then switched,
# rolled back and rebooted with nixos-rebuild from an operator's machine.
{
  config,
  flake,
  hostPkgs,
  lib,
  ...
}:

let
  stock = flake.nixosConfigurations.appliance;
  systems =
    lib.mapAttrs
      (_: module: (stock.extendModules { modules = [ module ]; }).config.system.build.toplevel)
      {
        next = ../next.nix;
        # Its health check needs /bin/sh in an image that has none.
        unhealthy =
          { pkgs, ... }:
          {
            services.brood = {
              appliance.healthTemplate = "hollow";
              templates.hollow.image = pkgs.dockerTools.buildLayeredImage {
                name = "hollow";
                contents = [ pkgs.hello ];
              };
            };
          };
        suite = {
          imports = [ ../suite.nix ];
          services.brood.templates.base.enable = false;
        };
      };

  # Each appliance's SSH port is forwarded to the builder, which the operator sees at 10.0.2.2.
  ports = {
    nvme = 2201;
    sata = 2202;
  };
in
{
  nodes.operator =
    { pkgs, ... }:
    {
      virtualisation.additionalPaths = lib.attrValues systems;
      environment.systemPackages = [ pkgs.nixos-rebuild-ng ];
      programs.ssh.extraConfig = lib.concatMapAttrsStringSep "" (name: port: ''
        Host ${name}
          HostName 10.0.2.2
          Port ${toString port}
          BatchMode yes
          ConnectTimeout 10
          ServerAliveInterval 10
          StrictHostKeyChecking accept-new
      '') ports;
    };

  globalTimeout = 2 * 60 * 60;

  steps = ''
    import base64
    import subprocess
    from pathlib import Path

    SYSTEMS = ${builtins.toJSON systems}
    STOCK = "${stock.config.system.build.toplevel}"
    PORTS = ${builtins.toJSON ports}
    GIB = 1 << 30

    def flash(name):
        disk = Path(f"{name}.img").absolute()
        image = "${stock.config.system.build.applianceImage}/brood.img"
        subprocess.run(["cp", "--sparse=always", "--no-preserve=mode", image, disk], check=True)
        with disk.open("r+b") as file:
            file.truncate(100 * GIB)
        return disk

    @contextmanager
    def powered(name, disk, options):
        vm = create_machine(
            "${config.qemu.package}/bin/qemu-system-x86_64 -machine q35,accel=kvm -cpu max -smp 2 -m 6G"
            " -drive if=pflash,format=raw,unit=0,readonly=on,file=${hostPkgs.OVMF.firmware}"
            " -drive if=pflash,format=raw,unit=1,readonly=on,file=${hostPkgs.OVMF.variables}"
            f" -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{PORTS[name]}-:22"
            f" -device virtio-net-pci,netdev=net -drive if=none,id=disk,format=raw,file={disk} {options}",
            name=name,
        )
        vm.start(allow_reboot=True)
        try:
            wait_until(name, "systemctl is-active systemd-bless-boot.service")
            yield Host(lambda command: operator.succeed(ssh(name, command)))
        finally:
            vm.crash()
            disk.unlink()

    def ssh(name, command):
        return f"ssh -n root@{name} {shlex.quote(command)}"

    def wait_until(name, command):
        operator.wait_until_succeeds(ssh(name, command))

    def rebuild(arguments):
        operator.succeed(f"nixos-rebuild {arguments} --no-reexec --target-host root@nvme </dev/null >&2")

    def reboot(host):
        """Returns once a later boot has passed its health check."""
        boot = host.sh("cat /proc/sys/kernel/random/boot_id")
        host.sh("systemd-run --on-active=1 systemctl reboot")
        # No entry is on trial after a fall back, so the check has to be asked for.
        wait_until("nvme", f"! grep {boot} /proc/sys/kernel/random/boot_id && systemctl start brood-health.service")

    def identity(host):
        files = "/etc/machine-id /proc/sys/kernel/hostname /etc/ssh/ssh_host_ed25519_key.pub"
        return set(host.sh(f"cat {files}").splitlines())

    def system(host):
        return host.sh("realpath /run/current-system")

    operator.wait_for_unit("multi-user.target")
    key = operator.succeed("ssh-keygen -q -t ed25519 -N ''' -f /root/.ssh/id_ed25519 && cat /root/.ssh/id_ed25519.pub")

    with subtest("on SATA, with its key in a credential"):
        credential = f"io.systemd.credential.binary:ssh.authorized_keys.root={base64.b64encode(key.encode()).decode()}"
        with powered("sata", flash("sata"), f"-device ide-hd,drive=disk -smbios type=11,value={credential}") as other:
            assert other.sh("brood run base -- python3 -c 'print(6*7)'") == "42"
            others_identity = identity(other)

    disk = flash("nvme")
    Path("authorized_keys").write_text(key)
    subprocess.run(["${hostPkgs.mtools}/bin/mcopy", "-i", f"{disk}@@8M", "authorized_keys", "::"], check=True)

    with powered("nvme", disk, "-device nvme,drive=disk,serial=brood") as host:
        with subtest("on NVMe, with its key on the boot partition, it has an identity of its own"):
            own_identity = identity(host)
            assert len(own_identity - others_identity) == 3, own_identity
            assert host.sh("hostname").startswith("brood-")
            assert host.sh("getent shadow root").split(":")[1] == "!"

        with subtest("it has grown into its disk"):
            root, data = map(int, host.sh("df -B1 --output=size / /var/lib/brood").split()[1:])
            assert root > 18 * GIB and data > 75 * GIB, (root, data)
            host.sh("cd /var/lib/brood && echo x >a && cp --reflink=always a b && rm a b")

        with subtest("it has a warm pool with no network, and nothing has failed"):
            host.full_pool("base", hot=4)
            host.sh("brood doctor >&2")
            host.sh("systemctl is-system-running --wait")
            assert "node_systemd_unit_state" in host.sh("curl -fsS http://localhost:9100/metrics")

        with subtest("a switch and a rollback disturb nothing"):
            for arguments, expected in (
                (f"--store-path {SYSTEMS['next']}", SYSTEMS["next"]),
                ("--rollback", STOCK),
                (f"--store-path {SYSTEMS['next']}", SYSTEMS["next"]),
            ):
                with host.undisturbed("base"):
                    rebuild(f"switch {arguments}")
                assert system(host) == expected

        with subtest("it reboots into the new generation, and blesses it"):
            reboot(host)
            wait_until("nvme", "systemctl is-active systemd-bless-boot.service")
            assert (system(host), identity(host)) == (SYSTEMS["next"], own_identity)
            assert "+" not in host.sh(f"grep -l {SYSTEMS['next']} /boot/loader/entries/*")
            host.full_pool("base", hot=4)

        with subtest("it falls back by itself from a generation that cannot run a sandbox"):
            rebuild(f"boot --store-path {SYSTEMS['unhealthy']}")
            reboot(host)
            assert system(host) == SYSTEMS["next"]
            assert host.sh(f"grep -l {SYSTEMS['unhealthy']} /boot/loader/entries/*").endswith("+0-2.conf")

        with subtest("the lab's scenarios pass under the appliance's profile"):
            rebuild(f"test --store-path {SYSTEMS['suite']}")
            eventually(lambda: not host.templates(), "the declared templates are gone")
            host.scenarios()
  '';
}
