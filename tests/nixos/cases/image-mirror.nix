# Data on two other disks: through the loss of either, of a disk's health, and of the system's own disk.
{ hostPkgs, ... }:

{
  imports = [ ../flashed.nix ];

  tools = [ hostPkgs.swtpm ];

  steps = ''
    SETTINGS = b"data_disk = first\ndata_disk = SECOND\nmirror = yes\n"
    system = flash("system")
    put_settings(system, SETTINGS)
    first = drive(blank_disk("first", 6), "nvme,serial=first,smart_critical_warning=4")
    second_disk = blank_disk("second", 6)
    subprocess.run(["mkfs.vfat", "-n", "PHOTOS", second_disk], check=True)
    second = drive(second_disk, "virtio-blk-pci,serial=second")
    bystander_disk = blank_disk("bystander", 6)
    bystander = drive(bystander_disk, "ide-hd,serial=bystander")
    untouched = {disk: disk.stat().st_mtime_ns for disk in (second_disk, bystander_disk)}

    def is_untouched(disk):
        return disk.stat().st_mtime_ns == untouched[disk]

    def note(host):
        return host.sh("brood run --volume notes:/notes base -- cat /notes/file")

    def write_note(host, text):
        host.sh(f"brood run --volume notes:/notes base -- sh -c 'echo {text} >/notes/file'")

    with tpm("host") as chip, powered(chip + first + second + bystander + boot_drive(system)) as host:
        with subtest("a disk that is not blank is erased only when the settings say so"):
            host.wait_for_console("set erase_data_disks = yes")
            assert is_untouched(second_disk)
            host.sh("echo erase_data_disks = yes >>/boot/brood-settings.txt && brood-appliance apply")

        with subtest("the data is then on an encrypted mirror"):
            host.wait_until("brood run base -- true")
            assert host.sh("lsblk --inverse --list --noheadings --output TYPE /dev/mapper/brood-data").split().count("part") == 2
            assert host.checks()["mirror"]["status"] == "passed"
            host.sh("brood volume create notes --size 64M")
            write_note(host, "old")
            assert is_untouched(bystander_disk)

        with subtest("a disk that expects to fail is named"):
            host.sh("systemctl start brood-smart")
            failing = [value for series, value in host.metrics().items() if "disk_failing" in series]
            assert failing.count(1) == 1 and 0 in failing, failing
            assert "says that it is failing" in host.sh("brood doctor")
        host.power_off()

    with tpm("host") as chip, powered(chip + second + boot_drive(system)) as host:
        with subtest("it boots with one of the mirror missing, and says so"):
            host.wait_until("brood run base -- true")
            assert note(host) == "old"
            write_note(host, "new")
            host.wait_for_console("1 of 2 disks have the data")
            assert host.metrics()["brood_appliance_mirror_missing_disks"] == 1
        host.power_off()

    with tpm("host") as chip, powered(chip + first + boot_drive(system)) as host:
        with subtest("the disk that has fallen behind does not start alone"):
            host.wait_for_console("the disk that has the latest data is missing")
            host.refusal("mountpoint /var/lib/brood")

    with tpm("host") as chip, powered(chip + first + second + boot_drive(system)) as host:
        with subtest("it catches up when it is added again"):
            host.wait_until("brood run base -- true")
            host.sh("brood-appliance mirror add first")
            eventually(lambda: host.checks()["mirror"]["status"] == "passed", "the mirror is whole")
        host.power_off()

    replacement = flash("replacement")
    put_settings(replacement, b"data_disk = first\nerase_data_disks = yes\n")
    with tpm("host") as chip, powered(chip + first + boot_drive(replacement)) as host:
        with subtest("a new system disk takes the data up from that one, and can become its other half"):
            host.wait_until("brood run base -- true")
            assert note(host) == "new"
            host.sh("brood-appliance mirror add brood")
            assert "nvme" in host.sh("grep recovery -B 2 /proc/mdstat")
  '';
}
