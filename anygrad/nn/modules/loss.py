"""Loss and distance modules. `nn.functional` defines the functions."""

from __future__ import annotations

from collections.abc import Callable

from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.modules.layer import Layer
from anygrad.nn.modules.module import Module
from anygrad.ops.convert import Operand, convert_operand

__all__ = [
    "MSELoss", "L1Loss", "BCELoss", "BCEWithLogitsLoss", "NLLLoss", "CrossEntropyLoss",
    "SmoothL1Loss", "HuberLoss", "KLDivLoss", "PoissonNLLLoss", "GaussianNLLLoss", "SoftMarginLoss",
    "MultiLabelSoftMarginLoss", "MultiMarginLoss", "MultiLabelMarginLoss", "HingeEmbeddingLoss",
    "MarginRankingLoss", "CosineEmbeddingLoss", "TripletMarginLoss",
    "TripletMarginWithDistanceLoss", "CosineSimilarity", "PairwiseDistance",
]  # fmt: skip


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Operand = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", None if weight is None else convert_operand(weight))


class MSELoss(_Loss):
    """Compute the squared error `(input - target) ** 2`.

    The module form of `functional.mse_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.mse_loss`.

        Args:
            input: The predictions.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """Compute the absolute error `abs(input - target)`.

    The module form of `functional.l1_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.l1_loss`.

        Args:
            input: The predictions.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.l1_loss(input, target, reduction=self.reduction)


