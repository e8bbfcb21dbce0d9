"""The contracts of ptq.kernels.block_ops, computed in float64 on any device."""

import torch


def normalize(x, norm):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.gain


def add_norm(residual, update, norm):
    total = residual if update is None else residual + update
    return total, normalize(total, norm).to(total.dtype)


def rope(q, k, v, head_norms, rotary, cache):
    dtype = q.dtype
    q, k, v = (x.unflatten(-1, (-1, cache.keys.shape[-1])).transpose(1, 2).double() for x in (q, k, v))
    if head_norms:
        q, k = map(normalize, (q, k), head_norms)

    def rotate(x):
        first, second = x.chunk(2, -1)
        return (x * rotary.cosines + torch.cat([-second, first], -1) * rotary.sines).to(dtype)

    cache.keys[:, :, rotary.positions[0]] = rotate(k)
    cache.values[:, :, rotary.positions[0]] = v.to(dtype)
    return rotate(q).transpose(1, 2).flatten(2)


def attend(queries, cache, position, scale):
    keys, values = (x[:, :, : int(position) + 1].double() for x in cache)
    grouped = queries.double().view(*keys.shape[:2], -1, keys.shape[-1])
    return ((grouped @ keys.mT * scale).softmax(-1) @ values).view_as(queries).to(queries.dtype)
