"""The header of an export. Whatever the user has named is made a safe identifier, or stands escaped in a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from kcompile.host.interface import MESSAGE_SIZE, Interface, Parameter, Status

_TYPES = {
    **{name: f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")},
    **{"bool": "bool", "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"},
}
# The keywords of C and C++, and lower-case macros of compilers and standard headers.
_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary inline int linux
    long math_errhandling message mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    """.split()
)
_MEANINGS = {
    Status.OK: "success",
    Status.BOUNDS: "an index is out of range",
    Status.VALUE: "another check on the data has failed, or the function has raised an error",
    Status.ASSERTION: "an assert in the function has failed",
    Status.LINALG: "a matrix is singular, or not positive definite",
    Status.SIZE: "a size is negative, or breaks a condition",
    Status.ARGUMENT: "an input is NULL, or memory that is written overlaps another argument",
    Status.MEMORY: "an allocation has failed",
    Status.PROCESSOR: "this processor lacks instructions that the code uses",
}


def size_name(size: str) -> str:
    return f"size_{size}"


class Names:
    """Hands out the names of parameters."""

    def __init__(self, sizes: Iterable[str], others: Iterable[Parameter] = ()) -> None:
        self._taken = {*_RESERVED, *map(size_name, sizes), *(item.name for item in others)}

    def fresh(self, words: Iterable[str]) -> str:
        """A name in capitals could be a macro of the caller's, and one that ends in `_t` a type."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(words)).strip("_")[:48].rstrip("_")
        name = name if name[:1].isalpha() else f"arg{name}"
        name += "_" if name in _RESERVED or name.isupper() or name.endswith("_t") else ""
        candidates = (name if count == 1 else f"{name.rstrip('_')}_{count}" for count in range(1, len(self._taken) + 2))
        name = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(name)
        return name


def _comment(text: str) -> str:
    """ASCII on one line, which can neither end the comment nor form a trigraph."""
    plain = "".join(char if " " <= char <= "~" else ascii(char)[1:-1] for char in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", plain)


def _described(parameter: Parameter) -> str:
    shape = ", ".join("?" if size is None else size for size in parameter.shape)
    return f"{parameter.path}: {parameter.dtype}[{shape}]"


def _declarations(interface: Interface) -> Iterator[tuple[str, str]]:
    for size in interface.sizes:
        yield f"int64_t {size_name(size)}", f"the size {size}"
    for item in interface.inputs:
        note = ", which is overwritten" if item.is_written else "" if item.is_read else ", not read: it may be NULL"
        yield (
            f"{'' if item.is_written else 'const '}{_TYPES.get(item.dtype, 'void')} *{item.name}",
            _described(item) + note,
        )
    names = Names(interface.sizes, (*interface.inputs, *interface.outputs))
    for item in interface.outputs:
        stars, note = ("**", ", from malloc: pass it to free") if item.is_allocated else ("*", "")
        yield f"{_TYPES.get(item.dtype, 'void')} {stars}{item.name}", _described(item) + note
        for dim in (dim for dim, size in enumerate(item.shape) if size is None):
            yield f"int64_t *{names.fresh([item.name, f'size{dim}'])}", f"receives its size in dimension {dim}"
    yield "char *message", "NULL, or room for KCOMPILE_MESSAGE_SIZE bytes"


def text(interface: Interface, cpu: str, conditions: Sequence[str], constants: Sequence[str]) -> str:
    declarations = list(_declarations(interface))
    spelled = [f"{code}{',' if k < len(declarations) else ');'}" for k, (code, _) in enumerate(declarations, 1)]
    width = max(map(len, spelled))
    parameters = [
        f"    {code:{width}} /* {_comment(note)} */" for code, (_, note) in zip(spelled, declarations, strict=True)
    ]
    facts = [
        *(["", "The sizes must meet these conditions:", *(f"  {item}" for item in conditions)] if conditions else []),
        *(["", "These arguments are fixed:", *(f"  {item}" for item in constants)] if constants else []),
    ]
    guard = f"KCOMPILE_EXPORT_{interface.name}_H"
    return _TEMPLATE.format(
        name=interface.name,
        run=interface.run,
        release=interface.release,
        cpu=cpu,
        guard=guard,
        message_size=MESSAGE_SIZE,
        statuses="\n".join(
            f"#define {f'KCOMPILE_{key.name}':18} {key:d} /* {why} */" for key, why in _MEANINGS.items()
        ),
        facts="".join(f" * {_comment(line)}".rstrip() + "\n" for line in facts),
        parameters="\n".join(parameters),
    )


_TEMPLATE = """\
/* {name}: exported by kcompile for {cpu}.
 *
 *   cc main.c {name}.o -lm                                one thread
 *   cc main.c {name}.o -lm -Wl,--no-as-needed -fopenmp    OpenMP's threads
 */
#ifndef {guard}
#define {guard}

#include <stdbool.h>
#include <stdint.h>

#ifndef KCOMPILE_OK
{statuses}
#define KCOMPILE_MESSAGE_SIZE {message_size}
#endif

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the function, and returns KCOMPILE_OK or another of the codes above, with its reason in the message.
 * Several threads may call it at once.
 *
 * Tensors are dense and in row-major order. A bool is 0 or 1, and float16 and bfloat16 are passed as their bits.
 * A result that is not wanted may be NULL. After a failure, what the call writes to holds arbitrary values.
{facts} */
int {run}(
{parameters}

/* Frees the memory that finished calls have kept for later ones. It may be called at any time. */
void {release}(void);

#ifdef __cplusplus
}}
#endif

#endif
"""
