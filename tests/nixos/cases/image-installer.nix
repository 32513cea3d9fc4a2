# The installer from a USB stick, unattended, and then as a netboot that is asked to keep the data.
{ hostPkgs, ... }:

{
  imports = [ ../flashed.nix ];

  withInstaller = true;
  tools = [ hostPkgs.cpio ];

  steps = ''
    import re

    INSTALLER = Path(FACTS["installer"])
    PASSWORD = b"proxy-password-7a1c"
    settings = f"ssh_key = {Path('key.pub').read_text()}install_disk = target\n".encode()

    # It has sectors of 4 KiB.
    target = drive(blank_disk("target", 100), "nvme,serial=target,logical_block_size=4096,physical_block_size=4096")
    other_disk = blank_disk("other", 100)
    written = other_disk.stat().st_mtime_ns
    disks = drive(other_disk, "ide-hd,serial=other") + target

    stick = Path("stick.img").absolute()
    subprocess.run(["cp", "--no-preserve=mode", INSTALLER / "brood-installer.img", stick], check=True)
    put_settings(stick, settings + b"hostname = installed\r\nproxy = http://me:" + PASSWORD + b"@192.0.2.1:3128\r\n", offset="1M")

    with machine_with(disks + " -device qemu-xhci" + drive(stick, "usb-storage,bootindex=0")) as vm:
        with subtest("from a stick, it installs on the disk that is named, and takes the stick's secrets along"):
            wait_for_console(vm, "The appliance is installed")
            assert not holds(stick, PASSWORD)

        with subtest("booted again, it does not install again"):
            wait_for_console(vm, "Type the number of the disk")
            assert vm.get_console_log().count("Installing on") == 1
    stick.unlink()

    with powered(disks + ",bootindex=0") as host:
        with subtest("the installed host runs sandboxes, with its settings"):
            host.wait_for_blessing()
            assert host.sh("blockdev --getss /dev/nvme0n1") == "4096"
            assert host.sh("hostname") == "installed"
            assert PASSWORD.decode() in host.sh("cat /run/brood-appliance/proxy.env")
            assert PASSWORD.decode() not in host.sh("cat /boot/brood-settings.txt")
            root, data = map(int, host.sh("df -B1 --output=size / /var/lib/brood").split()[1:])
            assert root > 18 * GIB and data > 75 * GIB, (root, data)
            host.check_no_unit_failed()
            sandbox = host.new_sandbox()
            host.sh("touch /root/of-the-old-system")
        host.power_off()

    # What iPXE does with netboot.ipxe: it joins the initrd and the settings, and starts the kernel with those options.
    netboot = INSTALLER / "netboot"
    options = re.findall(r"initrd.magic (.*) \S+\n", (netboot / "netboot.ipxe").read_text())[0]
    Path("brood-settings.txt").write_bytes(settings)
    subprocess.run(["cp", "--no-preserve=mode", netboot / "initrd", "initrd"], check=True)
    with open("initrd", "ab") as initrd:
        initrd.write(bytes(-initrd.tell() % 4096))
        initrd.write(subprocess.check_output(["cpio", "-o", "-H", "newc"], input=b"brood-settings.txt"))
    command_line = " ".join([options, *FACTS["kernelParams"]])

    with machine_with(f"{disks} -kernel {netboot}/bzImage -initrd {Path('initrd').absolute()} -append '{command_line}'") as vm:
        with subtest("from the network, it leaves a disk with data alone until it is told, and can keep the data"):
            wait_for_console(vm, "Type the number of the disk")
            (number,) = re.findall(r"(\d) +/dev/nvme0n1, .*: holds an appliance", vm.get_console_log())
            vm.send_console(f"{number}\n")
            wait_for_console(vm, "Type erase")
            assert "Installing on" not in vm.get_console_log()
            vm.send_console("keep\n")
            wait_for_console(vm, "The appliance is installed")

    with powered(disks + ",bootindex=0") as host:
        with subtest("the new system has the old one's sandbox"):
            host.refusal("test -e /root/of-the-old-system")
            host.wait_until(f"brood exec {sandbox} -- true")
            assert host.has_its_memory(sandbox)

    with subtest("the disk that nobody named was never written to"):
        assert other_disk.stat().st_mtime_ns == written
  '';
}
