"""Emits a `loops.procedure`: each thread takes whole iterations, and runs their ops in order."""

from __future__ import annotations

from xdsl.ir import Operation

from kcompile.backends.cuda.emit import atomics
from kcompile.backends.cuda.emit.loops import Copy, NestEmitter
from kcompile.dialects.procedures import LoadOp, StoreOp


class ProcedureEmitter(NestEmitter):
    def scalar(self, op: Operation, copy: Copy) -> None:  # type: ignore[override]
        if not isinstance(op, LoadOp | StoreOp):
            super().scalar(op, copy)
            return
        code, entry = self.code, self.entry
        bounds = filter(None, (self.in_range.get(copy.indices[index]) for index in op.indices))
        mask = code.all_of(self.mask(op, copy), *(held for held, _ in bounds))
        address = code.element(entry.pointers[self.buffers[op.target.data]], entry.size(self.at(op.offset, op, copy)))
        if isinstance(op, LoadOp):
            [copy.values[op.result]] = code.load_if(mask, address)
            return
        with code.when(mask):
            # Even an overwriting store is atomic, since several iterations may set one flag.
            atomics.update(code, op.combiner.data, address, copy.values[op.value])
