"""An operating system in memory, with the calls that `steptally.util.disk` makes.

It keeps two states: what programs see, and what a power loss would leave. A file's writes, and a
directory's changes, pass from the first to the second only by an fsync, or by luck.

A power loss keeps some first part of each file's unsynced writes, and tears the next write or fills
it with zeros. Holes in the middle of unsynced data are not simulated. Each unsynced directory entry
is kept or dropped by itself, but never half of a rename. A failed fsync forgets its pages, as on
Linux.
"""

import errno
import fcntl
import itertools
import os
import stat
from dataclasses import dataclass
from types import SimpleNamespace

DESCRIPTORS = "/proc/self/fd/"
FDS = itertools.count(10**6)  # Never a real one, or one that an earlier seed's garbage may close.
NEEDS_SPACE = {"write", "mkdir", "link", "create"}


class Killed(BaseException):
    pass


def error(code, name=None):
    return OSError(code, os.strerror(code), name)


class Node:
    def __init__(self, number, is_directory, now):
        self.number, self.is_directory = number, is_directory
        self.changed = now
        self.links, self.opens = 0, 0
        self.parent = self.locked_by = None
        self.entries, self.synced_entries = {}, {}
        self.data, self.synced_data = bytearray(), bytearray()
        self.unsynced = []  # Each an offset and bytes, or a size and None.
        self.has_forgotten_writes = False


@dataclass
class Descriptor:
    node: Node
    process: object
    name: str
    offset: int = 0


def apply(data, offset, written):
    data.extend(bytes(max(offset - len(data), 0)))
    if written is None:
        del data[offset:]
    else:
        data[offset : offset + len(written)] = written


