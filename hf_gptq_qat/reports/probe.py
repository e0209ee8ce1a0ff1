"""Prepare, train and convert one small layer, to find in a second whether QAT works on this device."""

import torch
from torch import nn

from hf_gptq_qat.core.grid import Scheme, range_grid
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.trainable import make_trainable, pack_trained

STEPS = 20


def probe(device: str, dtype: torch.dtype, recipe: Recipe) -> dict[str, float]:
    generator = torch.Generator().manual_seed(recipe.seed)
    weight, wanted, x = (torch.randn(64, 128, generator=generator).div(8).to(device, dtype) for _ in range(3))
    model, scheme = (
        nn.Sequential(nn.Linear(128, 64, bias=False, device="meta")),
        Scheme(recipe.bits, 64, recipe.symmetric),
    )
    make_trainable(model, "0", weight, range_grid(weight, scheme, dtype), scheme, recipe)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(STEPS):
        loss = (model(x) - x @ wanted.T).float().square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if not losses[-1] < losses[0]:
        raise ValueError(f"training one small layer took its loss from {losses[0]:.3g} to {losses[-1]:.3g}")
    with torch.no_grad():
        trained = model.eval()(x)
        pack_trained(model)
        difference = float((model(x) - trained).abs().max() / trained.abs().max())
    if not difference <= 32 * torch.finfo(dtype).eps:
        raise ValueError(f"converting one small layer changed its outputs by {difference:.3g} of their range")
    return {"first_loss": losses[0], "last_loss": losses[-1], "conversion_error": difference}
