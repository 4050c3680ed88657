"""What tf_embag must compute, in plain float64 NumPy. It shares no code with the package.

Bag `b` holds `ids[splits[b]:splits[b + 1]]`. An id that is the padding or that names no row is
left out, as with `out_of_range="skip"`.
"""

import numpy as np

NO_ID = -(2**31)


def pool(table, ids, splits, weights=None, *, combiner="mean", **options):
    """Gives `[bags, width]`, or `[ids, width]` with `combiner=None`."""
    kept, rows, weights = _gather(table, ids, weights, **options)
    weighted = weights[:, None] * rows
    if combiner is None:
        return weighted
    pooled = np.zeros((len(splits) - 1, rows.shape[1]))
    for bag, members in _bags(splits, kept):
        if combiner == "max":
            pooled[bag] = weighted[members].max(axis=0)
        elif divisor := _divisor(weights[members], combiner):
            pooled[bag] = weighted[members].sum(axis=0) / divisor
    return pooled


def gradients(
    table, ids, splits, weights, upstream, *, combiner="mean", scale_grad_by_freq=False, **options
):
    """Gives the dense gradients of `sum(pool(...) * upstream)`: the table's and the weights'."""
    ids, upstream = np.asarray(ids, np.int64), np.asarray(upstream, np.float64)
    kept, rows, weights = _gather(table, ids, weights, **options)
    weighted = weights[:, None] * rows
    to_weighted = np.zeros_like(rows)
    through_divisor = np.zeros_like(weights)
    if combiner is None:
        to_weighted[kept] = upstream[kept]
    else:
        for bag, members in _bags(splits, kept):
            if combiner == "max":
                winners = members[weighted[members].argmax(axis=0)]
                to_weighted[winners, np.arange(rows.shape[1])] = upstream[bag]
            elif divisor := _divisor(weights[members], combiner):
                to_weighted[members] = upstream[bag] / divisor
                slope = {"sum": 0, "mean": 1, "sqrtn": weights[members] / divisor}[combiner]
                total = weighted[members].sum(axis=0)
                through_divisor[members] = -slope * (upstream[bag] @ total) / divisor**2

    to_table = np.zeros(np.shape(table))
    np.add.at(to_table, ids[kept], (weights[:, None] * to_weighted)[kept])
    if options.get("max_norm") is not None:
        for row in np.unique(ids[kept]):
            to_table[row] = _clip_gradient(
                table[row], to_table[row], options["max_norm"], options.get("norm_type", 2.0)
            )
    if scale_grad_by_freq:
        to_table /= np.maximum(np.bincount(ids[kept], minlength=len(table)), 1)[:, None]
    with np.errstate(invalid="ignore"):  # a table may hold infinities
        return to_table, (to_weighted * rows).sum(axis=1) + through_divisor


def clip(rows, max_norm, norm_type=2.0):
    rows = np.asarray(rows, np.float64)
    norms = np.linalg.norm(rows, norm_type, axis=-1, keepdims=True)
    return rows * (max_norm / np.maximum(norms, max_norm))


def _clip_gradient(row, upstream, max_norm, norm_type):
    row = np.asarray(row, np.float64)
    norm = np.linalg.norm(row, norm_type)
    if norm <= max_norm:
        return upstream
    if norm_type == np.inf:
        slope = np.sign(row) * (np.arange(len(row)) == np.abs(row).argmax())
    else:
        slope = np.sign(row) * (np.abs(row) / norm) ** (norm_type - 1)
    return max_norm / norm * (upstream - (upstream @ row) / norm * slope)


def _gather(table, ids, weights, padding_idx=None, max_norm=None, norm_type=2.0):
    """Gives which ids count, and a row and a weight for each id: zeros for those left out."""
    table, ids = np.asarray(table), np.asarray(ids, np.int64)
    kept = (ids >= 0) & (ids < len(table))
    if padding_idx is not None:
        kept &= ids != padding_idx % len(table)
    rows = np.zeros((len(ids), table.shape[1]))
    rows[kept] = table[ids[kept]]
    if max_norm is not None:
        rows = clip(rows, max_norm, norm_type)
    weights = np.ones(len(ids)) if weights is None else np.asarray(weights, np.float64)
    return kept, rows, np.where(kept, weights, 0)


