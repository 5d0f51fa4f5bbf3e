"""Runs the speed cases, and collects their times."""

import csv
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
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
NUMBER = re.compile(r"[0-9][0-9.e+-]*")
BENCH = "gpuwire-bench --cases"
LATENCY = "--tests latency --sizes"
MESSAGE_CASES = {
    "latency": f"{LATENCY} 8:1M,4M,64M,256M",
    "52 each way": "--tests two-way --sizes 4K",
    "pool": f"--memory pool {LATENCY} 64M",
}
OURS = {"gpuwire": "gpuwire", "mpi": "plugin"}
UNBOUND = "OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none"
UCX_TCP = "UCX_TLS=tcp,self,cuda_copy"
UCX_WITHOUT_IPC = "UCX_TLS=sm,self,cuda_copy"
TCP_BTL = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
# Open MPI 4 cannot create windows where this is `none`, as it often is in containers.
OSC_RDMA = "OMPI_MCA_btl_vader_single_copy_mechanism=emulated"
NO_GPUDIRECT = "GPUWIRE_PATH=pinned GPUWIRE_ALL_REMOTE=1"
# These let the ranks share one GPU, and keep both libraries from looking for a network.
NCCL = (
    "NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_NET_PLUGIN=none "
    "NCCL_NVLS_ENABLE=0 NCCL_RAS_ENABLE=0 NCCL_RMA_DISABLE=1 NCCL_GIN_ENABLE=0"
)
NVSHMEM = (
    "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=1 NVSHMEM_REMOTE_TRANSPORT=none "
    "NVSHMEM_DISABLE_NCCL=1 NVSHMEM_DISABLE_NVLS=1 NVSHMEM_SYMMETRIC_SIZE=64M"
)
ON_STREAMS = {name: name for name in ["queue", "channel", "plan", "plan-and-sync", "reducer"]}


