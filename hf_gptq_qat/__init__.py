"""INT4 quantization inside `from_pretrained`. Importing this package registers it with transformers."""

import logging

# transformers imports torchao wherever it is installed, which logs warnings that are no concern of ours.
_disabled = logging.root.manager.disable
logging.disable(logging.WARNING)
try:
    from hf_gptq_qat.evaluation import evaluate
    from hf_gptq_qat.hf.config import GptqQatConfig
    from hf_gptq_qat.hf.convert import convert
    from hf_gptq_qat.hf.prepare import prepare_qat
    from hf_gptq_qat.hf.quantizer import QualityGateWarning
    from hf_gptq_qat.version import __version__
finally:
    logging.disable(_disabled)

__all__ = ["GptqQatConfig", "QualityGateWarning", "__version__", "convert", "evaluate", "prepare_qat"]