def _bags(splits, kept):
    """Yields each bag that has ids that count, with their positions."""
    for bag in range(len(splits) - 1):
        members = splits[bag] + np.flatnonzero(kept[splits[bag] : splits[bag + 1]])
        if len(members):
            yield bag, members


def _divisor(weights, combiner):
    return {"sum": 1, "mean": weights.sum(), "sqrtn": np.sqrt(weights @ weights)}[combiner]


class RowOptimizer:
    """Trains `self.table` by a rule of `RULES`, with Keras's argument names and defaults.

    A row whose gradient is all zero is untouched: it and its slots stay as they are.
    """

    def __init__(self, name, table, learning_rate, weight_decay=None, **settings):
        self.table = np.array(table, np.float64)
        self.slots = [{} for _ in self.table]
        self.steps = 0
        self.rule, self.learning_rate, self.settings = RULES[name], learning_rate, settings
        self.weight_decay = 0.004 if name == "AdamW" and weight_decay is None else weight_decay

    def apply(self, gradient, row_l2=0.0):
        """Takes one step with a dense gradient."""
        rate = self.learning_rate
        self.steps += 1
        for row in np.flatnonzero(np.any(gradient != 0, axis=1)):
            decayed = self.table[row] * (1 - rate * (self.weight_decay or 0))
            whole = gradient[row] + 2 * row_l2 * self.table[row]
            self.table[row] = self.rule(
                decayed, whole, self.slots[row], rate, self.steps, **self.settings
            )


def _sgd(row, gradient, slots, rate, step, momentum=0.0, nesterov=False):
    velocity = slots["momentum"] = slots.get("momentum", 0) * momentum - rate * gradient
    return row + (velocity * momentum - rate * gradient if nesterov else velocity)


def _adagrad(row, gradient, slots, rate, step, initial_accumulator_value=0.1, epsilon=1e-7):
    slots["accumulator"] = slots.get("accumulator", initial_accumulator_value) + gradient**2
    return row - rate * gradient / np.sqrt(slots["accumulator"] + epsilon)


def _rowwise(row, gradient, slots, rate, step, initial_accumulator_value=0.1, epsilon=1e-7):
    before = slots.get("accumulator", initial_accumulator_value)
    slots["accumulator"] = before + np.mean(gradient**2)
    return row - rate * gradient / (np.sqrt(slots["accumulator"]) + epsilon)


def _adam(row, gradient, slots, rate, step, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False):
    mean = slots["momentum"] = beta_1 * slots.get("momentum", 0) + (1 - beta_1) * gradient
    square = slots["velocity"] = beta_2 * slots.get("velocity", 0) + (1 - beta_2) * gradient**2
    if amsgrad:
        square = slots["velocity_hat"] = np.maximum(slots.get("velocity_hat", 0), square)
    unbiased_rate = rate * np.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    return row - unbiased_rate * mean / (np.sqrt(square) + epsilon)


def _ftrl(
    row,
    gradient,
    slots,
    rate,
    step,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
    beta=0.0,
):
    before = slots.get("accumulator", initial_accumulator_value)
    after = slots["accumulator"] = before + gradient**2
    growth = (after**-learning_rate_power - before**-learning_rate_power) / rate
    shrunk = gradient + 2 * l2_shrinkage_regularization_strength * row
    linear = slots["linear"] = slots.get("linear", 0) + shrunk - growth * row
    quadratic = (after**-learning_rate_power + beta) / rate + 2 * l2_regularization_strength
    excess = np.sign(linear) * np.maximum(np.abs(linear) - l1_regularization_strength, 0)
    return -excess / quadratic


RULES = {
    "SGD": _sgd,
    "Adagrad": _adagrad,
    "RowwiseAdagrad": _rowwise,
    "Adam": _adam,
    "AdamW": _adam,
    "Ftrl": _ftrl,
}


def dequantize(packed, mode, width):
    """Reads rows in PyTorch's layout: the codes, then a scale and a minimum."""
    code_bytes, scale_type = (width, "<f4") if mode == "int8" else ((width + 1) // 2, "<f2")
    codes = packed[:, :code_bytes]
    if mode == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(packed), -1)[:, :width]
    scale, minimum = packed[:, code_bytes:].copy().view(scale_type).astype(np.float64).T
    return codes * scale[:, None] + minimum[:, None]
