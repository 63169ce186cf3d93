"""Where traced tensors live: scopes, storages and aliases. This is the state that makes mutation functional."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from kcompile.trace.graph import Meta, Node, Value
from kcompile.trace.private import without_torch_function
from kcompile.trace.views import View


@dataclass(eq=False)
class Storage:
    """Memory that traced tensors share. `value` is what its root tensor holds now."""

    scope: Scope
    root: torch.Tensor
    meta: Meta
    offset: Any
    value: Value
    writes: int = 0
    # A branch or loop can leave a result that is another tensor on some paths only. A write to either spoils the other.
    possible_aliases: dict[Storage, None] = field(default_factory=dict)
    may_be_a_view: bool = False  # of one of those
    spoiled: Exception | None = None
    on_first_read: Callable[[], None] | None = None


@dataclass(eq=False)
class Alias:
    """A traced tensor: a chain of views from its storage's root, and its value as of a number of writes."""

    tensor: torch.Tensor  # held, so that its id stays its own
    storage: Storage
    chain: tuple[View, ...] = ()
    value: Value | None = None
    writes: int = -1


@dataclass(eq=False)
class Input:
    """A tensor that enters a scope.

    The traced code sees `tensor`. Gradients are taken with respect to `leaf`, of which it is a free copy where
    autograd would forbid writing to a leaf.
    """

    outer: torch.Tensor | None
    leaf: torch.Tensor
    tensor: torch.Tensor
    value: Value
    storage: Storage
    history: Any  # the `grad_fn` that `tensor` began with

    @property
    def has_new_history(self) -> bool:
        with without_torch_function():
            return self.tensor.grad_fn is not self.history


@dataclass(eq=False)
class Scope:
    """The function being traced, or one arm of a branch, or a loop's body."""

    parent: Scope | None
    inputs: list[Input] = field(default_factory=list)
    adopted: dict[int, Input] = field(default_factory=dict)  # by the id of the outer tensor
    views: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # outer views, each with its twin taken in here
    effects: list[Node] = field(default_factory=list)
    definitions: dict[sympy.Symbol, Node] = field(default_factory=dict)
    repeatable: dict[Hashable, Node] = field(default_factory=dict)  # by `repeats.key`
    counts: dict[Value, Any] = field(default_factory=dict)  # how many elements each mask selects
    differentiated: Set[int] = frozenset()  # the ids of outer tensors that enter as needing a gradient, regardless
    closed: bool = False  # its inputs are final

    def outer_of(self, tensor: Any) -> Any:
        """The tensor outside that this one stands in for, or else itself."""
        pairs = [*((entry.outer, entry.tensor) for entry in self.adopted.values()), *self.views.values()]
        return next((outer for outer, inner in pairs if inner is tensor), tensor)