class Runner:
    def __init__(
        self, bin_folder: Path, mpirun: str, peer: str | None, timeout: int, most_outstanding: int
    ) -> None:
        self.path = f"{bin_folder}:{os.environ['PATH']}"
        self.bin = bin_folder
        self.doubles = bin_folder.parent / "mpi_tests"
        self.mpirun = mpirun
        self.peer = peer
        self.peers = [f"{peer} {settings}" for settings in PEER_SETTINGS] if peer else []
        self.timeout = timeout
        self.most_outstanding = most_outstanding
        self.results: Results = {}
        self.paths: dict[str, dict[str, str]] = {}  # What the messages took, by case and method.
        self.failures = 0

    def run(self, command: str, columns: int) -> list[list[str]]:
        """The rows that end in a number. A command that fails keeps those that it had checked."""
        done = subprocess.run(
            ["timeout", "--kill-after=5", str(self.timeout), "env", *shlex.split(command)],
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
        rows = csv.reader(done.stdout.splitlines())
        return [row for row in rows if len(row) == columns and NUMBER.fullmatch(row[-1])]

    def keep(self, case: str, names: dict[str, str], method: str, time: str) -> None:
        """Keeps the best: of the peer's settings, and of the turns of the host cases."""
        if method in names:
            times = self.results.setdefault(case, {})
            times[names[method]] = min(float(time), times.get(names[method], float("inf")))

    def ping_pong(self, case: str, start: str, flags: str, names: dict[str, str]) -> None:
        """Times the methods in `names`. The name of the test replaces {test} in `case`."""
        command = f"{start} gpuwire-pingpong --csv --methods {','.join(names)} {flags}"
        rows = self.run(command, 9)
        if "mpi" in names and all(row[2] != "mpi" for row in rows):
            print(f"no times for plain MPI calls: {command}", file=sys.stderr)
        for size, test, method, path, _, time, *_ in rows:
            name = f"{case.format(test=test)} {size}"
            self.keep(name, names, method, time)
            if method == "gpuwire":
                self.paths.setdefault(name, {})[names[method]] = path

    def program(self, command: str, names: dict[str, str]) -> None:
        for case, method, time in self.run(command, 3):
            self.keep(case, names, method, time)

    def messages(self, prefix: str, cases: dict[str, str]) -> None:
        ours = {**OURS, "by-hand": "by hand", "limit": "limit"}
        for case, flags in cases.items():
            self.ping_pong(prefix + case, f"{self.mpirun} -n 2 gpuwire-run", flags, ours)
            for peer in self.peers:
                self.ping_pong(prefix + case, f"{peer} -n 2", flags, {"mpi": "peer"})

    def pinned(self) -> None:
        names = {"gpuwire": "gpuwire", "limit": "limit"}
        forced = f"GPUWIRE_PATH=pinned {self.mpirun} -n 2"
        self.ping_pong("pinned", forced, f"{LATENCY} 64M", names)
        for peer in self.peers[:1]:
            tcp = f"{NO_GPUDIRECT} GPUWIRE_NETWORK=ucx {UCX_TCP} {peer} -n 2"
            self.ping_pong("tcp", tcp, f"{LATENCY} 4M,16M,64M", {**names, "mpi": "peer"})

    def patterns(self) -> None:
        ours = {name: name for name in ["bare", "by-hand", "queue", "stage"]}
        ours["mpi"] = "plugin"
        for group in ["datatypes", "host"]:
            self.program(f"{self.mpirun} -n 2 gpuwire-run {BENCH} {group}", ours)
        self.program(f"GPUWIRE_PATH=pinned {self.mpirun} -n 2 {BENCH} pipeline", ours)
        for peer in self.peers[:1]:
            self.program(f"{peer} -n 2 {BENCH} datatypes", {"mpi": "peer"})

    def heat(self) -> None:
        ours = {name: name for name in ["plan", "graph", "kernel", "limit"]}
        self.program(f"{self.mpirun} -n 4 gpuwire-run heat", {**ours, "mpi": "plugin"})
        for peer in self.peers[:1]:
            self.program(f"{peer} -n 4 heat", {"mpi": "peer"})

    def has_built(self, library: str) -> bool:
        built = (self.bin / f"gpuwire-bench-{library}").exists()
        if not built:
            print(f"# no {library}: build with GPUWIRE_BENCH_{library.upper()}", file=sys.stderr)
        return built

    def streams(self) -> None:
        start = f"{self.mpirun} --bind-to none"
        self.program(f"{start} -n 2 gpuwire-run {BENCH} streams", {**ON_STREAMS, "mpi": "plugin"})
        for peer in self.peers[:1]:
            self.program(f"{peer} -n 2 {BENCH} streams", {"mpi": "peer"})
        for ranks in [2, 4]:
            self.program(f"{start} -n {ranks} {BENCH} stream-collectives", ON_STREAMS)
            # The blocks of all the ranks must fit on the GPU together.
            nccl = NCCL if ranks == 2 else f"{NCCL} NCCL_MAX_CTAS=16"
            for library, settings in {"nccl": nccl, "nvshmem": NVSHMEM}.items():
                if self.has_built(library):
                    command = f"{settings} {start} -n {ranks} gpuwire-bench-{library}"
                    self.program(command, {library: library})

    def collectives(self) -> None:
        for ranks in [2, 4, 8]:
            for group in ["collectives", "host-collectives"]:
                command = f"{self.mpirun} -n {ranks} gpuwire-run {BENCH} {group}"
                self.program(command, {"mpi": "plugin", "bare": "bare"})
            for settings in [UCX, UCC] if self.peer else []:
                command = f"{self.peer} {settings} -n {ranks} {BENCH} collectives"
                self.program(command, {"mpi": "peer"})

    def exchanges(self) -> None:
        ours = {"mpi": "plugin", "by-hand": "by hand", "persistent": "persistent"}
        for ranks in [2, 8]:
            for group, settings in {"exchanges": "", "windows": OSC_RDMA}.items():
                start = f"{settings} {self.mpirun} -n {ranks}"
                self.program(f"{start} gpuwire-run {BENCH} {group}", ours)
                for peer in self.peers[:1]:
                    self.program(f"{peer} -n {ranks} {BENCH} {group}", {"mpi": "peer"})

    def steps(self) -> None:
        """With the resident kernel, without it, and on the peer."""
        command = f"{self.mpirun} -n 2 gpuwire-run {BENCH} steps"
        for _ in range(2):
            self.program(command, {"mpi": "plugin", "by-hand": "by hand"})
            self.program(f"GPUWIRE_RESIDENT_KERNEL=off {command}", {"mpi": "off"})
        for peer in self.peers[:1]:
            self.program(f"{peer} -n 2 {BENCH} steps", {"mpi": "peer"})

    def small(self) -> None:
        """Small messages that take a copy at each end."""
        ours = f"{self.mpirun} -n 2 gpuwire-run"
        sizes = f"{LATENCY} 8,4K,16K,64K"
        for kind in ["pool", "managed"]:
            self.ping_pong(f"small {kind}", ours, f"--memory {kind} {sizes}", {"mpi": "plugin"})
            for peer in self.peers[:1]:
                flags = f"--memory {kind} {sizes}"
                self.ping_pong(f"small {kind}", f"{peer} -n 2", flags, {"mpi": "peer"})
        remote = f"GPUWIRE_TRANSPORT=mpi {NO_GPUDIRECT}"
        self.ping_pong("small without IPC", f"{remote} {ours}", sizes, {"mpi": "plugin"})
        for peer in self.peers[:1]:
            start = f"{UCX_WITHOUT_IPC} {peer} -n 2"
            self.ping_pong("small without IPC", start, sizes, {"mpi": "peer"})
            on_ucx = f"{remote} {start} gpuwire-run"
            self.ping_pong("small without IPC", on_ucx, sizes, {"mpi": "plugin on ucx"})

    def on_soft_hca(self) -> str:
        libraries = f"{self.doubles}/soft_hca:{os.environ.get('LD_LIBRARY_PATH', '')}"
        settings = f"LD_LIBRARY_PATH={libraries} GPUWIRE_ALL_REMOTE=1 GPUWIRE_TRANSPORT=verbs"
        # The software HCA is a thread, which needs a core of its own.
        return f"{settings} {UNBOUND}"

    def simulated_link(self) -> None:
        """Microseconds for 256 MiB over a simulation of a 400 Gb/s link."""
        for path in ["rdma", "pinned"]:
            command = f"{self.on_soft_hca()} GPUWIRE_PATH={path} {self.mpirun} -n 2 paced_link"
            for size, count, taken, rate, busy in self.run(command, 5):
                time = int(size) * int(count) / float(rate) / 1e3
                limit = time * float(busy)
                if path == "pinned":  # PCIe may be slower, with both directions at once.
                    pcie = self.results.get(f"pinned {2**26}", {}).get("limit", 0)
                    limit = max(limit, 4 * pcie)
                self.results[f"simulated {taken} {size}"] = {"gpuwire": time, "limit": limit}

    def simulated_latency(self) -> None:
        """A ping-pong over that link, beside the peer through shared memory without IPC."""
        command = f"{self.on_soft_hca()} {self.mpirun} -n 2 gpuwire-run paced_link --latency"
        for size, method, path, on_link, time in self.run(command, 5):
            case = f"simulated latency {size}"
            self.keep(case, OURS, method, time)
            taken = f"{path} with {on_link} B on the link".removeprefix("- with ")
            self.paths.setdefault(case, {})[OURS[method]] = taken
        for peer in self.peers[:1]:
            start = f"{UCX_WITHOUT_IPC} {peer} -n 2"
            self.ping_pong("simulated latency", start, f"{LATENCY} 8:64K", {"mpi": "peer"})

    def wire_up(self) -> None:
        for ranks in [8, 64]:
            start = f"{self.on_soft_hca()} OMPI_MCA_mpi_yield_when_idle=1 {self.mpirun} -n {ranks}"
            self.program(f"{start} wire_up", OURS)

    def tcp(self) -> None:
        """No GPUDirect, over loopback TCP. Ours is the worse of the two transports."""
        flags = f"{LATENCY} 8,64,512,4K:64K,256K,1M"
        starts = {"mpi": f"GPUWIRE_TRANSPORT=mpi {self.mpirun} {TCP_BTL}"}
        for peer in self.peers[:1]:
            starts["ucx"] = f"GPUWIRE_NETWORK=ucx {UCX_TCP} {peer}"
            self.ping_pong("tcp", f"{UCX_TCP} {peer} -n 2", flags, {"mpi": "peer"})
        self.ping_pong("tcp", f"{self.mpirun} {TCP_BTL} -n 2", flags, {"by-hand": "by hand"})
        for wire, start in starts.items():
            names = {method: f"{name} on {wire}" for method, name in OURS.items()}
            self.ping_pong("tcp", f"{NO_GPUDIRECT} {start} -n 2 gpuwire-run", flags, names)
        for times in (times for case, times in self.results.items() if case.startswith("tcp ")):
            for name in OURS.values():
                if each := [time for key, time in times.items() if key.startswith(f"{name} on ")]:
                    times[name] = max(each)

    def binding(self) -> None:
        """Streams over loopback TCP, with more and with less CPU for the proxy thread."""
        ours = f"{BENCH} remote-streams"
        wires = {"mpi": f"GPUWIRE_TRANSPORT=mpi {NO_GPUDIRECT} {self.mpirun} {TCP_BTL} -n 2"}
        for peer in self.peers[:1]:
            wires["ucx"] = f"GPUWIRE_NETWORK=ucx {UCX_TCP} {NO_GPUDIRECT} {peer} -n 2"
        runs = [(f"unbound on {w}", f"{start} --bind-to none {ours}") for w, start in wires.items()]
        bound = f"{wires['mpi']} --bind-to hwthread {ours}"
        # In the second, it is as if Slurm had granted only the ranks' CPUs.
        runs += [("bound", bound), ("no other CPU", f"SLURM_CPUS_ON_NODE=2 {bound}")]
        if self.has_built("nccl"):
            ranks = " : ".join(f"-n 1 env NCCL_HOSTID={host} gpuwire-bench-nccl" for host in "ab")
            runs.append(("unbound", f"{NCCL} {self.mpirun} --bind-to none {ranks}"))
        for binding, command in runs:
            for case, method, time in self.run(command, 3):
                self.keep(f"tcp {case}", {method: f"{method} {binding}"}, method, time)

    def bursts(self) -> None:
        """Microseconds for all 64 messages, and the barrier that answers them."""
        self.messages("", {"64 in flight": "--tests bandwidth --window 64 --sizes 8"})

    def outstanding(self) -> None:
        cases = f"{BENCH} outstanding --most {self.most_outstanding}"
        self.program(f"{self.mpirun} -n 2 gpuwire-run {cases}", {**OURS, "bare": "bare"})

    def host_library(self) -> None:
        """Host memory through the library. The bandwidth test's time is that of 52 messages."""
        flags = "--memory pageable --tests latency,bandwidth --sizes 8,64,512,4K:64K,256K,1M,4M"
        names = {"gpuwire": "gpuwire", "mpi": "bare"}
        self.ping_pong("host library {test}", f"{self.mpirun} -n 2", flags, names)
        confined = f"{UNBOUND} {self.mpirun} -n 2 taskset -c {two_cores()}"
        self.ping_pong("host library on 2 cores {test}", confined, flags, names)

    def without_mps(self) -> None:
        self.messages("no MPS ", {"latency": f"--iterations 30 {LATENCY} 8,4K,64K,1M,64M"})


NO_MPS = "no-mps"
GROUPS: dict[str, Callable[[Runner], None]] = {
    "messages": lambda runner: runner.messages("", MESSAGE_CASES),
    "pinned": Runner.pinned,
    "patterns": Runner.patterns,
    "heat": Runner.heat,
    "streams": Runner.streams,
    "collectives": Runner.collectives,
    "exchanges": Runner.exchanges,
    "steps": Runner.steps,
    "small": Runner.small,
    "simulated": Runner.simulated_link,
    "simulated-latency": Runner.simulated_latency,
    "wire-up": Runner.wire_up,
    "tcp": Runner.tcp,
    "binding": Runner.binding,
    "bursts": Runner.bursts,
    "outstanding": Runner.outstanding,
    "host-library": Runner.host_library,
    NO_MPS: Runner.without_mps,
}


def two_cores() -> str:
    """Two of the CPUs that this process may use; if it can be told, not threads of one core."""
    cpus = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in cpus:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return ",".join(map(str, (list(cores.values()) if len(cores) > 1 else cpus)[:2]))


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
