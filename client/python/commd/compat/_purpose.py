"""Which engine, group and drop-in a buffer serves, in words that are the same in every run."""

import re
import sys
from pathlib import Path

from commd._groups import Members

# SGLang comes first, since it imports parts of vLLM.
_ENGINES = {
    "sglang": "sglang.srt.distributed.parallel_state",
    "vllm": "vllm.distributed.parallel_state",
}
_LONGEST = 32


def describe_purpose(members: Members, owner: str) -> dict[str, str]:
    engine = next((name for name, state in _ENGINES.items() if state in sys.modules), None)
    version = getattr(sys.modules.get(engine or ""), "__version__", "")
    group = engine and _find_group(members, _ENGINES[engine])
    return {
        "engine": _as_name(engine or Path(sys.argv[0]).stem) or "python",
        "engine_version": _as_name(version) if isinstance(version, str) else "",
        "group": _as_name(group or members.name) or "default",
        "drop_in": _as_name(owner.replace("'s", "")),
    }


def _find_group(members: Members, state: str) -> str | None:
    """Both engines keep a weak reference to each of their groups, by a name such as "tp:0"."""
    groups = vars(sys.modules[state]).get("_groups", {})
    for name, reference in groups.items():
        own = [getattr(reference(), kind, None) for kind in ("cpu_group", "device_group")]
        if members.group is not None and any(group is members.group for group in own):
            return str(name)
    return None


def _as_name(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-")[:_LONGEST]
