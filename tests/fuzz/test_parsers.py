"""Our parsers, on damaged and random text: each either accepts it, or refuses it with its own error."""

import contextlib

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kcompile
from kcompile.backends.simulator import parser
from kcompile.backends.simulator.faults import InvalidPtx

seeded = settings(derandomize=True, database=None, deadline=None)

NOTATIONS = [
    "y[i,j] = x[i+a, 2*j+b] * k[a,b]",
    "s = x[i,j] * log(x[j,i]) if n > i else k[0,0] |> sqrt",
    "x[at[e], f] += k[clamp(e-n), wrap(f)]",
    "y[i+a] = x[pad(i, 2), at[a]] / len(k), a in range(-1, x.shape[1])",
]

PTX = """.version 7.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 data, .param .f32 factor) .maxntid 128, 1, 1
{
    .reg .pred %p<2>; .reg .b32 %r<3>; .reg .f32 %f<4>; .reg .b64 %rd<4>;
    .shared .align 4 .b8 tile[512];
    ld.param.u64 %rd1, [data];
    mov.u32 %r1, %tid.x;
    setp.ge.u32 %p1, %r1, 0x40;
    @%p1 bra DONE;
    ld.global.v2.f32 {%f1, %f2}, [%rd1+8];
    mul.rn.f32 %f3, %f1, 0f40000000;
    st.global.f32 [%rd1+-4], %f3;
DONE:
    ret;
}"""


@st.composite
def damaged(draw, samples, pieces):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start] + draw(st.sampled_from(pieces) | st.text(max_size=2)) + text[start + draw(st.integers(0, 6)) :]
        )
    return text


@settings(seeded, max_examples=300)
@given(damaged(["f32[1024,64]", "i64[E]", "bool[]"], [*"[],- ", "0", "9" * 30, "N", "f16"]))
def test_specs(text):
    with contextlib.suppress(kcompile.CompileError):
        spec = kcompile.spec(text)
        assert all(size.isidentifier() if isinstance(size, str) else size >= 0 for size in spec.sizes)


@settings(seeded, max_examples=400)
@given(damaged(NOTATIONS, [*"[](),+-*/%=_ijaxkn01", "", "**", "//", "|>", "x[i,j]", "at[i]", "pad(", "-1", ".5"]))
def test_index_notation(text):
    operands = {"x": torch.ones(5, 5), "k": torch.ones(2, 2), "at": torch.tensor([0, 1]), "n": 1}
    with contextlib.suppress(kcompile.CompileError):
        compiled = kcompile.indexed(text)
        used = {name: operand for name, operand in operands.items() if name in compiled.notation.names}
        assert "host.func" in kcompile.emit(compiled, "loops", **used)


@settings(seeded, max_examples=500)
@given(damaged([PTX], [*"{}[](),;.%@<>+-", "", "0f", "0x", ".reg", ".entry", "//", "/*"]))
@example(PTX.replace(".b32", ".xb32"))
def test_ptx(text):
    with contextlib.suppress(InvalidPtx):
        assert isinstance(parser.parse(text), parser.Module)
