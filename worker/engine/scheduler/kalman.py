"""A Kalman filter that learns, from one timing after another, the terms of

    seconds = scale * (features . weights)

The scale is a term of its own because a machine that gets busy or hot slows all passes alike. Errors are
relative, so a timing of 10 ms teaches as much as one of 10 s.
"""

import math

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# Standard deviations, as fractions of the value:
_NOISE = 0.04  # of one timing on a quiet machine
_SCALE_PRIOR = 1.5  # of the first guess at the scale, which comes from one cold pass
_SCALE_DRIFT = 0.02  # from one timing to the next. It follows a change of load within about three timings
_WEIGHT_DRIFT = 0.01  # at each call of `age`. Without it, an early mistake would never be unlearnt
# One timing must not undo what many have shown, so its error is clipped. Any other program can hold up a
# pass, while a quick one more often shows that the estimate was wrong.
_SLOW = 0.25  # the logarithm of a timing over its estimate: the limit where the estimate is well known
_SLOW_ERRORS = 2  # the limit elsewhere, in standard errors
_QUICK_OVER_SLOW = 3  # the limit for a quick timing, over that for a slow one


class KalmanFilter:
    def __init__(self, scale: float, weights: Vector, covariance: Vector, floors: Vector) -> None:
        """Start from guesses. No weight will go below its floor."""
        self.scale, self.weights, self._floors = scale, weights, floors
        self._covariance = np.pad(covariance, (1, 0))  # of the scale's logarithm, and then the weights
        self._covariance[0, 0] = _SCALE_PRIOR**2

    def predict(self, features: Vector) -> float:
        return self.scale * float(features @ self.weights)

    def standard_error(self, features: Vector, over: Vector | None = None) -> float:
        """The relative error of a prediction, or of its ratio to another."""
        gradient = self._gradient(features) - (0 if over is None else self._gradient(over))
        return math.sqrt(max(0.0, gradient @ self._covariance @ gradient))

    def age(self) -> None:
        """Grow less sure of each weight, up to an error as large as itself. An exact one stays exact."""
        variances = np.einsum("ii->i", self._covariance)[1:]  # a view of the diagonal
        variances += _WEIGHT_DRIFT**2 * np.maximum(0, self.weights**2 - variances) * (variances > 0)

    def update(self, features: Vector, seconds: float) -> None:
        self._covariance[0, 0] += _SCALE_DRIFT**2
        gradient = self._gradient(features)
        spread = self._covariance @ gradient
        variance = gradient @ spread + _NOISE**2
        limit = max(_SLOW, _SLOW_ERRORS * math.sqrt(variance))
        error = min(max(math.log(seconds / self.predict(features)), -_QUICK_OVER_SLOW * limit), limit)
        step = spread * (error / variance)
        # The step is in the prediction's logarithm, but the prediction is linear in the weights.
        if change := gradient[1:] @ step[1:]:
            step[1:] *= math.expm1(change) / change
        self._move(step)
        self._covariance -= np.outer(spread, spread) / variance
        self._raise_to_floors()

    def _raise_to_floors(self) -> None:
        """Raise each weight that is too low, and move the others so that they still explain the timings."""
        for index in np.flatnonzero(self.weights < self._floors):
            if (shortfall := self._floors[index] - self.weights[index]) > 0:
                column = self._covariance[:, index + 1]
                self._move(column * (shortfall / column[index + 1]))
        np.maximum(self.weights, self._floors, out=self.weights)

    def _move(self, step: Vector) -> None:
        self.scale *= math.exp(step[0])
        self.weights += step[1:]

    def _gradient(self, features: Vector) -> Vector:
        """Of the prediction's logarithm, in the order of the covariance."""
        return np.concatenate(([1.0], features / (features @ self.weights)))
