"""Derivatives of a function that may write to its arguments, for comparing a kernel with its plain Python."""

import torch
from device_slips import mark


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def pure(function, is_traced=False):
    """The function of copies of its arguments. It gives its float results, and then what those copies have become."""

    def run(*args):
        copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        result = function(*(copies if is_traced else mark(copies)))
        return tuple(filter(is_float, (*(result if isinstance(result, tuple) else [result]), *copies)))

    return run


def leaves(args):
    return [arg.clone().requires_grad_() if is_float(arg) else arg for arg in args]


def derivatives(function, args, order):
    """The results, the gradients of a loss that is made of them, those of a loss that is made of these, and so on."""
    args = leaves(args)
    found = [pure(function)(*args)]
    for left in reversed(range(order)):
        phases = (torch.arange(x.numel(), device=x.device).view(x.shape) + n for n, x in enumerate(found[-1]))
        loss = sum(torch.sin(x + phase).sum() for x, phase in zip(found[-1], phases, strict=True))
        inputs = list(filter(is_float, args))
        loss = loss + 0 * inputs[0].sum()
        found.append(torch.autograd.grad(loss, inputs, create_graph=left > 0, materialize_grads=True))
    return found
