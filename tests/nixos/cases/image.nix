# The first boot of the stock image: on different controllers, among other disks, and with the lab's scenarios.
{
  imports = [ ../flashed.nix ];

  smallTemplates = false;

  generations = {
    with-tests = ../suite.nix;
    suite = {
      imports = [ ../suite.nix ];
      services.brood = {
        base.enable = false;
        codeInterpreter.enable = false;
      };
    };
  };

  steps = ''
    def identity(host):
        files = "/etc/machine-id /proc/sys/kernel/hostname /etc/ssh/ssh_host_ed25519_key.pub"
        disk = "/dev/$(lsblk --noheadings --output PKNAME $(findmnt --noheadings --output SOURCE /))"
        return {*host.sh(f"cat {files}").splitlines(), *host.sh(f"lsblk --noheadings --output PTUUID,PARTUUID {disk}").split()}

    with subtest("without a driver for its disk, it says so"):
        with machine_with(boot_drive(flash("unseen")), kernel_params=["module_blacklist=nvme"]) as vm:
            wait_for_console(vm, "brood: cannot see the disk that was booted")

    with subtest("on SATA, with its key in a credential"):
        key = credential("ssh.authorized_keys.root", Path("key.pub").read_bytes())
        with powered(key + drive(flash("sata", with_key=False), "ide-hd")) as other:
            other.wait_until("mountpoint /var/lib/brood")
            others_identity = identity(other)
            other.sh("sync")

    # One that has been in service, one that has the very same GUIDs, and a file system with the boot partition's label.
    bystanders = {Path("sata.img").absolute(): "ide-hd", flash("twin"): "scsi-hd", Path("stick.img").absolute(): "virtio-blk-pci"}
    subprocess.run(["mkfs.vfat", "-C", "-n", "ESP", "stick.img", "65536"], check=True)
    written = [disk.stat().st_mtime_ns for disk in bystanders]
    options = "-device pvscsi" + "".join(drive(disk, device) for disk, device in bystanders.items())

    with powered(options + boot_drive(flash("nvme"))) as host:
        with subtest("on NVMe, with its key on the boot partition, it has an identity of its own"):
            own_identity = identity(host)
            assert len(own_identity - others_identity) == 7, own_identity
            assert host.sh("hostname").startswith("brood-")
            assert host.sh("getent shadow root").split(":")[1] == "!"

        with subtest("it has full pools with no network, and nothing has failed"):
            assert host.sh("brood run base -- python3 -c 'print(6*7)'") == "42"
            host.wait_for_blessing()
            host.full_pool("base", hot=4)
            host.full_pool("code-interpreter-v1", hot=1)
            host.sh("brood doctor >&2")
            host.check_no_unit_failed()
            assert "node_systemd_unit_state" in host.sh("curl -fsS http://localhost:9100/metrics")

        with subtest("its code interpreter runs a cell in each language"):
            for language, cell in {"python": "import numpy; int(numpy.prod([6, 7]))", "javascript": "6 * 7", "bash": "echo $((6 * 7))"}.items():
                assert host.sh(f"brood code --language {language} {shlex.quote(cell)}") == "42"

        with subtest("its guests have written nothing in the kernel's log"):
            assert "guest rIP" not in host.sh("dmesg")

        with subtest("it has no /lib or /usr beyond what NixOS has"):
            assert host.sh("find /lib* /usr /bin -not -type d").split() == ["/lib64/ld-linux-x86-64.so.2", "/usr/bin/env", "/bin/sh"]

        with subtest("it has grown into its disk"):
            root, data = map(int, host.sh("df -B1 --output=size / /var/lib/brood").split()[1:])
            assert root > 18 * GIB and data > 75 * GIB, (root, data)
            host.sh("cd /var/lib/brood && echo x >a && cp --reflink=always a b && rm a b")

        with subtest("it uses the disk that was booted, and no other"):
            assert host.sh("lsblk --noheadings --output LABEL").split().count("ESP") == 4
            sources = [host.sh(f"findmnt --noheadings --output SOURCE {it}") for it in ("/boot", "/", "/var/lib/brood")]
            assert sources == [f"/dev/nvme0n1p{number}" for number in (1, 2, 3)], sources
            names = "by-label/ESP by-label/brood-root by-partlabel/brood-data"
            assert host.sh(f"udevadm trigger --settle -s block && cd /dev/disk && realpath {names}").split() == sources
            assert [disk.stat().st_mtime_ns for disk in bystanders] == written

        with subtest("its own base offers what the lab's does"):
            boot_operator()
            rebuild(f"test --store-path {SYSTEMS['with-tests']}")
            assert host.templates()["base"]["declared"]
            pytest = "python3 -m pytest -p no:cacheprovider -v --noconftest -p declared_base"
            host.sh(f"PYTHONPATH=scenarios:nixos brood-with-base {pytest} scenarios/test_base.py >&2")

        with subtest("the lab's scenarios pass under the appliance's profile"):
            rebuild(f"test --store-path {SYSTEMS['suite']}")
            operator.shutdown()
            eventually(lambda: not host.templates(), "the declared templates are gone")
            host.scenarios()
  '';
}
