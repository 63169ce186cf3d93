"""Models that others wrote, unchanged: outputs and gradients against eager, through both ways of compiling."""

import pytest
import torch
import train_mace
from benchmark.models import IN_FLOAT64, MODELS, SMALL, TINY_MACE
from benchmark.streams import MOST_COMPILATIONS
from differential import assert_same, check

import kcompile
from kcompile.compare import tensors

COMPILERS = {"kcompile.compile": kcompile.compile, "torch.compile": lambda m: torch.compile(m, backend="kcompile")}
GRAPH_LAYERS = ["GCNConv", "SAGEConv", "GATConv"]
# The classifiers among the whole models take graph layers through `kcompile.compile`.
FIXED = [(name, "torch.compile") for name in GRAPH_LAYERS] + [(name, "kcompile.compile") for name in ("GPT-2", "Llama")]
FIXED += [pytest.param(name, "torch.compile", marks=pytest.mark.large) for name in ("GPT-2", "Llama")]


def shapes(args):
    """Those of all tensors among the arguments, and inside a PyG batch."""
    plain = [arg.to_dict() if hasattr(arg, "to_dict") else arg for arg in args]
    return tuple(tensor.shape for tensor in tensors(plain))


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo runs a function eagerly once it has seen too many variants of it."""
    torch.compiler.reset()


SLOW = ("mace", "dimenet", "schnet", "fem_solve", "rgcn", "dlrm", "mpm", "edgeconv", "schnet_md")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.large] if name in SLOW else [])
        for name, model in MODELS.items()
        if model.family == "models"
    ],
)
def test_a_stream_of_changing_sizes(name, request):
    scale, sizes = SMALL[name]
    torch.set_default_dtype(torch.float64 if name in IN_FLOAT64 else torch.float32)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    model = MODELS[name].build(**sizes)
    compiled, seen = kcompile.compile(model), set()
    while len(seen) < MOST_COMPILATIONS + 2:
        args = MODELS[name].inputs(scale)
        seen.add(shapes(args))
        assert_same(model, compiled, *args, target="cpu", grad=getattr(model, "training", True))
    assert 1 <= kcompile.compilations(compiled) <= MOST_COMPILATIONS


@pytest.mark.large
def test_the_example_trains_mace(capsys):
    train_mace.main(steps=5, scale=0.3, **TINY_MACE)
    assert "A step takes" in capsys.readouterr().out


@pytest.mark.parametrize("name, compiler", FIXED)
def test_modules(name, compiler):
    model = MODELS[name].build()
    compiled = COMPILERS[compiler](model)
    # The second graph has another size, which makes sizes dynamic.
    for scale in (0.02, 0.03):
        assert_same(model, compiled, *MODELS[name].inputs(scale), target="cpu", grad=True)
    with torch.profiler.profile() as profile:
        compiled(*MODELS[name].inputs(scale))
    assert any("_map_" in event.name or "_tiles_" in event.name for event in profile.events()), "no kernel ran"


@pytest.mark.parametrize("name", GRAPH_LAYERS)
def test_graph_layers_need_a_library_only_for_dense_products(name):
    calls = kcompile.explain(kcompile.compile(MODELS[name].build()), *MODELS[name].inputs(0.02)).library_calls
    assert {call.name for call in calls} <= {"aten.mm.default", "aten.addmm.default"}


def test_attention_over_edges_with_features_and_dropout():
    from torch_geometric.nn import GATConv

    arguments = torch.randn(30, 8), torch.randint(30, (2, 100)), torch.randn(100, 3)
    layer, options = GATConv(8, 4, heads=2, edge_dim=3, dropout=0.2), {"return_attention_weights": True}
    check(layer, *arguments, kwargs=options, target="cpu", grad=True, strict=False)


def test_a_lazy_layer_must_have_run_once():
    from torch_geometric.nn import SAGEConv

    layer, arguments = SAGEConv(-1, 4), (torch.randn(30, 8), torch.randint(30, (2, 100)))
    with pytest.raises(kcompile.CompileError, match="Call a lazy module once"):
        kcompile.compile(layer)(*arguments)
    layer(*arguments)
    check(layer, *arguments, target="cpu", grad=True, strict=False)


@pytest.mark.large
def test_llama_generates_from_padded_prompts_with_its_cache():
    import transformers

    sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **sizes)).eval()
    prompts, mask = torch.randint(3, 99, (2, 9)), torch.arange(9) >= torch.tensor([[3], [0]])
    options = dict(attention_mask=mask.long(), min_new_tokens=6, max_new_tokens=6, do_sample=False, pad_token_id=0)
    compiled = kcompile.compile(model)
    assert not kcompile.explain(compiled, prompts).eager_calls
    assert torch.equal(compiled.generate(prompts, **options), model.generate(prompts, **options))
    assert 1 <= kcompile.compilations(compiled) <= 3
