"""Draws latency and bandwidth."""

from pathlib import Path

from cases import Results


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {int(c.split()[1]): times for c, times in results.items() if c.startswith("latency ")}
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    latency = figure.add_subplot(1, 2, 1, ylabel="one-way time, µs")
    bandwidth = figure.add_subplot(1, 2, 2, ylabel="GB/s")
    labels = {"gpuwire": "gpuwire", "peer": "CUDA-aware Open MPI", "by hand": "staging by hand"}
    for method, label in labels.items():
        sizes = [size for size in rows if method in rows[size]]
        small = [size for size in sizes if size <= 2**20]
        latency.plot(small, [rows[size][method] for size in small], ".-", label=label)
        bandwidth.loglog(sizes, [size / rows[size][method] / 1e3 for size in sizes], ".-")
    for axes in [latency, bandwidth]:
        axes.set_xscale("log", base=2)
        axes.set_xlabel("bytes")
    latency.set_ylim(0, 40)
    latency.legend()
    figure.savefig(path, dpi=80)
