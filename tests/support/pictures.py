"""vLLM's multimodal classes import code for pictures. It needs torchvision, which the tests' environment leaves out."""

import sys
from unittest.mock import Mock

_IMAGES = (f"{family}.image_processing_{family}" for family in ("qwen2_vl", "gemma3", "gemma4"))
_MODULES = (*_IMAGES, "qwen3_vl.video_processing_qwen3_vl")


def without_pictures():
    sys.modules.update({f"transformers.models.{module}": Mock() for module in _MODULES})
