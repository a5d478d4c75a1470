"""A regression model that fits in milliseconds, and the comparison of two such fits on held-out episodes."""

import torch
from torch import Tensor

CONDITIONS = 4  # the most in one rule
CUTS = 12  # the thresholds to choose from, for each input
PRIOR = 5.0  # Each rule is also fitted to this many zeros, so that none rests on a single step.
SHRINKAGE = 0.6  # the share of each rule's effect that is used
MOST_DEVIATIONS = 5.0
NEIGHBOURS = 5


def _standardised(inputs: Tensor, queries: Tensor) -> Tensor:
    """The rows of both, end to end."""
    rows = (torch.cat([inputs, queries]) - inputs.mean(0)) / (inputs.std(0) + 1e-6 * inputs.abs().amax(0) + 1e-12)
    return rows.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)


def _ridge(rows: Tensor, targets: Tensor) -> Tensor:
    """Predictions for all standardised `rows`, of which the first have `targets`."""
    known, mean = rows[: len(targets)], targets.mean(0)
    gram = known.T @ known + 0.01 * len(known) * torch.eye(known.shape[1])
    return rows @ torch.linalg.solve(gram, known.T @ (targets - mean)) + mean


def linear_residuals(inputs: Tensor, targets: Tensor) -> Tensor:
    """What a ridge regression on (rows, features) `inputs` leaves of (rows, outputs) `targets`."""
    return targets - _ridge(_standardised(inputs, inputs[:0]), targets)


def rule_predictions(inputs: Tensor, targets: Tensor, queries: Tensor, rules: int) -> Tensor:
    """Fits (rows, outputs) `targets` to (rows, features) `inputs`, and predicts them for `queries`.

    The model is a ridge regression with boosted rules on top, such as "0.05 < x < 0.15 and y < 0.1 adds 3". A rule
    finds a small region from a few dozen steps, where a network would need thousands of updates.
    """
    count, rows = len(inputs), _standardised(inputs, queries)
    fitted = _ridge(rows, targets)
    errors = ((targets - fitted[:count]) / (targets.std(0) + 1e-12)).square().sum(1)
    conditions, fitted = _conditions(rows, errors), fitted.T.contiguous()
    known = conditions[:, :count].T
    for _ in range(rules):  # Each output grows a rule of its own, one condition at a time.
        residuals, inside = targets.T - fitted[:, :count], torch.ones_like(fitted)
        for _ in range(CONDITIONS):
            sums = torch.cat([residuals * inside[:, :count], inside[:, :count]]) @ known
            totals, sizes = torch.cat([sums, sums[:, -1:] - sums], dim=1).chunk(2)  # each condition, then its opposite
            values = totals / (sizes + PRIOR)
            best = (values * totals).argmax(1, keepdim=True)
            inside *= (conditions[best[:, 0] % len(conditions)] - (best >= len(conditions)).float()).abs()
        fitted += SHRINKAGE * inside * values.gather(1, best)
    return fitted.T[count:].clamp(*targets.aminmax(dim=0))


def _conditions(rows: Tensor, errors: Tensor) -> Tensor:
    """(conditions, rows) flags of "feature ≤ threshold". The last condition always holds, which ends a rule.

    The thresholds are quantiles, and lie densest among the rows with large `errors`.
    """
    weights = (errors + errors.mean() / 4 + 1e-12).cumsum(0)
    ranked = rows[torch.searchsorted(weights, torch.linspace(0, 0.999, 200) * weights[-1])].sort(0).values
    cuts = ranked[torch.linspace(10, 189, CUTS).long()]
    return torch.cat([(rows.T.contiguous() <= cuts[:, :, None]).flatten(0, 1), torch.ones(1, len(rows))])


def held_out_predictions(inputs: Tensor, targets: Tensor, queries: Tensor, episodes: Tensor, rules: int) -> Tensor:
    """`rule_predictions` for each row of `queries`, by a fit to the other half of the numbered `episodes`."""
    predicted = torch.empty_like(targets)
    for held_out in (episodes % 2 == 0, episodes % 2 == 1):
        predicted[held_out] = rule_predictions(inputs[~held_out], targets[~held_out], queries[held_out], rules)
    return predicted


def nearest_predictions(inputs: Tensor, targets: Tensor, queries: Tensor, episodes: Tensor) -> Tensor:
    """For each row of `queries`, the mean target of the nearest `inputs` from other episodes than its own."""
    distances = torch.cdist(queries, inputs).masked_fill(episodes[:, None] == episodes, torch.inf)
    return targets[distances.topk(NEIGHBOURS, largest=False).indices].mean(1)


def sure_gain(errors: Tensor, smaller_errors: Tensor, episodes: Tensor) -> Tensor:
    """By how much the mean square of (rows, outputs) `errors` exceeds that of the others, less two standard errors.

    The standard error is estimated over episodes, since the steps of one are alike.
    """
    gains = errors.square() - smaller_errors.square()
    sums = gains.new_zeros(int(episodes.max()) + 1, gains.shape[1]).index_add_(0, episodes, gains)
    return (sums.sum(0) - 2 * (sums - sums.mean(0)).norm(dim=0)) / len(gains)
