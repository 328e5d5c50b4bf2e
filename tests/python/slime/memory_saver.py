"""A stand-in for torch_memory_saver in a trainer's process. Touching paused memory ends it."""

import contextlib
import ctypes
import mmap

import torch

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MemorySaver:
    def __init__(self):
        self.is_paused = self.is_disabled = False
        self._regions = []

    def manage(self, model):
        """Moves each tensor to pages of its own."""
        for tensor in (it for chunk in model for it in (*chunk.parameters(), *chunk.buffers())):
            pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
            tensor.data = pages.view(tensor.shape).copy_(tensor.data)
            self._regions.append(pages)

    def pause(self):
        self._set(is_paused=True)

    def resume(self):
        self._set(is_paused=False)

    @contextlib.contextmanager
    def disable(self):
        """While the saver is paused, a GPU's memory may be allocated only in here."""
        self.is_disabled = True
        try:
            yield
        finally:
            self.is_disabled = False

    def _set(self, is_paused):
        assert self.is_paused != is_paused
        access = 0 if is_paused else mmap.PROT_READ | mmap.PROT_WRITE
        for pages in self._regions:
            assert _protect(pages.data_ptr(), pages.nbytes, access) == 0
        self.is_paused = is_paused


torch_memory_saver = MemorySaver()
