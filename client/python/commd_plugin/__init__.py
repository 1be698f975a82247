"""The plugin that vLLM and SGLang load in each of their processes.

It is a package of its own so that, unless it is turned on, they import nothing of commd's.
"""

import os

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def is_set(variable: str) -> bool:
    """Whether an on/off variable is on."""
    value = os.environ.get(variable, "")
    word = value.strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} is {value!r}, which is neither 1 nor 0")
    return word in ("1", "true", "yes", "on")


def activate() -> None:
    """Installs the drop-ins if COMMD_ENABLE is on."""
    if not is_set("COMMD_ENABLE"):
        return
    import commd.compat

    commd.compat.install()
    prefixes = [prefix for prefix in os.environ.get(_RAY_PREFIXES, "").split(",") if prefix]
    if "COMMD_" not in prefixes:
        os.environ[_RAY_PREFIXES] = ",".join([*prefixes, "COMMD_"])