class System:
    """`on_call` sees each call of a process before it is made, and may return what goes wrong."""

    LOCK_EX, LOCK_NB, LOCK_UN = fcntl.LOCK_EX, fcntl.LOCK_NB, fcntl.LOCK_UN

    def __init__(self, chance, on_call):
        self.process = "caller"
        self.dead = set()
        self.is_full = False
        self.has_unnamed_files = chance.random() < 0.7
        self.descriptors = {}
        self._chance, self._on_call = chance, on_call
        self._clock = itertools.count(1)
        self._numbers, self._free_numbers = itertools.count(1), []
        self._unsynced_changes = []  # Each a list of (directory, name, node or None).
        self.root = self.new_node(is_directory=True)
        self.root.parent, self.root.links = self.root, 1

    def __getattr__(self, name):
        if name.startswith("O_") or name == "fsdecode":
            return getattr(os, name)
        raise AttributeError(f"the simulated system has no {name}")

    # The calls.

    def open(self, name, flags, mode=0o777, *, dir_fd=None):
        is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
        self._enter("open")
        node = self.find(name, dir_fd)
        if is_unnamed and node:
            if not self.has_unnamed_files:
                raise error(errno.EOPNOTSUPP, name)
            node = self.new_node(is_directory=False)
        elif node is None:
            if not flags & os.O_CREAT:
                raise error(errno.ENOENT, name)
            node = self._add(name, dir_fd, self.new_node(is_directory=False))
        elif flags & os.O_TRUNC:
            self.change_data(node, 0, None)
        return self._describe(node, str(name))

    def dup(self, fd):
        return self._describe(self.descriptors[fd].node, ".")

    def close(self, fd):
        if descriptor := self.descriptors.pop(fd, None):
            node = descriptor.node
            node.opens -= 1
            if node.locked_by == fd:
                node.locked_by = None
            self._free_if_unused(node)

    def flock(self, fd, operation):
        node = self._node(fd) if operation == self.LOCK_UN else self._enter("flock", fd)
        if operation != self.LOCK_UN and node.locked_by not in (None, fd):
            raise error(errno.EWOULDBLOCK)
        node.locked_by = None if operation == self.LOCK_UN else fd

    def lseek(self, fd, offset, whence):
        size, descriptor = len(self._node(fd).data), self.descriptors[fd]
        descriptor.offset = offset + (0, descriptor.offset, size)[whence]
        return descriptor.offset

    def read(self, fd, size):
        node, descriptor = self._enter("read", fd), self.descriptors[fd]
        data = bytes(node.data[descriptor.offset : descriptor.offset + size])
        descriptor.offset += len(data)
        return data

    def write(self, fd, data):
        self._node(fd)
        fault, descriptor = self._on_call("write"), self.descriptors[fd]
        if fault or self.is_full:
            data = data[: self._chance.choice([0, len(data), self._chance.randint(0, len(data))])]
        if data:
            self.change_data(descriptor.node, descriptor.offset, bytes(data))
        descriptor.offset += len(data)
        if fault != "short":
            self._suffer(fault, "write")
        return len(data)

    def ftruncate(self, fd, size):
        self.change_data(self._enter("ftruncate", fd), size, None)

    def fchmod(self, fd, mode):
        self._enter("fchmod", fd)

    def fsync(self, fd):
        node, fault = self._node(fd), self._on_call("fsync")
        if fault == "fail" and node.unsynced:  # As Linux does: the pages now pass for clean.
            node.unsynced = [change for change in node.unsynced if change[1] is None]
            node.has_forgotten_writes = True
        self._suffer(fault, "fsync")
        self.make_durable(node)

    def fstat(self, fd):
        return self._status(self._enter("fstat", fd))

    def stat(self, name, *, dir_fd=None, follow_symlinks=True):
        self._enter("stat")
        if (node := self.find(name, dir_fd)) is None:
            raise error(errno.ENOENT, name)
        return self._status(node)

    def listdir(self, fd):
        return list(self._enter("listdir", fd).entries)

    def readlink(self, name):
        node, parts = self._node(int(name.removeprefix(DESCRIPTORS))), []
        while node is not self.root:
            names = [name for name, there in node.parent.entries.items() if there is node]
            parts, node = [*(names or ["(deleted)"]), *parts], node.parent
        return "/" + "/".join(parts)

    def mkdir(self, name, *, dir_fd=None):
        self._enter("mkdir")
        self._add(name, dir_fd, self.new_node(is_directory=True))

    def link(self, source, name, *, dst_dir_fd):
        self._add(name, dst_dir_fd, self._enter("link", int(source.removeprefix(DESCRIPTORS))))

    def unlink(self, name, *, dir_fd=None):
        self._enter("unlink")
        self.change_entries([(*self._entry(name, dir_fd, exists=True), None)])

    rmdir = unlink

    def replace(self, source, target, *, src_dir_fd=None, dst_dir_fd=None):
        self._enter("replace")
        old, new = self._entry(source, src_dir_fd, exists=True), self._entry(target, dst_dir_fd)
        self.change_entries([(*new, old[0].entries[old[1]]), (*old, None)])

    # What happens to it.

    def kill(self, process):
        self.dead.add(process)
        for fd, descriptor in list(self.descriptors.items()):
            if descriptor.process == process:
                self.close(fd)
        for node in self.nodes():  # No program could know of a failed fsync that a dead one saw.
            if node.has_forgotten_writes:
                node.unsynced, node.has_forgotten_writes = (
                    [(0, bytes(node.data)), (len(node.data), None)],
                    False,
                )

    def lose_power(self):
        chance, blocked = self._chance, set()
        for change in self._unsynced_changes:  # In any order, except for those of one name.
            names = {(directory, name) for directory, name, _ in change}
            if names & blocked or chance.random() < 0.5:
                blocked |= names
            else:
                self._commit(change)
        self._unsynced_changes, self._free_numbers = [], []
        nodes = [self.root]
        for node in nodes:
            node.entries, node.number, node.links = (
                dict(node.synced_entries),
                next(self._numbers),
                1,
            )
            for child in node.entries.values():
                child.parent = node
                nodes.append(child)
            kept = chance.randint(0, len(node.unsynced))
            for offset, written in node.unsynced[:kept]:
                apply(node.synced_data, offset, written)
            for offset, written in node.unsynced[kept : kept + 1]:
                if written:  # Torn, and the size may have reached the disk without the bytes.
                    apply(node.synced_data, offset, written[: chance.randrange(len(written))])
                    if chance.random() < 0.5:
                        apply(node.synced_data, offset + len(written), b"")
            node.data, node.unsynced = bytearray(node.synced_data), []

    def make_durable(self, node):
        for offset, written in node.unsynced:
            apply(node.synced_data, offset, written)
        apply(node.synced_data, len(node.data), None)
        node.unsynced = []
        needed, kept, due = set(), [], []
        for change in reversed(self._unsynced_changes if node.is_directory else []):
            names = {(directory, name) for directory, name, _ in change}
            if is_due := names & needed or any(directory is node for directory, _ in names):
                needed |= names
            (due if is_due else kept).append(change)
        for change in reversed(due):
            self._commit(change)
        if due:
            self._unsynced_changes = kept[::-1]

    def new_node(self, *, is_directory):
        number = self._free_numbers.pop() if self._free_numbers else next(self._numbers)
        return Node(number, is_directory, next(self._clock))

    def change_data(self, node, offset, written):
        apply(node.data, offset, written)
        node.unsynced.append((offset, written))
        node.changed = next(self._clock)

    def change_entries(self, change):
        self._unsynced_changes.append(change)
        for directory, name, node in change:
            old = directory.entries.pop(name, None)
            if node:
                directory.entries[name], node.parent = node, directory
                node.links += 1
            if old:
                old.links -= 1
                self._free_if_unused(old)

    def find(self, name, dir_fd=None):
        node = self.root if dir_fd is None else self._node(dir_fd)
        for part in str(name).split("/"):
            if node and part not in ("", "."):
                node = node.parent if part == ".." else node.entries.get(part)
        return node

    def nodes(self, top=None):
        found = [top or self.root]
        for node in found:
            found += node.entries.values()
        return found

    def _enter(self, call, fd=None):
        if self.process in self.dead:
            raise Killed
        self._suffer(self._on_call(call), call)
        return None if fd is None else self._node(fd)

    def _suffer(self, fault, call):
        if fault == "die":
            self._on_call("death")
            raise Killed
        if self.is_full and call in NEEDS_SPACE:
            raise error(errno.ENOSPC)
        if fault == "fail":
            raise error(errno.EIO)

    def _node(self, fd):
        if self.process in self.dead:
            raise Killed
        if fd not in self.descriptors:
            raise error(errno.EBADF)
        return self.descriptors[fd].node

    def _entry(self, name, dir_fd, *, exists=False):
        above, _, last = str(name).rpartition("/")
        directory = self.find(above, dir_fd)
        if not (directory and directory.links) or (exists and last not in directory.entries):
            raise error(errno.ENOENT, name)
        return directory, last

    def _add(self, name, dir_fd, node):
        directory, last = self._entry(name, dir_fd)
        if last in directory.entries:
            raise error(errno.EEXIST, name)
        self._suffer(None, "create")
        self.change_entries([(directory, last, node)])
        return node

    def _describe(self, node, name):
        node.opens += 1
        self.descriptors[fd := next(FDS)] = Descriptor(node, self.process, name)
        return fd

    def _free_if_unused(self, node):
        if not (node.links or node.opens):  # As on ext4, the next file gets its number.
            self._free_numbers.append(node.number)

    def _commit(self, change):
        for directory, name, node in change:
            directory.synced_entries.pop(name, None)
            if node:
                directory.synced_entries[name] = node

    def _status(self, node):
        return SimpleNamespace(
            st_mode=0o644 | (stat.S_IFDIR if node.is_directory else stat.S_IFREG),
            st_dev=1,
            st_ino=node.number,
            st_nlink=node.links,
            st_size=len(node.data),
            st_mtime_ns=node.changed,
            st_ctime_ns=node.changed,
        )
