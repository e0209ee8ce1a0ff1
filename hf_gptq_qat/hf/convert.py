"""`convert`: pack a model that the user has trained, through `prepare_qat`, an adapter or torchao."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from accelerate.utils import extract_model_from_parallel

from hf_gptq_qat.artifacts.manifest import build_manifest, still_true
from hf_gptq_qat.data.splits import make_splits
from hf_gptq_qat.evaluation import inference, load_reference, scorer
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.merge import merge
from hf_gptq_qat.hf.prepare import Start
from hf_gptq_qat.hf.quantizer import GptqQatQuantizer, warn_if_failed
from hf_gptq_qat.model.checks import require_loaded
from hf_gptq_qat.model.layers import float_layers, has_adapters, packed_layers
from hf_gptq_qat.model.torchao import pack_torchao, read_weights, torchao_layers
from hf_gptq_qat.model.trainable import observed_batches, pack_trained, qat_layers, steps_taken
from hf_gptq_qat.pipeline import Outcome

TEXT_SETTINGS = ("dataset", "eval_dataset", "tokenizer", "num_samples", "eval_samples", "max_length", "seed")


def convert(model: Any, *, reference: Any = None, **settings: Any) -> Any:
    """Pack `model` in place, and return it ready for `save_pretrained`; of a PEFT model, return the one inside.

    After `prepare_qat` or torchao's QAT no value changes, and the model is evaluated if you pass `reference`: a float
    model, its folder or its Hub id. Adapters are merged by GPTQ, and evaluated against the model just before.
    `settings` are the fields of `GptqQatConfig` that concern text, and `max_nll_ratio`.
    """
    require_loaded(model)
    if unknown := sorted(settings.keys() - {*TEXT_SETTINGS, "max_nll_ratio"}):
        raise TypeError(f"convert takes no {unknown[0]}, only reference, {', '.join(TEXT_SETTINGS)} and max_nll_ratio")
    # `Trainer` leaves its mixed precision wrapped around `forward`.
    model = extract_model_from_parallel(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    if has_adapters(model) and not packed_layers(model):
        raise ValueError("this model's adapters are not on packed layers: merge them, save, and quantize that")
    if qat_layers(model):
        return _pack(model, model.qat_start, pack_trained, reference, settings)
    if torchao_layers(model):
        return _pack(model, _start_from_torchao(model), pack_torchao, reference, settings)
    if not packed_layers(model):
        raise ValueError("there is nothing to convert: call prepare_qat first, or add adapters to a quantized model")
    if reference is not None:
        raise ValueError("a packed model takes no reference: score it with evaluate. A merge is evaluated without one")
    return merge(model, settings)


def _pack(model: Any, start: Start, pack: Callable[[Any], None], reference: Any, settings: dict[str, Any]) -> Any:
    if reference is None and "eval_dataset" in settings:
        raise ValueError("evaluating needs the float model too: pass it, its folder or its Hub id as reference")
    if "dataset" in settings:
        warnings.warn("only a merge of adapters reads dataset: for test text, pass eval_dataset", stacklevel=3)
    started, quantizer, earlier = time.perf_counter(), start.quantizer, start.manifest
    config = replace(start.config, method="qat", **settings)
    quantizer.use_tokenizer(config.tokenizer)
    training, observed = {"steps": steps_taken(model)}, observed_batches(model)

    data, figures = {}, None
    if reference is not None:  # before anything changes, as the text may be at fault
        with inference(reference := load_reference(reference, model)):
            only_test = replace(config, method="rtn", activation_bits=None)
            splits = make_splits(reference, quantizer.tokenizer, only_test, None, config.eval_dataset)
            test = scorer(reference, splits.test)
    with inference(model):
        pack(model)
        if reference is not None:
            data, figures = splits.describe(), {"text": splits.test_source, **test(model)}
    vars(model).pop("qat_start", None)

    if earlier and not figures and still_true(earlier, model)["evaluation"]:
        quantizer.adopt(model, quantizer.quantization_config, earlier)
        return model
    layers = {name: {"group_size": layer.group_size, "fallbacks": []} for name, layer in packed_layers(model).items()}
    outcome = Outcome(data, layers, start.left_in_float, figures, training, observed)
    manifest = build_manifest(model, earlier or quantizer.origin, config, outcome, time.perf_counter() - started)
    quantizer.adopt(model, config, manifest | {"fine_tuning": "qat"})
    warn_if_failed(manifest)
    return model


def _start_from_torchao(model: Any) -> Start:
    weights = read_weights(model)
    bits = {weight.bits for weight in weights.values()}
    if len(bits) != 1:
        raise ValueError("a checkpoint needs quantized linear layers, all with the same number of bits")
    sizes = [weight.columns // weight.scale.shape[1] for weight in weights.values() if weight.scale.shape[1] > 1]
    config = GptqQatConfig(bits=bits.pop(), group_size=max(sizes, default=-1), symmetric=True)
    left_in_float = {name: "torchao left it" for name in float_layers(model) if name not in weights}
    return Start(GptqQatQuantizer.for_model(model, config), config, left_in_float, None)
