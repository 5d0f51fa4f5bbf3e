#!/usr/bin/env python3
"""Times gpuwire beside a CUDA-aware Open MPI on one GPU machine; writes JSON and a plot.

Usage: scripts/benchmark [--peer MPIRUN] [--out FOLDER] | --plot RESULTS.json
"""

import argparse
import csv
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

Results = dict[str, dict[str, float]]  # Microseconds, by case and then by method.

UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=lo"
PEER_SETTINGS = [
    UCX,
    f"{UCX} -x UCX_RNDV_FRAG_MEM_TYPES=cuda -x UCX_RNDV_THRESH=1",
    "--mca pml ob1 --mca btl self,smcuda",
]
LATENCY = "--tests latency --sizes"
MESSAGE_CASES = {
    "latency": f"{LATENCY} 8:1M,4M,64M,256M",
    "52 each way": "--tests two-way --sizes 4K",
    "pool": f"--memory pool {LATENCY} 64M",
}


class Runner:
    def __init__(self, bin_folder: Path, mpirun: str, peer: str | None) -> None:
        self.path = f"{bin_folder}:{os.environ['PATH']}"
        self.mpirun = mpirun
        self.peers = [f"{peer} {settings}" for settings in PEER_SETTINGS] if peer else []
        self.results: Results = {}

    def run(self, command: str) -> list[list[str]]:
        done = subprocess.run(
            ["timeout", "120", "env", *shlex.split(command)],
            env={**os.environ, "PATH": self.path},
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            print(f"failed: {command}\n{done.stderr[-300:]}", file=sys.stderr)
        return list(csv.reader(done.stdout.splitlines())) if done.returncode == 0 else []

    def keep(self, case: str, names: dict[str, str], method: str, time: str) -> None:
        """The peer gets the best of its settings; gpuwire is timed once."""
        if method in names:
            times = self.results.setdefault(case, {})
            times[names[method]] = min(float(time), times.get(names[method], float("inf")))

    def ping_pong(self, case: str, start: str, flags: str, names: dict[str, str]) -> None:
        for row in self.run(f"{start} gpuwire-pingpong --csv --compare {flags}")[1:]:
            self.keep(f"{case} {row[0]}", names, row[2], row[5])

    def program(self, command: str, names: dict[str, str]) -> None:
        for case, method, time in self.run(command):
            self.keep(case, names, method, time)

    def messages(self, prefix: str, cases: dict[str, str]) -> None:
        ours = {"gpuwire": "gpuwire", "mpi": "plugin", "by-hand": "by hand", "limit": "limit"}
        for case, flags in cases.items():
            self.ping_pong(prefix + case, f"{self.mpirun} -n 2 gpuwire-run", flags, ours)
            for peer in self.peers:
                self.ping_pong(prefix + case, f"{peer} -n 2", flags, {"mpi": "peer"})

    def pinned(self) -> None:
        names = {"gpuwire": "gpuwire", "limit": "limit"}
        forced = f"GPUWIRE_PATH=pinned {self.mpirun} -n 2"
        self.ping_pong("pinned", forced, f"{LATENCY} 64M", names)
        for peer in self.peers[:1]:
            tcp = f"GPUWIRE_PATH=pinned GPUWIRE_ALL_REMOTE=1 UCX_TLS=tcp,self,cuda_copy {peer} -n 2"
            self.ping_pong("tcp", tcp, f"{LATENCY} 4M,16M,64M", {**names, "mpi": "peer"})

    def patterns(self) -> None:
        ours = {name: name for name in ["bare", "by-hand", "queue", "plan", "graph", "stage"]}
        ours["mpi"] = "plugin"
        bench = "gpuwire-bench --cases"
        for group in ["datatypes", "host", "streams"]:
            self.program(f"{self.mpirun} -n 2 gpuwire-run {bench} {group}", ours)
        self.program(f"GPUWIRE_PATH=pinned {self.mpirun} -n 2 {bench} pipeline", ours)
        self.program(f"{self.mpirun} -n 4 gpuwire-run heat", ours)
        for peer in self.peers[:1]:
            for command in [f"-n 2 {bench} datatypes", f"-n 2 {bench} streams", "-n 4 heat"]:
                self.program(f"{peer} {command}", {"mpi": "peer"})


@contextmanager
def mps() -> Iterator[None]:
    """A private MPS daemon, so that ranks which share a GPU overlap."""
    with TemporaryDirectory() as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", check=True)
            del os.environ["CUDA_MPS_PIPE_DIRECTORY"]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the programs")
    parser.add_argument("--mpirun", default="mpirun", help="the launcher for gpuwire")
    parser.add_argument("--peer", help="the launcher of a CUDA-aware Open MPI")
    parser.add_argument("--out", type=Path, default=Path("."))
    parser.add_argument("--plot", type=Path, help="only draw results that exist")
    options = parser.parse_args()
    if options.plot:
        results = json.loads(options.plot.read_text())
    else:
        runner = Runner(options.bin.resolve(), options.mpirun, options.peer)
        with mps():
            runner.messages("", MESSAGE_CASES)
            runner.pinned()
            runner.patterns()
        runner.messages("no MPS ", {"latency": f"--iterations 30 {LATENCY} 8,4K,64K,1M,64M"})
        results = runner.results
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        for case, times in results.items():
            print(f"{case}: " + ", ".join(f"{name} {time:.4g}" for name, time in times.items()))
    try:
        plot(results, options.out / "pingpong.png")
    except ImportError:
        print("no plot: install matplotlib, then run again with --plot", file=sys.stderr)


if __name__ == "__main__":
    main()
