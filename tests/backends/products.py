"""Matrix products as users write them, for the tests that run them and those that read their assembly."""

import tegula.tile as ct

Size = ct.Constant[int]


@ct.kernel
def matmul(out: ct.Partition, x, y, depth: Size):
    (row, column), (rows, columns) = out.index, out.tile_shape
    acc = ct.zeros((rows, columns), out.dtype)
    for k in range(ct.num_tiles(x, 1, (rows, depth))):
        acc = ct.mma(ct.load(x, (row, k), (rows, depth)), ct.load(y, (k, column), (depth, columns)), acc)
    out.store(acc)


@ct.kernel
def nibble_matmul(out: ct.Partition, x, x_scale, planes, y_scale, table, depth: Size, group: Size):
    """`planes` is [K/8, N, 4]: a byte holds one code of a quad, and the same code of the next quad."""
    (row, column), (rows, columns) = out.index, out.tile_shape
    acc = ct.zeros((rows, columns), ct.float32)
    for k in range(ct.num_tiles(x, 1, (rows, depth))):
        codes = ct.bit_fields(ct.load(planes, (k, column, 0), (depth // 8, columns, 4)), 4, axis=1)
        if table is not None:
            codes = ct.lookup(ct.load(table, (0,), (16,)), codes)
        acc = ct.mma_scaled(
            ct.load(x, (row, k), (rows, depth)),
            ct.load(x_scale, (row, k), (rows, depth // group)),
            ct.permute(codes, (0, 1, 3, 2)).reshape((depth, columns)),
            ct.load(y_scale, (k, column), (depth // group, columns)),
            acc,
        )
    out.store(acc)
