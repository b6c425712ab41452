"""Ways to compare models and to watch them."""

import copy

import torch

import tegula


def accelerated(model, **options):
    return tegula.torch.accelerate(copy.deepcopy(model), **options)


def tokens(*shape):
    return torch.randint(2, 96, shape, generator=torch.Generator().manual_seed(1))


def error(found, expected):
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm())


def watched(function, *arguments, **named):
    """The result, and the names of our ops that ran."""
    with tegula.profile() as profile:
        result = function(*arguments, **named)
    return result, {record.op for record in profile.records}