class BCELoss(_WeightedLoss):
    """Compute `-(target * log(input) + (1 - target) * log(1 - input))`.

    The module form of `functional.binary_cross_entropy`.

    Args:
        weight: Elementwise weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.binary_cross_entropy`.

        Args:
            input: The predicted probabilities.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `input` or `target` has an element outside `[0, 1]`.
            ShapeError: If the shapes are incompatible.
        """
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """Compute `binary_cross_entropy` of `sigmoid(input)` without overflow.

    The module form of `functional.binary_cross_entropy_with_logits`.

    Args:
        weight: Elementwise weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        pos_weight: Weights of the positive term, which broadcast to the shape of `input`.
    """

    pos_weight: Tensor | None

    def __init__(
        self, weight: Operand = None, *, reduction: str = "mean", pos_weight: Operand = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer(
            "pos_weight", None if pos_weight is None else convert_operand(pos_weight)
        )

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.binary_cross_entropy_with_logits`.

        Args:
            input: The logits.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(_WeightedLoss):
    """Compute the negative log-probability of each class label.

    The module form of `functional.nll_loss`.

    Args:
        weight: One weight per class; with labels, the mean divides by their total weight.
        ignore_index: A label that contributes no loss. If all labels are ignored, the mean is 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(
        self, weight: Operand = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.nll_loss`.

        Args:
            input: Log-probabilities of shape `(N, C, ...)` or `(C,)`.
            target: Integer labels, with the shape of `input` without `C`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
            TypeError: If the labels are not integers.
            IndexError: If a label is out of range.
        """
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    """Compute the cross-entropy between logits and class labels or probabilities.

    The module form of `functional.cross_entropy`.

    Args:
        weight: One weight per class; with labels, the mean divides by their total weight.
        ignore_index: A label that contributes no loss. If all labels are ignored, the mean is 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        label_smoothing: The weight of the uniform distribution that is mixed into `target`.
    """

    def __init__(
        self,
        weight: Operand = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.cross_entropy`.

        Args:
            input: Logits of shape `(N, C, ...)` or `(C,)`.
            target: Integer labels of shape `(N, ...)`, or probabilities with the shape of `input`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `label_smoothing` is outside `[0, 1]`, or a non-negative `ignore_index`
                is combined with probabilities.
            ShapeError: If the shapes are incompatible.
            TypeError: If the labels are not integers.
            IndexError: If a label is out of range.
        """
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class SmoothL1Loss(_Loss):
    """Compute the Huber loss with `delta=beta`, divided by `beta`.

    The module form of `functional.smooth_l1_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        beta: The error at which the loss becomes linear; 0 gives the L1 loss.
    """

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.smooth_l1_loss`.

        Args:
            input: The predictions.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `beta` is negative.
            ShapeError: If the shapes are incompatible.
        """
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """Compute half the squared error up to an error of `delta`, and a linear loss beyond it.

    The module form of `functional.huber_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
        delta: The error at which the loss becomes linear.
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.huber_loss`.

        Args:
            input: The predictions.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `delta` is not positive.
            ShapeError: If the shapes are incompatible.
        """
        return F.huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
    """Compute the Kullback-Leibler terms `target * (log(target) - input)`.

    The module form of `functional.kl_div`.

    Args:
        reduction: `"mean"`, `"sum"`, `"none"`, or `"batchmean"`, which gives the mean KL divergence
            per sample.
        log_target: Whether `target` contains log-probabilities.
    """

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.kl_div`.

        Args:
            input: Log-probabilities.
            target: Probabilities with the shape of `input`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class PoissonNLLLoss(_Loss):
    """Compute the negative log-likelihood of a Poisson distribution.

    The module form of `functional.poisson_nll_loss`.

    Args:
        log_input: Whether the predictions are log-rates.
        full: Whether to add Stirling's approximation of `log(target!)`.
        eps: The offset added to a rate before its logarithm is taken.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        *,
        eps: float = 1e-8,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, log_input: Operand, target: Operand) -> Tensor:
        """Apply `functional.poisson_nll_loss`.

        Args:
            log_input: The predicted rates, or their logarithms if `self.log_input` is True.
            target: The targets, with the shape of `input`, or a scalar.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(_Loss):
    """Compute the negative log-likelihood of a normal distribution.

    The module form of `functional.gaussian_nll_loss`.

    Args:
        full: Whether to add the constant `log(2 * pi) / 2`.
        eps: The lower bound of the variance.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Operand, target: Operand, var: Operand) -> Tensor:
        """Apply `functional.gaussian_nll_loss`.

        Args:
            input: The predicted means.
            target: The targets, which broadcast to the shape of `input`.
            var: The predicted variances; the last dimension of `input` may be omitted.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `var` has a negative element.
            ShapeError: If the shapes are incompatible.
        """
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class SoftMarginLoss(_Loss):
    """Compute the logistic loss `log(1 + exp(-target * input))`.

    The module form of `functional.soft_margin_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.soft_margin_loss`.

        Args:
            input: The input tensor.
            target: Labels of 1 or -1, one per loss element.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.soft_margin_loss(input, target, reduction=self.reduction)


class MultiLabelSoftMarginLoss(_WeightedLoss):
    """Compute binary cross-entropy on logits, averaged over the classes of each row.

    The module form of `functional.multilabel_soft_margin_loss`.

    Args:
        weight: Weights that broadcast to the shape of `input`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.multilabel_soft_margin_loss`.

        Args:
            input: Logits of shape `(N, C)`.
            target: Targets in `[0, 1]` with the shape of `input`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class MultiMarginLoss(_WeightedLoss):
    """Compute the multi-class hinge loss.

    The module form of `functional.multi_margin_loss`.

    Args:
        p: The exponent, 1 or 2.
        margin: The margin of the hinge.
        weight: One weight per class.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(
        self, p: int = 1, margin: float = 1.0, weight: Operand = None, *, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.p, self.margin = p, margin

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.multi_margin_loss`.

        Args:
            input: Scores of shape `(N, C)` or `(C,)`.
            target: One integer label per row.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `p` is not 1 or 2.
            IndexError: If a label is out of range.
            ShapeError: If the shapes are incompatible.
        """
        return F.multi_margin_loss(
            input, target, self.p, self.margin, self.weight, reduction=self.reduction
        )


class MultiLabelMarginLoss(_Loss):
    """Compute the multi-class hinge loss for several labels per row.

    The module form of `functional.multilabel_margin_loss`.

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.multilabel_margin_loss`.

        Args:
            input: Scores of shape `(N, C)` or `(C,)`.
            target: Integer labels with the shape of `input`; the first -1 terminates a row.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            IndexError: If a label is out of range.
            ShapeError: If the shapes are incompatible.
        """
        return F.multilabel_margin_loss(input, target, reduction=self.reduction)


class HingeEmbeddingLoss(_Loss):
    """Compute `input` where `target` is 1, and `max(0, margin - input)` where it is -1.

    The module form of `functional.hinge_embedding_loss`.

    Args:
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input: Operand, target: Operand) -> Tensor:
        """Apply `functional.hinge_embedding_loss`.

        Args:
            input: The input tensor.
            target: Labels of 1 or -1, one per loss element.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class MarginRankingLoss(_Loss):
    """Compute `max(0, margin - target * (input1 - input2))`.

    The module form of `functional.margin_ranking_loss`.

    Args:
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input1: Operand, input2: Operand, target: Operand) -> Tensor:
        """Apply `functional.margin_ranking_loss`.

        Args:
            input1: The first input.
            input2: The second input, with the shape of `input1`.
            target: Labels of 1 or -1, one per loss element.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_Loss):
    """Compute `1 - cosine` where `target` is 1, and `max(0, cosine - margin)` where it is -1.

    The module form of `functional.cosine_embedding_loss`.

    Args:
        margin: The margin of the hinge.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input1: Operand, input2: Operand, target: Operand) -> Tensor:
        """Apply `functional.cosine_embedding_loss`.

        Args:
            input1: Vectors of shape `(N, D)` or `(D,)`.
            input2: The second input, with the shape of `input1`.
            target: Labels of 1 or -1, one per loss element.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ShapeError: If the shapes are incompatible.
        """
        return F.cosine_embedding_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class TripletMarginLoss(_Loss):
    """Compute `max(0, margin + d(anchor, positive) - d(anchor, negative))` for a `p`-norm `d`.

    The module form of `functional.triplet_margin_loss`.

    Args:
        margin: The margin of the hinge.
        p: The order of the norm.
        eps: The offset added to each difference.
        swap: Whether to use `d(positive, negative)` where it is less than `d(anchor, negative)`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.margin, self.p, self.eps = margin, p, eps
        self.swap = swap

    def forward(self, anchor: Operand, positive: Operand, negative: Operand) -> Tensor:
        """Apply `functional.triplet_margin_loss`.

        Args:
            anchor: The anchor samples.
            positive: The samples that should be close to `anchor`.
            negative: The samples that should be far from `anchor`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `margin` is not positive.
            ShapeError: If the inputs differ in their number of dimensions.
        """
        return F.triplet_margin_loss(
            anchor,
            positive,
            negative,
            self.margin,
            self.p,
            self.eps,
            self.swap,
            reduction=self.reduction,
        )


class TripletMarginWithDistanceLoss(_Loss):
    """Compute `max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    The module form of `functional.triplet_margin_with_distance_loss`.

    Args:
        distance_function: The distance `d`; None selects `pairwise_distance`.
        margin: The margin of the hinge.
        swap: Whether to use `d(positive, negative)` where it is less than `d(anchor, negative)`.
        reduction: `"mean"`, `"sum"`, or `"none"` for unreduced losses.
    """

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.distance_function, self.margin, self.swap = distance_function, margin, swap

    def forward(self, anchor: Operand, positive: Operand, negative: Operand) -> Tensor:
        """Apply `functional.triplet_margin_with_distance_loss`.

        Args:
            anchor: The anchor samples.
            positive: The samples that should be close to `anchor`.
            negative: The samples that should be far from `anchor`.

        Returns:
            A scalar, or the unreduced losses if `reduction` is `"none"`.

        Raises:
            ValueError: If `margin` is not positive.
            ShapeError: If the inputs differ in their number of dimensions.
        """
        return F.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )


class CosineSimilarity(Layer):
    """Compute the cosine of the angle between vectors along `dim`.

    The module form of `functional.cosine_similarity`.

    Args:
        dim: The vector dimension.
        eps: The lower bound of each norm.
    """

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: Operand, x2: Operand) -> Tensor:
        """Apply `functional.cosine_similarity`.

        Args:
            x1: The first vectors.
            x2: The second vectors, which broadcast against `x1`.

        Returns:
            The similarities, with `dim` removed.
        """
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Layer):
    """Compute the `p`-norm of `x1 - x2 + eps` along the last dimension.

    The module form of `functional.pairwise_distance`.

    Args:
        p: The order of the norm.
        eps: The offset added to the difference.
        keepdim: Whether to keep the last dimension with size 1.
    """

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Operand, x2: Operand) -> Tensor:
        """Apply `functional.pairwise_distance`.

        Args:
            x1: The first vectors.
            x2: The second vectors, which broadcast against `x1`.

        Returns:
            The distances.
        """
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
