"""What can be seen of autograd's graph from outside a compiled function is what eager builds."""

import random

import pytest
import torch
from torch import nn

import kcompile


def agree(run):
    """`run(wrap)` yields what it observes. Plays it in eager and compiled, from one seed."""
    seen = []
    for wrap in (lambda function: function), kcompile.compile:
        torch.manual_seed(0)
        seen.append(list(run(wrap)))
    assert seen[0]
    torch.testing.assert_close(seen[1], seen[0])


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def gradients(loss, tensors, **options):
    return torch.autograd.grad(loss, tensors, allow_unused=True, **options)


def edges(tensor):
    return [node for node, _ in tensor.grad_fn.next_functions]


def features_and_score(x, w):
    features = (x @ w).tanh()
    return features, features.square().sum(1)


def with_a_bypass(x, w):
    """The score reads the features, and also what they are made from, and `w` on both sides of them."""
    hidden = (x @ w).sin()
    features = hidden.exp()
    return features, ((features @ w) * hidden).sum(1)


class Doubled(torch.autograd.Function):
    """Its backward pass makes something of zeros."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 + 1


def through_a_function(x, w):
    features = Doubled.apply(x @ w)
    return features, (features @ w).sin().sum(1)


@pytest.mark.parametrize("model", [features_and_score, with_a_bypass, through_a_function])
def test_a_result_that_feeds_another_sees_the_whole_gradient(model):
    def run(wrap):
        function = wrap(model)
        for rows in (4, 5, 7):
            x, w = doubles(rows, 3), doubles(3, 3)
            features, score = function(x, w)
            features.retain_grad()
            features.register_hook(lambda gradient: gradient * 3)
            (score.sum() + features.abs().sum()).backward()
            yield features.grad, x.grad, w.grad

    agree(run)


@pytest.mark.parametrize("model", [features_and_score, with_a_bypass])
def test_gradients_between_results_to_the_third_order(model):
    def run(wrap):
        x, w = doubles(4, 3), doubles(3, 3)
        features, loss = wrap(model)(x, w)
        for _ in range(3):
            found = gradients(loss.sum(), (features, x, w), create_graph=True)
            yield found
            loss = sum(item.sin().sum() for item in found)

    agree(run)


def test_results_that_feed_each_other_under_transforms():
    def run(wrap):
        function, x, w = wrap(with_a_bypass), doubles(2, 4, 3), doubles(3, 3)

        def loss(x, w):
            features, score = function(x, w)
            return features.sum() * score.sum()

        yield torch.func.grad(loss, (0, 1))(x[0], w)
        yield gradients(torch.vmap(torch.func.grad(loss, 1), (0, None))(x, w).square().sum(), (x, w))

    agree(run)


def test_losses_that_share_nothing_saved_have_their_own_backward_passes():
    def run(wrap):
        x, a, b = doubles(5, 3), doubles(3), doubles(3)
        losses = wrap(lambda x: (((y := x + 1) @ a).tanh().mean(), (y * b).square().mean()))(x)
        for loss in losses:
            loss.backward()
            yield [item.grad if item.grad is None else item.grad.clone() for item in (x, a, b)]

    agree(run)


def test_a_loss_and_its_forces_are_one_node_and_one_backward_program():
    def potential(positions, k):
        energy = (k * positions.square()).sin().sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]

    arguments = doubles(4), doubles(4)
    energy, forces = kcompile.compile(potential)(*arguments)
    assert energy.grad_fn is forces.grad_fn
    assert str(kcompile.explain(potential, *arguments)).count("potential_backward:") == 1


def test_an_input_that_no_result_depends_on_has_no_edge():
    x, scale, unused = doubles(3), doubles(3), doubles(3)
    result = kcompile.compile(lambda x, scale, unused: (unused * 2, x * scale.detach())[1])(x, scale, unused)
    assert [node.variable for node in edges(result)] == [x]


def test_a_leaf_made_inside_collects_gradients():
    def split(x):
        boundary = x.cos().detach().requires_grad_()
        weight = nn.Parameter(x * 3)
        return boundary, weight, (boundary * weight).exp().sum()

    def run(wrap):
        function = wrap(split)
        for size in (4, 5, 6):
            boundary, weight, loss = function(torch.randn(size))
            yield boundary.is_leaf, weight.is_leaf, type(weight) is nn.Parameter, type(boundary) is torch.Tensor
            gradients(loss, boundary, create_graph=True)[0].sum().backward()
            yield boundary.grad, weight.grad

    agree(run)


def test_a_result_whose_leaf_stays_inside_is_no_leaf():
    def run(wrap):
        result = wrap(lambda x: x.detach().requires_grad_().sin())(torch.randn(3))
        result.add_(1).sum().backward()
        yield result.is_leaf, result.requires_grad

    agree(run)


def routed(x, a, b, c):
    encoded = a.exp()
    if x[0] > 0:
        y = x * encoded
    elif x[1] > 0:
        y = x * b
    else:
        y = x * b * c
    return y.sin().sum()


def halved(x, a, b, c):
    while x.max() > 0:
        x = x - (a.exp() if x[1] > 0 else b.exp())
    return (x * c).sin().sum()


@pytest.mark.parametrize("model", [routed, halved])
def test_what_a_path_does_not_use_gets_none(model):
    def run(wrap):
        function, weights = wrap(model), (doubles(2), doubles(2), doubles(2))
        for start in ([3.0, -1.0], [-1.0, 0.01], [-1.0, -1.0], [9.0, 0.01]):
            x = torch.tensor(start, dtype=torch.float64)
            yield gradients(function(x, *weights), weights)
            found = gradients(function(x, *weights), weights, create_graph=True)
            yield found, gradients(sum(item.square().sum() for item in found if item is not None), weights)

    agree(run)


@pytest.mark.parametrize("model", [routed, halved])
def test_a_hook_on_what_a_path_does_not_use_is_not_called(model):
    def run(wrap):
        function, weights, called = wrap(model), (doubles(2), doubles(2), doubles(2)), []
        for position, weight in enumerate(weights):
            weight.register_hook(lambda gradient, position=position: called.append(position))
        for start in ([3.0, -1.0], [-1.0, 0.01], [-1.0, -1.0]):
            function(torch.tensor(start, dtype=torch.float64), *weights).backward()
            yield sorted(called)

    agree(run)


def test_samples_take_their_own_paths_under_transforms():
    batch = torch.tensor([[3.0, -1.0], [-1.0, 2.0], [-1.0, -1.0]], dtype=torch.float64)
    weights, function = (doubles(2), doubles(2), doubles(2)), kcompile.compile(routed)
    expected = gradients(sum(routed(x, *weights) for x in batch), weights)
    dims = (0, None, None, None)
    torch.testing.assert_close(gradients(torch.vmap(function, dims)(batch, *weights).sum(), weights), expected)
    each = torch.vmap(torch.func.grad(function, (1, 2, 3)), dims)(batch, *weights)
    torch.testing.assert_close([item.sum(0) for item in each], expected)


def random_graph(seed):
    draw = random.Random(seed)
    unary, binary = [torch.sin, torch.tanh, torch.neg, torch.detach], [torch.add, torch.mul, torch.mul, torch.sub]
    steps = []
    for count in range(3, 11):
        op = draw.choice(draw.choice([unary, binary]))
        steps.append((op, [draw.randrange(max(count - 4, 0), count) for _ in range(1 if op in unary else 2)]))
    returned = [at for at in (*draw.sample(range(3, 10), 3), 10) if steps[at - 3][0] is not torch.detach]

    def function(*values):
        values = list(values)
        for op, operands in steps:
            values.append(op(*[values[at] for at in operands]))
        return [values[at] for at in returned]

    return function


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(6, 60))])
def test_random_graphs(seed):
    def run(wrap):
        inputs = doubles(3), doubles(3), doubles(3)
        results = [item for item in wrap(random_graph(seed))(*inputs) if item.requires_grad]
        yield len(results)
        for result in results:
            yield gradients(result.sum(), (*inputs, *results), retain_graph=True)
        if results:
            found = gradients(sum(results).square().sum(), (*inputs, *results), create_graph=True)
            yield found, gradients(sum(item.sin().sum() for item in found if item is not None), (*inputs, *results))

    agree(run)


def test_an_input_that_was_written_before_an_error_has_a_new_version():
    def step(x, index):
        x.add_(1)
        return x[index]

    x = torch.ones(4)
    loss = (doubles(4) * x).sum()
    with pytest.raises(IndexError):
        kcompile.compile(step)(x, torch.tensor([0, 9]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_cotangents_and_saved_tensors_without_memory():
    x, function = doubles(4), kcompile.compile(torch.sin)
    gradients(function(x), x, grad_outputs=torch.ones_like(x))  # later calls take the quick check
    (zeros,) = gradients(x.sgn().sum(), x)
    assert zeros._is_zerotensor() and not gradients(function(x), x, grad_outputs=zeros)[0].any()
    freed = torch.ones_like(x)
    freed.untyped_storage().resize_(0)
    with pytest.raises(kcompile.Error, match="has been freed"):
        gradients(function(x), x, grad_outputs=freed)
    result = function(x)
    x.untyped_storage().resize_(8)
    with pytest.raises(kcompile.Error, match="has been freed"):
        gradients(result, x, grad_outputs=torch.ones_like(result))


def test_the_nodes_of_a_call_are_freed_without_a_collection():
    function, x, w = kcompile.compile(with_a_bypass), doubles(4, 3), doubles(3, 3)
    function(x, w)
    before = x._use_count()
    for _ in range(3):
        function(x, w)
    assert x._use_count() == before


def block_and_stream(x, stream, w):
    stream = stream + x
    return (stream * w).tanh(), stream


def two_sums(x, w):
    return (x * w).sum(0), x.sum(1), w.sum()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("function", "count"), [(block_and_stream, 3), (two_sums, 2)])
def test_gradients_that_are_handed_on_as_views_are_right(function, count, dynamic):
    def run(wrap):
        wrapped = function if wrap is not kcompile.compile else wrap(function, dynamic=dynamic)
        for rows in 5, 9, 1, 0:
            inputs = [doubles(rows, 4) for _ in range(count)]
            results = wrapped(*inputs)
            seeds = [torch.randn_like(result) for result in results]
            yield gradients(results, inputs, grad_outputs=seeds, retain_graph=True)
            for result, seed in zip(results, seeds, strict=True):
                result.backward(seed, retain_graph=True)
                for tensor in inputs:
                    yield tensor.grad if tensor.grad is None else tensor.grad.add_(1).clone()
            yield seeds

    agree(run)


def test_gradients_between_nodes_are_not_copied():
    x, stream, w, seed = doubles(5, 4), doubles(5, 4), doubles(5, 4), torch.randn(5, 4, dtype=torch.float64)
    _, result = kcompile.compile(block_and_stream)(x, stream, w)
    assert {found.data_ptr() for found in gradients(result, (x, stream), grad_outputs=seed)} == {seed.data_ptr()}
    _, result, _ = kcompile.compile(two_sums)(x, w)
    assert gradients(result, x, grad_outputs=seed[:, 0])[0].stride() == (1, 0)
