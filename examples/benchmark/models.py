"""Other people's models, from PyTorch Geometric and transformers, with random weights."""

from functools import partial

import torch


def _graph_layer(name, **options):
    import torch_geometric.nn

    return getattr(torch_geometric.nn, name)(in_channels=64, **options)


def _graph(scale):
    nodes, edges = max(2, round(10_000 * scale)), max(2, round(100_000 * scale))
    return torch.randn(nodes, 64), torch.randint(nodes, (2, edges))


class _Logits(torch.nn.Module):
    def __init__(self, model_type, **config):
        import transformers

        super().__init__()
        sizes = dict(vocab_size=1024, hidden_size=128, num_hidden_layers=2, num_attention_heads=4)
        config = transformers.AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=0, **sizes, **config)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def _tokens(scale):
    return (torch.randint(1024, (max(1, round(8 * scale)), 128)),)


MODELS = [
    ("GCNConv", partial(_graph_layer, "GCNConv", out_channels=64), _graph),
    ("SAGEConv", partial(_graph_layer, "SAGEConv", out_channels=64), _graph),
    ("GATConv", partial(_graph_layer, "GATConv", out_channels=16, heads=4), _graph),
    ("GPT-2", partial(_Logits, "gpt2"), _tokens),
    ("Llama", partial(_Logits, "llama", intermediate_size=352), _tokens),
]
