"""Giving perceptrons the logits that are wanted of them, by least squares on their last layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.agents.stack import Stack
from vcc_lightning.devices import in_float64


@dataclass(frozen=True)
class OutputLayer:
    """Valid for as long as the stack's hidden layers do not move."""

    stack: Stack
    features: Tensor | None
    inverse: Tensor | None  # of the features with a row of ones, [B, contexts, width + 1]

    @staticmethod
    @torch.no_grad()
    def of(stack: Stack) -> "OutputLayer | None":
        """None unless every member's hidden features tell all contexts apart, so that any logits can be had."""
        if not stack.is_perceptron:
            return None
        if len(stack.layers) == 1:
            return OutputLayer(stack, None, None)
        if stack.width + 1 < stack.contexts:
            return None
        features = stack.features()
        assert features is not None
        design = in_float64(torch.cat([features, torch.ones_like(features[:, :1])], 1))
        left, strengths, right = torch.linalg.svd(design, full_matrices=False)
        # A weaker direction would need weights so large that their rounding took half of the digits.
        if bool((strengths[:, -1] < strengths[:, 0] * torch.finfo(features.dtype).eps ** 0.5).any()):
            return None
        return OutputLayer(stack, features, (right.mT / strengths.unsqueeze(1)) @ left.mT)

    @torch.no_grad()
    def write(self, wanted: Tensor, where: Tensor) -> Tensor:
        """Move the logits to `wanted` where the mask says, by the smallest change in the weights. Returns them all."""
        weight, bias = self.stack.layers[-1]
        gap = torch.where(where, wanted - in_float64(self.stack.output(self.features)), 0)
        if self.inverse is None:
            weight += gap.to(weight)
        else:
            change = (gap @ self.inverse).to(weight)
            weight += change[..., :-1]
            bias += change[..., -1]
        return self.stack.output(self.features)
