"""Draws compare.py's round trips against their size."""

import statistics

import matplotlib as mpl
from matplotlib.figure import Figure

PEER_COLOURS = ["#d55e00", "#e69f00"]
OWN_COLOURS = ["#0072b2", "#56b4e9"]
LEFT_OUT = ["afdlink, request copied in", "Floor: one copy"]  # They would crowd the others.


def draw(sections, path):
    """sections: title -> tokens -> rounds, each of which maps a contestant to its (median, p99)."""
    figure = Figure(figsize=(3.4 * len(sections), 3.4), layout="constrained")
    panels = figure.subplots(1, len(sections), sharey=True, squeeze=False)[0]
    panels[0].set_ylabel("Round trip, µs")
    for axes, (title, rounds_by_tokens) in zip(panels, sections.items(), strict=True):
        sizes = list(rounds_by_tokens)
        own, peers = iter(OWN_COLOURS), iter(PEER_COLOURS)
        for name in rounds_by_tokens[sizes[0]][0]:
            if name in LEFT_OUT:
                continue
            times = [statistics.median(one[name][0] for one in rounds) for rounds in rounds_by_tokens.values()]
            if name.startswith("Floor"):
                axes.plot(sizes, times, "--", color="#555555", linewidth=1, label=name, zorder=3)
            else:
                colour = next(own if name.startswith("afdlink") else peers)
                axes.plot(sizes, times, "o-", color=colour, markersize=3, label=name)
        axes.set(xscale="log", yscale="log", xlabel="Tokens")
        axes.set_title(title, fontsize="medium")
        axes.set_xticks(sizes, map(str, sizes))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small", loc="upper left")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "afdlink"}):  # Small, and the same for the same data.
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
