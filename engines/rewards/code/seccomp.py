"""A seccomp filter for the system calls that reach past a sandbox's namespaces, or past its limits."""

import errno
import struct

# For each machine: its number in the kernel's audit.h, `clone`, `prlimit`, and the refused calls. These are
# `socket` (not every family of addresses has a namespace), `unshare`, System V's `shmget`, `semget` and `msgget`
# (no limit counts their memory), and `add_key`, `request_key` and `keyctl` (the user's keyring is inherited).
MACHINES = {
    "x86_64": (0xC000003E, 56, 302, (41, 272, 29, 64, 68, 248, 249, 250)),
    "aarch64": (0xC00000B7, 220, 261, (198, 97, 194, 190, 186, 217, 218, 219)),
}
_IO_URING_SETUP, _CLONE3, _FIRST_OF_X32 = 425, 435, 0x40000000
_CLONE_NEWUSER = 0x10000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_filter(machine: str) -> bytes:
    """A program in classic BPF. An instruction is its code, how many to skip if true and if false, and its operand."""
    architecture, clone, prlimit, refused = MACHINES[machine]
    refuse = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_OF_X32), refuse]
    for number in (*refused, _IO_URING_SETUP):
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    # A filter cannot see the flags of `clone3`. Told that there is none, the C library uses `clone`.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)]
    # A process may change its own limits, and not those of the harness.
    program += [(_IF_EQUAL, 0, 3, prlimit), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 1, 0, 0), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_EQUAL, 0, 3, clone)]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), refuse]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, (_RETURN, 0, 0, _ALLOW)])
