# The data partition with a TPM: a new one, one from the release, and one whose TPM is gone. It also prints the cost.
{ hostPkgs, ... }:

{
  imports = [ ../flashed.nix ];

  tools = [
    hostPkgs.swtpm
    hostPkgs.util-linux
    hostPkgs.xfsprogs
  ];

  # The firmware measures the initrd and the command line, as it would a new kernel.
  generations.next.boot = {
    kernelParams = [ "loglevel=5" ];
    initrd.kernelModules = [ "loop" ];
  };

  steps = ''
    from statistics import median

    def in_released_layout(disk):
        """Adds the partition that the first boot of the release made."""
        subprocess.run(["sfdisk", "--append", disk], input=b"start=21GiB, type=linux, name=brood-data", check=True)
        data = blank_disk("data", 8)
        subprocess.run(["mkfs.xfs", "-q", data], check=True)
        subprocess.run(["dd", f"if={data}", f"of={disk}", "bs=1M", f"seek={21 << 10}", "conv=notrunc,sparse"], check=True)
        return disk

    def measure(host, title):
        def milliseconds(command):
            return int(host.sh(f"start=$(date +%s%N) && {command} >/dev/null && echo $(($(date +%s%N) - start))")) / 1e6

        host.full_pool("base", hot=4)
        samples = {"restore": [], "pause": [], "resume": []}
        for _ in range(7):
            samples["restore"].append(milliseconds("brood run --source restore base -- true"))
            sandbox = host.sh("brood create base")
            host.sh(f"brood exec {sandbox} -- sh -c 'yes | head -c 32M >/dev/shm/file'")
            samples["pause"].append(milliseconds(f"brood pause {sandbox}"))
            host.sh("sync && echo 1 >/proc/sys/vm/drop_caches && brood ls && date")
            samples["resume"].append(milliseconds(f"brood resume {sandbox} >/dev/null && brood exec {sandbox} -- cksum /dev/shm/file"))
            host.sh(f"brood rm {sandbox}")
        for name, values in samples.items():
            print(f"COST {title} {name}: {median(values):.1f} ms, of {[round(it, 1) for it in values]}")

    def sandbox_with_secret(host):
        sandbox = host.new_sandbox()
        return sandbox, host.sh(f"brood exec {sandbox} -- sh -c 'head -c 24 /dev/urandom | base64 | tee /dev/shm/secret'")

    def comes_back(host, sandbox):
        host.wait_until(f"brood exec {sandbox} -- true")
        return host.has_its_memory(sandbox)

    released = in_released_layout(flash("released"))
    with tpm("released") as chip, powered(chip + boot_drive(released)) as host:
        with subtest("a partition from the release stays as it is"):
            host.wait_for_blessing()
            host.sh("test -e /dev/tpmrm0")
            assert host.sh("findmnt --noheadings --output SOURCE /var/lib/brood") == "/dev/nvme0n1p3"
            assert "not encrypted" in host.refusal("brood-appliance recovery-key")
            measure(host, "plain")
            sandbox, secret = sandbox_with_secret(host)
            host.sh(f"brood pause {sandbox} && sync")
            assert holds(released, secret.encode())
    released.unlink()

    disk = flash("nvme")
    with tpm("first") as chip, powered(chip + boot_drive(disk)) as host:
        with subtest("a new one is encrypted, and the doctor warns until the recovery key is fetched"):
            host.wait_for_blessing()
            assert host.sh("findmnt --noheadings --output SOURCE /var/lib/brood") == "/dev/mapper/brood-data"
            assert "nobody has the recovery key" in host.sh("brood doctor")
            host.wait_for_console("nobody has the recovery key")
            retired_key = host.sh("brood-appliance recovery-key")
            assert "nobody has the recovery key" not in host.sh("brood doctor")
            assert "--replace" in host.refusal("brood-appliance recovery-key")
            key = host.sh("brood-appliance recovery-key --replace")
            assert [it.split()[1] for it in host.sh("systemd-cryptenroll /dev/nvme0n1p3").splitlines()[1:]].count("password") == 0
            host.check_no_unit_failed()
            measure(host, "encrypted")

        with subtest("it unlocks by itself after an update and after a rollback"):
            sandbox, secret = sandbox_with_secret(host)
            boot_operator()
            rebuild(f"switch --store-path {SYSTEMS['next']}")
            operator.shutdown()
            assert host.has_its_memory(sandbox)
            host.reboot()
            assert comes_back(host, sandbox) and "loglevel=5" in host.sh("cat /proc/cmdline")
            host.sh("nixos-rebuild boot --rollback --no-reexec >&2")
            host.reboot()
            assert comes_back(host, sandbox) and host.system() == STOCK
            assert host.checks()["encryption"]["status"] == "passed"

        with subtest("neither a tenant's memory nor the recovery key is anywhere in the clear"):
            assert key not in host.console() + host.sh("journalctl --all --output=export | tr -cd '[:print:]'")
            host.power_off()
            assert not holds(disk, secret.encode()) and not holds(disk, key.encode())

    with tpm("other") as chip, powered(chip + boot_drive(disk)) as host:
        with subtest("in another machine it stays locked, and says what to do"):
            host.wait_for_console("brood-appliance unlock")
            assert "TPM does not unlock it" in host.refusal("brood doctor")
            assert "does not unlock" in host.refusal(f"echo {retired_key} | brood-appliance unlock")

        with subtest("the recovery key unlocks it, and from then on that machine's TPM does"):
            host.sh(f"printf '%s\\r\\n' {key.upper()} | brood-appliance unlock")
            assert comes_back(host, sandbox)
            host.reboot()
            assert comes_back(host, sandbox)
            host.power_off()
            assert not holds(disk, key.encode())
  '';
}
