"""What `from_pretrained` is asked for, and what config.json then says."""

from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_cairn._quantization.formats import VERSION, scheme_named
from torch_cairn._quantization.layers import skip_list
from torch_cairn._quantization.records import check_version

METHOD = "cairn"


class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Makes `from_pretrained` quantise each weight as it loads. The arguments are `quantize`'s."""

    def __init__(self, format: str, *, skip: str | Iterable[str] | None = None) -> None:
        scheme_named(format)
        self._describe(format, skip)

    def _describe(self, format: str | None, skip: str | Iterable[str] | None) -> None:
        self.quant_method = METHOD
        self.version = VERSION
        self.format = format
        self.skip = skip_list(skip)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """A model that is already quantised has no format's name if it came from a GGUF file."""
        check_version(config_dict.get("version", VERSION))
        if unknown := set(config_dict) - {"quant_method", "version", "format", "skip"}:
            raise ValueError(
                f"quantization_config has unknown keys {sorted(unknown)}: expected format and skip"
            )
        if (format := config_dict.get("format")) is not None:
            scheme_named(format)
        config = cls.__new__(cls)
        config._describe(format, config_dict.get("skip"))
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config
