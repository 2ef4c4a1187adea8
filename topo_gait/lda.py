"""Closed-form PCA + LDA on NumPy or JAX arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from reid_core.errors import require
from topo_gait.arrays import Array, compute_class_means, get_array_namespace, multiply_matrices
from topo_gait.estimators import Transformer

# The PCA dimension's upper bound, as a fraction of the within-class degrees of freedom. Closer to
# 1, the covariance's smallest eigenvalues approach zero, and whitening amplifies noise. The paper's
# 200 components for 369 degrees of freedom are within the bound.
_MAX_DIMENSION_FRACTION = 0.55


@dataclass(eq=False)
class LDA(Transformer):
    """Linear discriminant analysis (Fisher, 1936), scaled to unit within-class variance.

    The Euclidean distance after `transform` is the paper's learned Mahalanobis distance.

    Args:
        pca_components: The number of principal components to keep before LDA, or `None` for all.
            It is reduced if there are too few samples to support it.
        shrinkage: From 0 to 1, the weight with which the within-class covariance is interpolated
            towards the multiple of the identity that has the same trace.

    Attributes:
        mean_: `(d,)` mean of the training samples.
        projection_: `(d, k)` discriminant directions, the strongest first. `k` is less than the
            number of classes.
        pca_components_: The number of principal components that were kept.

    >>> x = np.array([[0.0, 0], [0.1, 5], [0, 9], [1, 1], [1.1, 4], [1, 8]])
    >>> LDA().fit_transform(x, ["a", "a", "a", "b", "b", "b"]).shape
    (6, 1)
    """

    pca_components: int | None = None
    shrinkage: float = 0.0

    def fit(self, x: Array, y: ArrayLike) -> Self:
        """Fits the projection.

        Args:
            x: `(n, d)` samples, as a NumPy or JAX array.
            y: `(n,)` class labels.

        Returns:
            This estimator.
        """
        require(y is not None, "LDA requires y to be passed, but the target y is None")
        x = _validate_samples(x)
        classes = np.unique(np.asarray(y), return_inverse=True)[1]
        self._check_fit_arguments(x, classes)
        sample_count, feature_count = x.shape
        self.n_features_in_: int = feature_count
        self.mean_ = x.mean(axis=0)
        centred = x - self.mean_
        dimension, shrinkage = self._choose_dimension_and_shrinkage(
            sample_count, feature_count, int(classes.max()) + 1
        )
        if dimension == feature_count <= sample_count:
            self.pca_components_ = dimension
            self.projection_ = _compute_discriminants(centred, classes, shrinkage, dimension)
            return self
        axes = compute_principal_axes(centred, dimension)[1]
        self.pca_components_ = axes.shape[1]
        components = multiply_matrices(centred, axes)
        discriminants = _compute_discriminants(components, classes, shrinkage, dimension)
        self.projection_ = multiply_matrices(axes, discriminants)
        return self

    def transform(self, x: Array) -> Array:
        """Returns the `(n, k)` projections of the `(n, d)` samples `x`."""
        projection = self._get_projection()
        samples = _validate_samples(x)
        require(
            samples.shape[1] == self.n_features_in_,
            f"X has {samples.shape[1]} features, but LDA is expecting {self.n_features_in_} "
            "features as input",
        )
        return self._wrap_output(multiply_matrices(samples - self.mean_, projection), x)

    def fit_transform(self, x: Array, y: ArrayLike) -> Array:
        """Calls `fit`, and returns the `(n, k)` projections of the same samples."""
        return self.fit(x, y).transform(x)

    def _get_projection(self) -> Array:
        require(hasattr(self, "projection_"), "this LDA is not fitted yet: call fit first")
        return self.projection_

    def _list_feature_names(self) -> list[str]:
        return [f"lda{index}" for index in range(self._get_projection().shape[1])]

    def _choose_dimension_and_shrinkage(
        self, sample_count: int, feature_count: int, class_count: int
    ) -> tuple[int, float]:
        dimension = min(feature_count, self.pca_components or feature_count)
        degrees_of_freedom = sample_count - class_count
        if self.shrinkage:
            return dimension, self.shrinkage
        # Without shrinkage, the within-class covariance has at most `degrees_of_freedom` non-zero
        # eigenvalues. If those are too few to separate the classes, it is taken to be isotropic.
        if degrees_of_freedom < min(dimension, class_count - 1):
            return dimension, 1.0
        return min(dimension, max(int(_MAX_DIMENSION_FRACTION * degrees_of_freedom), 1)), 0.0

    def _check_fit_arguments(self, x: Array, classes: np.ndarray) -> None:
        require(0 <= self.shrinkage <= 1, f"shrinkage must be from 0 to 1, got {self.shrinkage}")
        require(
            self.pca_components is None or self.pca_components > 0,
            f"pca_components must be positive or None, got {self.pca_components}",
        )
        require(
            classes.shape == x.shape[:1],
            f"LDA needs (n, d) samples and n labels, got the shapes {x.shape} and {classes.shape}",
        )
        require(classes.any(), "LDA needs at least two classes in y, got one class")
        require((x != x[0]).any(), "all samples in x are equal, so the classes are not separable")


def compute_principal_axes(x: Array, max_components: int) -> tuple[Array, Array]:
    """Computes the leading eigenpairs of `x.T @ x`, omitting those at the level of rounding error.

    Args:
        x: `(n, d)` samples, which are not centred here.
        max_components: The upper bound on `k`.

    Returns:
        `(k,)` eigenvalues in descending order, and `(d, k)` eigenvectors.
    """
    xp = get_array_namespace(x)
    is_wide = x.shape[0] < x.shape[1]
    gram = multiply_matrices(x, x.T) if is_wide else multiply_matrices(x.T, x)
    eigenvalues, eigenvectors = xp.linalg.eigh(gram)
    rank = min(max_components, int((eigenvalues > _compute_noise_floor(eigenvalues)).sum()))
    eigenvalues = eigenvalues[::-1][:rank]
    eigenvectors = eigenvectors[:, ::-1][:, :rank]
    if is_wide:
        eigenvectors = multiply_matrices(x.T, eigenvectors / xp.sqrt(eigenvalues))
    return eigenvalues, eigenvectors


def _validate_samples(x: Array) -> Array:
    """Returns `x` as a finite float matrix. scikit-learn's estimator checks match the messages."""
    require(not hasattr(x, "toarray"), "LDA does not accept a sparse matrix: pass x.toarray()")
    xp = get_array_namespace(x)
    x = xp.asarray(x)
    require(x.dtype.kind != "c", "Complex data not supported")
    require(x.ndim == 2, f"Reshape your data: LDA needs (n, d) samples, got the shape {x.shape}")
    require(x.shape[1], f"0 feature(s) (shape={x.shape}) while a minimum of 1 is required.")
    x = x if x.dtype in (xp.float32, xp.float64) else xp.asarray(x, dtype=float)
    require(xp.isfinite(x).all(), "x must be finite, but contains NaN or infinity")
    return x


