"""Models that others wrote, unchanged: outputs and gradients against eager, through both ways of compiling."""

import pytest
import torch
from benchmark.models import MODELS
from differential import assert_same, check

import kcompile

COMPILERS = {"kcompile.compile": kcompile.compile, "torch.compile": lambda m: torch.compile(m, backend="kcompile")}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo runs a function eagerly once it has seen too many variants of it."""
    torch.compiler.reset()


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name, make_model, make_arguments", MODELS, ids=[name for name, *_ in MODELS])
def test_outputs_and_gradients(name, make_model, make_arguments, compiler):
    model = make_model()
    compiled = COMPILERS[compiler](model)
    # The second graph has another size, which makes sizes dynamic.
    for scale in (0.02, 0.03):
        assert_same(model, compiled, *make_arguments(scale), target="cpu", grad=True)
    with torch.profiler.profile() as profile:
        compiled(*make_arguments(scale))
    assert any("_map_" in event.name for event in profile.events()), "no kernel ran"


def test_graph_layers_need_a_library_only_for_dense_products():
    for _, make_model, make_arguments in MODELS[:3]:
        calls = kcompile.explain(kcompile.compile(make_model()), *make_arguments(0.02)).library_calls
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


def test_llama_generates_from_padded_prompts_with_its_cache():
    import transformers

    sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **sizes)).eval()
    prompts, mask = torch.randint(3, 99, (2, 9)), torch.arange(9) >= torch.tensor([[3], [0]])
    options = dict(attention_mask=mask.long(), min_new_tokens=6, max_new_tokens=6, do_sample=False, pad_token_id=0)
    compiled = kcompile.compile(model)
    assert torch.equal(compiled.generate(prompts, **options), model.generate(prompts, **options))
    assert 1 <= kcompile.compilations(compiled) <= 3
