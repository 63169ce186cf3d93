"""How a failed check in a kernel, such as an index out of range, reaches the host.

The first thread to fail claims a word in device memory and writes the check's number and two values to pinned memory.
The host can look there at any time, without a copy and without waiting, which is what deferred checks and CUDA graphs
need. With deferred checks a device has one mailbox; otherwise each Python thread has its own.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

import torch

from kcompile.backends.cuda.driver import Driver, DriverError
from kcompile.errors import Error
from kcompile.failures import Site

# A deferred failure may be raised after its program is gone, so checks are numbered for the whole process.
_sites: list[Site] = []
_numbers: dict[tuple[Site, ...], int] = {}
_lock = threading.Lock()

deferred: dict[tuple[Driver, torch.device], Mailbox] = {}


def number(sites: Sequence[Site]) -> int:
    """The number of the first site; the others follow it. 0 is no site's."""
    with _lock:
        if tuple(sites) not in _numbers:
            _numbers[tuple(sites)] = len(_sites) + 1
            _sites.extend(sites)
        return _numbers[tuple(sites)]


class Mailbox:
    def __init__(self, driver: Driver, device: torch.device) -> None:
        self.driver, self.device = driver, device
        with torch.inference_mode(False):
            self.claim = torch.zeros(1, dtype=torch.int32, device=device)
            self.record = driver.mailbox(3)
        self.words = self.record.numpy().data
        self.tensors = self.claim, self.record
        self.addresses = self.claim.data_ptr(), self.record.data_ptr()
        driver.wait(device)  # kernels in other streams must find the claim cleared too

    def take(self) -> Error | None:
        """The failure that is there, if any. Makes room for the next."""
        if not self.words[0]:
            return None
        site, first, second = self.words.tolist()
        self.words[0] = 0
        self.claim.zero_()
        # A kernel in another stream must find it cleared. If the GPU has crashed, the next launch says so.
        with contextlib.suppress(DriverError):
            self.driver.wait(self.device)
        return _sites[site - 1](first, second)


@functools.cache
def finder(driver: Driver, device: torch.device, is_deferred: bool) -> Callable[[], Mailbox]:
    """What gives the calling thread's mailbox, and makes it when it is first needed."""
    own = threading.local()

    def find() -> Mailbox:
        try:
            return own.mailbox
        except AttributeError:
            known = deferred if is_deferred else {}
            own.mailbox = known.get((driver, device)) or known.setdefault((driver, device), Mailbox(driver, device))
            return own.mailbox

    return find
