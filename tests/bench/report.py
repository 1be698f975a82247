"""Tables and a plot from the benchmark's results. Run it on a results.json to redo them."""

import collections
import json
import statistics
import sys
from pathlib import Path

PEERS = ("FlashInfer", "PyTorch symmetric", "gloo")


def by_cell(results):
    cells = collections.defaultdict(dict)
    for row in results["rows"]:
        cells[row["ranks"], row["hidden"], row["tokens"]][row["contender"]] = row["us"]
    return cells


def speedup(times):
    """commd's input lies in its arena where the fastest peer's lies in symmetric memory."""
    fastest = min((peer for peer in PEERS if peer in times), key=times.get)
    own = "commd inline, arena" if fastest == "PyTorch symmetric" else "commd inline"
    return times[fastest] / times[own]


def traffic(ranks, hidden, tokens):
    """The KiB that a rank of commd sends between GPUs, and its serial trips, as documented."""
    tensor = 2 * hidden * tokens // 1024
    one_shot, two_shot = (ranks - 1) * tensor, 2 * (ranks - 1) * tensor // ranks
    return (one_shot, 1) if one_shot - two_shot <= 512 else (two_shot, 2)


def markdown(header, rows):
    lines = [header, ["---:"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def show(times, name):
    return f"{times[name]:.1f}" if name in times else "cannot run"


def tables(results):
    cells = by_cell(results)
    names = list(max(cells.values(), key=len))
    details = [
        [*cell, *(show(times, name) for name in names), f"{speedup(times):.2f}"]
        for cell, times in cells.items()
    ]
    header = ["ranks", "hidden", "tokens", *names, "speed-up"]
    if results["backend"] == "cuda":
        header += ["KiB sent", "trips"]
        details = [[*row, *traffic(*cell)] for row, cell in zip(details, cells, strict=True)]
    summary = []
    for ranks in sorted({cell[0] for cell in cells}):
        group = [times for cell, times in cells.items() if cell[0] == ranks]
        gains = [speedup(times) for times in group]
        extra = [times["commd daemon"] - times["commd inline"] for times in group]
        summary.append(
            [
                ranks,
                f"{statistics.geometric_mean(gains):.2f}",
                f"{min(gains):.2f}",
                f"{min(extra):.1f} to {max(extra):.1f}",
            ]
        )
    protocol_mib = int(results["memory_at_8_ranks"]["protocol_bytes"]) / 2**20
    return "\n\n".join(
        [
            f"{results['device']}; median µs. Speed-up is the fastest peer over commd inline.",
            markdown(header, details),
            markdown(["ranks", "geometric mean", "worst cell", "daemon minus inline, µs"], summary),
            f"Protocol memory at 8 ranks, 2048 x 7168: {protocol_mib:.1f} MiB a rank.",
        ]
    )


def plot(results, path):
    import matplotlib.pyplot as plt  # Slow, and the ranks have no use for it.

    cells = by_cell(results)
    rank_counts, hidden_sizes, token_counts = (
        sorted({cell[i] for cell in cells}) for i in range(3)
    )
    size = (max(4 * len(rank_counts), 6), 3.2 * len(hidden_sizes) + 0.8)
    figure, axes = plt.subplots(
        len(hidden_sizes), len(rank_counts), figsize=size, squeeze=False, layout="constrained"
    )
    for row, hidden in zip(axes, hidden_sizes, strict=True):
        for panel, ranks in zip(row, rank_counts, strict=True):
            for name in cells[ranks, hidden, token_counts[0]]:
                times = [cells[ranks, hidden, tokens].get(name) for tokens in token_counts]
                style = {"floor": ":", "commd": "o-"}.get(name[:5], "s--")
                panel.loglog(token_counts, times, style, label=name, markersize=4)
            panel.set_xticks(token_counts, token_counts)
            panel.set(title=f"{ranks} ranks, hidden {hidden}", xlabel="tokens", ylabel="µs")
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"All-reduce + residual + RMSNorm, bfloat16\n{results['device']}")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    loaded = json.loads(source.read_text())
    print(tables(loaded))
    plot(loaded, source.with_suffix(".png"))
