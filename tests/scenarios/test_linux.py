"""The default guest kernel offers what ordinary programs expect of Linux."""

import struct
import time

from host import attempt, brood, sh

PRELUDE = """
import ctypes, os, socket, struct
libc = ctypes.CDLL(None, use_errno=True)
def check(result):
    assert result >= 0, os.strerror(ctypes.get_errno())
    return result
"""


def python(sandbox, code, user="user", before=()):
    return brood("exec", "-u", user, sandbox, "--", *before, "python3", "-Sc", PRELUDE + code)


def test_a_user_confines_a_program_as_bubblewrap_does(sandbox):
    unshare = (
        "unshare",
        "--map-root-user",
        "--mount",
        "--pid",
        "--net",
        "--ipc",
        "--uts",
        "--cgroup",
        "--fork",
    )
    confine = """
socket.sethostname("inner")
check(libc.mount(b"tmpfs", b"/tmp", b"tmpfs", 0, None))
os.chdir("/tmp")
os.mkdir("old")
PIVOT_ROOT, LANDLOCK_CREATE_RULESET, PR_SET_SECCOMP = 155, 444, 22
check(libc.syscall(PIVOT_ROOT, b".", b"old"))
check(libc.syscall(LANDLOCK_CREATE_RULESET, None, 0, 1))
print(os.getuid(), os.getpid(), socket.gethostname(), *dict(socket.if_nameindex()).values(), *os.listdir("/"))

# A filter that answers mkdir, call 83, with EROFS, and allows the others.
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 83), (6, 0, 0, 0x5_0000 | 30), (6, 0, 0, 0x7FFF_0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
check(libc.prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(program))))
print(libc.mkdir(b"new", 0), os.strerror(ctypes.get_errno()))
"""
    seen = python(sandbox, confine, before=unshare)
    assert seen.splitlines() == ["0 1 inner lo old", "-1 Read-only file system"]


def test_a_user_makes_an_io_uring_and_mounts_fuse(sandbox):
    code = """
IO_URING_SETUP = 425
ring = check(libc.syscall(IO_URING_SETUP, 4, ctypes.create_string_buffer(120)))
print(os.readlink(f"/proc/self/fd/{ring}"))

fuse = os.open("/dev/fuse", os.O_RDWR)
check(libc.mount(b"test", b"/tmp", b"fuse", 0, b"fd=%d,rootmode=40000,user_id=0,group_id=0" % fuse))
_length, operation = struct.unpack_from("II", os.read(fuse, 1 << 16))
print({26: "FUSE_INIT"}[operation])
"""
    seen = python(sandbox, code, before=("unshare", "--map-root-user", "--mount"))
    assert seen.split() == ["anon_inode:[io_uring]", "FUSE_INIT"]


def test_a_32_bit_program_runs_and_a_crash_leaves_a_core_file(sandbox):
    start = 0x804_8000
    exit_with_42 = b"\xb8\1\0\0\0\xbb\x2a\0\0\0\xcd\x80"
    header = struct.pack("<16s2H5I6H", b"\x7fELF\1\1\1", 2, 3, 1, start + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    segment = struct.pack("<8I", 1, 0, start, start, 96, 96, 5, 4096)
    run = "cat >/tmp/i386; chmod +x /tmp/i386; /tmp/i386"
    result = attempt("exec", "-i", sandbox, "--", "sh", "-c", run, input=header + segment + exit_with_42)
    assert (result.returncode, result.stderr) == (42, b"")

    crash = "ulimit -c unlimited; cd /tmp; { sh -c 'kill -SEGV $$'; } 2>/dev/null; od -An -j16 -N2 -td2 core"
    elf_type_of_a_core = "4"
    assert sh(sandbox, crash, "-u", "user") == elf_type_of_a_core


def test_sockets_can_be_listed_and_their_packets_captured(sandbox):
    code = """
ALL_PROTOCOLS, SOCK_DIAG, BY_FAMILY, DUMP = socket.htons(3), 4, 20, 0x301
capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, ALL_PROTOCOLS)
capture.bind(("lo", 0))
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 5001))
udp.sendto(b"captured", udp.getsockname())
print(capture.recv(100)[28:].decode())

tcp = socket.create_server(("127.0.0.1", 5002))
for protocol in (socket.IPPROTO_UDP, socket.IPPROTO_TCP):
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, SOCK_DIAG)
    netlink.send(struct.pack("IHH8xBB2xi48x", 72, BY_FAMILY, DUMP, socket.AF_INET, protocol, -1))
    print(*struct.unpack_from("!H", netlink.recv(8192), 20))
"""
    assert python(sandbox, code, user="root").split() == ["captured", "5001", "5002"]


def test_proc_and_sys_show_accounting_limits_and_mitigations(sandbox):
    account = "printf 12345 >/dev/null; grep wchar /proc/$$/io; cat /proc/$$/schedstat /proc/1/task/1/children; echo $$"
    _, written, nanos_on_cpu, _, _, child_of_init, shell = sh(sandbox, account).split()
    assert (written, int(nanos_on_cpu) > 0, child_of_init) == ("5", True, shell)
    assert sh(sandbox, "cat /proc/pressure/memory").startswith("some avg10=")
    assert int(sh(sandbox, "cat /proc/sys/fs/inotify/max_user_watches")) >= 65_536

    # These three need no microcode, which the host may lack.
    flaws = sh(sandbox, "cd /sys/devices/system/cpu/vulnerabilities; cat meltdown spectre_v1 spectre_v2")
    assert {line.split(":")[0] for line in flaws.splitlines()} <= {"Mitigation", "Not affected"}


def test_a_running_guest_follows_steps_of_the_hosts_clock(sandbox):
    def hours_ahead():
        return round((int(brood("exec", sandbox, "date", "+%s")) - began) / 3600)

    began = time.time()
    time.clock_settime(time.CLOCK_REALTIME, time.time() + 3600)
    try:
        assert hours_ahead() == 1
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - 3600)
    assert hours_ahead() == 0
