"""Runs the speed cases, and collects their times."""

import csv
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
UCC = f"{UCX} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
BENCH = "gpuwire-bench --cases"
LATENCY = "--tests latency --sizes"
MESSAGE_CASES = {
    "latency": f"{LATENCY} 8:1M,4M,64M,256M",
    "52 each way": "--tests two-way --sizes 4K",
    "pool": f"--memory pool {LATENCY} 64M",
}


class Runner:
    def __init__(self, bin_folder: Path, mpirun: str, peer: str | None) -> None:
        self.path = f"{bin_folder}:{os.environ['PATH']}"
        self.doubles = bin_folder.parent / "mpi_tests"
        self.mpirun = mpirun
        self.peer = peer
        self.peers = [f"{peer} {settings}" for settings in PEER_SETTINGS] if peer else []
        self.results: Results = {}
        self.failures = 0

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
            self.failures += 1
            print(f"failed: {command}\n{done.stderr[-300:]}", file=sys.stderr)
        return list(csv.reader(done.stdout.splitlines())) if done.returncode == 0 else []

    def keep(self, case: str, names: dict[str, str], method: str, time: str) -> None:
        """Keeps the best: of the peer's settings, and of the turns of the host cases."""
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
        methods = ["bare", "by-hand", "queue", "plan", "graph", "stage", "limit"]
        ours = {name: name for name in methods}
        ours["mpi"] = "plugin"
        for group in ["datatypes", "host", "streams"]:
            self.program(f"{self.mpirun} -n 2 gpuwire-run {BENCH} {group}", ours)
        self.program(f"GPUWIRE_PATH=pinned {self.mpirun} -n 2 {BENCH} pipeline", ours)
        self.program(f"{self.mpirun} -n 4 gpuwire-run heat", ours)
        for peer in self.peers[:1]:
            for command in [f"-n 2 {BENCH} datatypes", f"-n 2 {BENCH} streams", "-n 4 heat"]:
                self.program(f"{peer} {command}", {"mpi": "peer"})

    def collectives(self) -> None:
        for ranks in [2, 4, 8]:
            for group in ["collectives", "host-collectives"]:
                command = f"{self.mpirun} -n {ranks} gpuwire-run {BENCH} {group}"
                self.program(command, {"mpi": "plugin", "bare": "bare"})
            for settings in [UCX, UCC] if self.peer else []:
                command = f"{self.peer} {settings} -n {ranks} {BENCH} collectives"
                self.program(command, {"mpi": "peer"})

    def simulated_link(self) -> None:
        """Microseconds for 256 MiB over a simulation of a 400 Gb/s link."""
        libraries = f"{self.doubles}/soft_hca:{os.environ.get('LD_LIBRARY_PATH', '')}"
        settings = f"LD_LIBRARY_PATH={libraries} GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=verbs"
        # The software HCA is a thread, which needs a core of its own.
        settings += " OMPI_MCA_hwloc_base_binding_policy=none"
        settings += " PRTE_MCA_hwloc_default_binding_policy=none"
        for path in ["rdma", "pinned"]:
            command = f"{settings} GPUWIRE_PATH={path} {self.mpirun} -n 2 paced_link"
            for size, count, taken, rate, busy in self.run(command)[1:]:
                time = int(size) * int(count) / float(rate) / 1e3
                limit = time * float(busy)
                if path == "pinned":  # PCIe may be slower, with both directions at once.
                    pcie = self.results.get(f"pinned {2**26}", {}).get("limit", 0)
                    limit = max(limit, 4 * pcie)
                self.results[f"simulated {taken} {size}"] = {"gpuwire": time, "limit": limit}

    def everything(self) -> Results:
        with mps():
            self.messages("", MESSAGE_CASES)
            self.pinned()
            self.patterns()
            self.collectives()
            self.simulated_link()
        self.messages("no MPS ", {"latency": f"--iterations 30 {LATENCY} 8,4K,64K,1M,64M"})
        return self.results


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
