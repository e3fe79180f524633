#!/usr/bin/env python3
"""Run a command with TMPDIR on a disk that ignores letter case and Unicode form, as a Mac's does.

    folding_disk.py COMMAND...

Linux only. Needs root, Debian's `libfuse3-3` and PyPI's `mfusepy`.
The mount lives in a namespace of its own.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import unicodedata

import mfusepy

STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_ino")
STAT_TIMES = ("st_atime", "st_mtime", "st_ctime")
UTIME_NOW = (1 << 30) - 1
UTIME_OMIT = (1 << 30) - 2


def folded(name):
    return unicodedata.normalize("NFD", name).casefold()


class FoldingDisk(mfusepy.Operations):
    use_ns = True

    def __init__(self, backing):
        self.backing = backing

    def real(self, path):
        if os.access(self.backing + path, os.F_OK, follow_symlinks=False):
            return self.backing + path
        found = self.backing
        for name in filter(None, path.split("/")):
            if not os.path.lexists(f"{found}/{name}") and os.path.isdir(found):
                name = next(
                    (each for each in os.listdir(found) if folded(each) == folded(name)), name
                )
            found = f"{found}/{name}"
        return found

    def getattr(self, path, fh=None):
        stat = os.fstat(fh) if fh else os.lstat(self.real(path))
        return {
            **{key: getattr(stat, key) for key in STAT_FIELDS},
            **{key: getattr(stat, f"{key}_ns") for key in STAT_TIMES},
        }

    def readdir(self, path, fh):
        folder = self.real(path)
        stats = {name: os.lstat(f"{folder}/{name}") for name in [".", "..", *os.listdir(folder)]}
        return [
            (name, {"st_ino": stat.st_ino, "st_mode": stat.st_mode}, 0)
            for name, stat in stats.items()
        ]

    def rename(self, old, new):
        source, target = self.real(old), self.real(new)
        if source == target:  # only the spelling changes
            target = os.path.join(os.path.dirname(target), os.path.basename(new))
        os.rename(source, target)

    def access(self, path, mode):
        return 0 if os.access(self.real(path), mode) else -13

    def chmod(self, path, mode):
        os.chmod(self.real(path), mode)

    def chown(self, path, user, group):
        os.lchown(self.real(path), user, group)

    def mkdir(self, path, mode):
        os.mkdir(self.real(path), mode)

    def mknod(self, path, mode, device):
        os.mknod(self.real(path), mode, device)

    def rmdir(self, path):
        os.rmdir(self.real(path))

    def unlink(self, path):
        os.unlink(self.real(path))

    def readlink(self, path):
        return os.readlink(self.real(path))

    def symlink(self, path, target):
        os.symlink(target, self.real(path))

    def link(self, path, target):
        os.link(self.real(target), self.real(path))

    def utimens(self, path, times=None):
        """In place of a time, the kernel may send a code for "now" or for "leave it as it is"."""
        real = self.real(path)
        if not times or set(times) == {UTIME_NOW}:
            os.utime(real, follow_symlinks=False)
            return
        stat = os.lstat(real)
        wanted = [
            {UTIME_NOW: time.time_ns(), UTIME_OMIT: old}.get(new, new)
            for old, new in zip((stat.st_atime_ns, stat.st_mtime_ns), times)
        ]
        os.utime(real, ns=tuple(wanted), follow_symlinks=False)

    def open(self, path, flags):
        return os.open(self.real(path), flags)

    def create(self, path, mode, flags=None):
        return os.open(self.real(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def truncate(self, path, size, fh=None):
        os.truncate(self.real(path), size)

    def release(self, path, fh):
        os.close(fh)

    def fsync(self, path, datasync, fh):
        return 0


def main(command):
    if not os.environ.pop("IN_OWN_MOUNTS", ""):
        os.execvpe(
            "unshare",
            ["unshare", "--mount", sys.executable, *sys.argv],
            {**os.environ, "IN_OWN_MOUNTS": "1"},
        )
    # Each use of a file is a round trip to the daemon, which is four times as fast on one core.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as backing, tempfile.TemporaryDirectory() as mount:
        if not (daemon := os.fork()):
            os.umask(0)
            try:
                mfusepy.FUSE(
                    FoldingDisk(backing),
                    mount,
                    foreground=True,
                    nothreads=True,
                    entry_timeout=0,
                    attr_timeout=0,
                    negative_timeout=0,
                    use_ino=True,
                    hard_remove=True,
                )
            finally:
                os._exit(0)
        try:
            while not os.path.ismount(mount):
                if os.waitpid(daemon, os.WNOHANG)[0]:
                    sys.exit("the disk could not be mounted")
                time.sleep(0.05)
            return subprocess.run(command, env={**os.environ, "TMPDIR": mount}).returncode
        finally:
            subprocess.run(["umount", "--lazy", mount])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