def _compute_noise_floor(ascending_eigenvalues: Array) -> Array:
    epsilon = np.finfo(ascending_eigenvalues.dtype).eps
    return ascending_eigenvalues[-1] * epsilon * len(ascending_eigenvalues) ** 0.5


def _compute_discriminants(
    centred: Array, classes: np.ndarray, shrinkage: float, dimension: int
) -> Array:
    xp = get_array_namespace(centred)
    means = compute_class_means(centred, classes)
    whitening = _compute_whitening(centred - means[classes], len(means), shrinkage, dimension)
    weights = xp.asarray(np.sqrt(np.bincount(classes))[:, None], dtype=means.dtype)
    axes = compute_principal_axes(multiply_matrices(weights * means, whitening), len(means) - 1)[1]
    return multiply_matrices(whitening, axes)


def _compute_whitening(
    residuals: Array, class_count: int, shrinkage: float, dimension: int
) -> Array:
    """Returns the matrix that maps the shrunk within-class covariance to the identity."""
    xp = get_array_namespace(residuals)
    if not residuals.any():  # With one sample per class, the covariance is undefined.
        return xp.eye(residuals.shape[1], dtype=residuals.dtype)
    covariance = multiply_matrices(residuals.T, residuals) / (len(residuals) - class_count)
    eigenvalues, eigenvectors = xp.linalg.eigh(covariance)
    shrunk = (1 - shrinkage) * eigenvalues + shrinkage * eigenvalues.sum() / dimension
    return eigenvectors / xp.sqrt(xp.maximum(shrunk, _compute_noise_floor(eigenvalues)))
