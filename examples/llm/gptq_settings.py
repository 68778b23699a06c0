"""What a checkpoint says about its quantisation, in config.json or in quantize_config.json."""

from __future__ import annotations

import re
from typing import NamedTuple

from .files import Fields, Files, ModelError

BITS, FORMATS = (4, 8), ("gptq", "gptq_v2")


class Quantization(NamedTuple):
    """GPTQ's settings. A module's own tensors may give it other bits and groups."""

    bits: int
    group_size: int  # -1 for one group
    format: str
    symmetric: bool
    reordered: bool  # `desc_act`: a group's rows lie apart, and `g_idx` finds them
    gptqmodel_version: tuple[int, ...]  # empty if another tool saved it
    base_name: str  # of the file of weights, if AutoGPTQ named it

    @classmethod
    def find(cls, files: Files, config: Fields) -> Quantization | None:
        """config.json has the last word, and quantize_config.json gives what it omits."""
        both = config.part("quantization_config"), files.fields("quantize_config.json", optional=True)
        if not (sources := [fields for fields in both if fields.given]):
            return None

        def source(key: str) -> Fields:
            return next((fields for fields in sources if fields.given.get(key) is not None), sources[0])

        formats = {format for fields in sources for format in _formats(fields)} or {"gptq"}
        if len(formats) > 1:
            raise ModelError(f"{files.name} gives both gptq and gptq_v2 as its format, so its zero points are in doubt")
        if (bits := source("bits").given.get("bits")) is None:
            raise ModelError(f"{sources[0].file} lacks `bits`")
        if bits not in BITS:
            raise ModelError(f"GPTQ with {bits!r} bits is not supported, only with 4 or 8")
        size = source("group_size")
        group_size = -1 if size.given.get("group_size") == -1 else size.count("group_size", 128)
        tools = str(source("meta").part("meta").given.get("quantizer")).lower()
        version = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", tools)
        return cls(
            bits=bits,
            group_size=group_size,
            format=formats.pop(),
            symmetric=source("sym").get("sym", bool, False),
            reordered=source("desc_act").get("desc_act", bool, False),
            gptqmodel_version=tuple(map(int, version.groups())) if version else (),
            base_name=source("model_file_base_name").get(
                "model_file_base_name", str, f"gptq_model-{bits}bit-{group_size}g"
            ),
        )


def _formats(fields: Fields) -> list[str]:
    """Those that a file names, once it is clear that the rest of it is plain GPTQ."""
    is_old_bitsandbytes = fields.given.get("load_in_4bit") or fields.given.get("load_in_8bit")
    method = fields.get(
        "quant_method", str, fields.get("method", str, "bitsandbytes" if is_old_bitsandbytes else "gptq")
    )
    if method.lower() != "gptq":
        raise ModelError(f"{fields.file} gives the method {method}, but only gptq is supported")
    formats = [name.lower() for key in ("checkpoint_format", "format") if (name := fields.get(key, str))]
    for name in [*formats, *(["marlin"] if fields.given.get("is_marlin_format") else [])]:
        if name not in FORMATS:
            raise ModelError(f"{fields.file} gives the format {name}, but only gptq and gptq_v2 are supported")
    if fields.get("pack_dtype", str, "int32") != "int32":
        raise fields.wrong("pack_dtype", "int32")
    for feature in ("adapter", "rotation"):
        if fields.given.get(feature):
            raise ModelError(f"{fields.file} has `{feature}`, which is not supported")
    return formats
