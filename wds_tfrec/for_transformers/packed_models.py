"""What a model needs to keep the documents of a packed row apart, and whether it does."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

TO_LET_THEM_MIX = (
    "Use pad_to in place of pack. Or, if documents may see each other, drop the positions and "
    "segments in a map."
)
_BORDERS = "cu_seq_lens_q", "cu_seq_lens_k"


@dataclass(frozen=True)
class ModelNeeds:
    """It goes to workers, so it holds no model."""

    name: str
    input_name: str
    is_users_own: bool
    takes_positions: bool
    takes_use_cache: bool
    shifts_labels: bool
    first_position: int
    has_flash_attention: bool

    @classmethod
    def of(cls, model: Any) -> ModelNeeds:
        model = getattr(model, "_orig_mod", model)  # of torch.compile
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # of PEFT
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        is_users_own = not isinstance(model, transformers.PreTrainedModel)
        modules = list(model.modules())
        configs = [getattr(module, "config", None) for module in modules]
        kernels = {str(getattr(config, "_attn_implementation", "")) for config in configs}
        # RoBERTa and its kin count positions from after the number of their padding token.
        offsets = [
            module.padding_idx + 1
            for module in modules
            if hasattr(module, "create_position_ids_from_input_ids")
            and isinstance(getattr(module, "padding_idx", None), int)
        ]
        return cls(
            name=type(model).__name__,
            input_name=getattr(model, "main_input_name", "input_ids"),
            is_users_own=is_users_own,
            takes_positions=("position_ids" in parameters or takes_any)
            and not getattr(configs[0], "is_encoder_decoder", False),
            takes_use_cache="use_cache" in parameters or takes_any,
            shifts_labels=not is_users_own and model.can_generate(),
            first_position=max(offsets, default=0),
            has_flash_attention=takes_any and any("flash" in kernel for kernel in kernels),
        )

    def inputs_for(self, starts: torch.Tensor, given: Any, first: int = 0) -> dict[str, Any]:
        """Takes rows that are true where a sequence starts, and the names that the batch has."""
        places = torch.arange(starts.shape[1]).expand_as(starts)
        positions = places - (places * starts).cummax(dim=1).values
        inputs: dict[str, Any] = {"position_ids": positions + max(first, self.first_position)}
        if self.takes_use_cache:  # with a cache, transformers does not look for borders
            inputs["use_cache"] = False
        # From positions alone, FlashAttention finds the borders only in a batch of one row.
        if self.has_flash_attention or _BORDERS[0] in given:
            borders = torch.cat([starts.flatten(), torch.tensor([True])]).nonzero()[:, 0].int()
            longest = int(borders.diff().max())
            inputs |= dict.fromkeys(_BORDERS, borders)
            inputs |= {"max_length_q": longest, "max_length_k": longest}
        if "seq_idx" in given:
            inputs["seq_idx"] = (starts.cumsum(dim=1) - 1).int()
        return inputs


def check_keeps_documents_apart(model: Any, batch: Any) -> None:
    """Tries it: two rows end in the same document, whose outputs must not depend on the first.

    Many models take `position_ids` and see no borders in them, and nothing else tells which.
    """
    needs = ModelNeeds.of(model)
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 10, 11, 6, 7, 8]])
    if not needs.is_users_own:
        tokens %= model.get_input_embeddings().weight.shape[0]
    starts = torch.tensor([True, False, False]).repeat(2, 2)
    inputs = {needs.input_name: tokens, **needs.inputs_for(starts, batch)}
    try:
        outputs = _outputs_of(model, send_to_device(inputs, batch[needs.input_name].device))
    except Exception:
        if needs.is_users_own:  # it may need inputs that we can't make up
            return
        raise
    if outputs is None or outputs.shape[:2] != tokens.shape:
        if needs.is_users_own:
            return
        raise ValueError(
            f"{needs.name} has no output for each token, so it would take the documents of a "
            "packed row for one sample. Use pad_to in place of pack."
        )
    one, other = outputs[:, 3:].float().cpu()
    rounding = max(2 * torch.finfo(outputs.dtype).eps, 1e-5) * one.abs().max()
    if (one - other).abs().max() > rounding:
        raise ValueError(
            f"{needs.name} sees no borders in position_ids, so the documents of a packed row "
            f"would see each other. {TO_LET_THEM_MIX}"
        )


def _outputs_of(model: Any, inputs: dict[str, Any]) -> torch.Tensor | None:
    """Its first output with several axes, without dropout and past the user's hooks."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            outputs = model.eval().forward(**inputs)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if isinstance(outputs, torch.Tensor):
        return outputs
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return next((each for each in values if getattr(each, "ndim", 0) > 1), None)
